"""Writes a trained model as a folder that transformers' `from_pretrained` loads."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ortsweep.delivery.streamed import stream_weights
from ortsweep.ir.adapters import Read
from ortsweep.store.blueprint import OTHER_TENSORS, ROLES, SAVED
from ortsweep.store.pretrained import CONFIG, Pretrained

LARGEST_SHARD = 2 * 10**9  # bytes


def write_transformers_folder(
    source: Pretrained, blueprint: Path, shapes: Mapping[str, Sequence[int]], read: Read, dtype: str, folder: Path
) -> None:
    """Fills `folder` with the tensors of these shapes, and with the configs. `dtype` is `export_dtype`."""
    if not stream_weights(blueprint, shapes, read, dtype, LARGEST_SHARD, folder):
        from ortsweep.delivery.by_transformers import save_weights  # whose imports take seconds

        save_weights(source, blueprint, shapes, read, dtype, LARGEST_SHARD, folder)
    unwanted = shutil.ignore_patterns(".*", CONFIG, OTHER_TENSORS, ROLES, SAVED)

    def ignored(within: str, names: list[str]) -> set[str]:
        return unwanted(within, names) if Path(within) == blueprint else set()  # a pooling has a config.json too

    shutil.copytree(blueprint, folder, ignore=ignored, copy_function=shutil.copyfile, dirs_exist_ok=True)
