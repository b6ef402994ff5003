"""Writes a trained model as a folder that transformers' `from_pretrained` loads."""

import shutil
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ortsweep.data.hub import import_transformers
from ortsweep.errors import UserError, list_some
from ortsweep.ir.hollow import values_of, values_of_all
from ortsweep.ir.reading import read_model
from ortsweep.store.blueprint import OTHER_TENSORS, ROLES
from ortsweep.store.pretrained import CONFIG, Pretrained

LARGEST_SHARD = 5 * 10**9  # bytes


def write_transformers_folder(source: Pretrained, blueprint: Path, trained: Path, dtype: str, folder: Path) -> None:
    """Fills `folder` with the weights of the ONNX file `trained`, and with the configs. `dtype` is `export_dtype`.

    The module is built without memory of its own, and float32 weights go from their mapped file straight to the disk.
    """
    transformers = import_transformers(source)
    config = transformers.AutoConfig.from_pretrained(blueprint, local_files_only=True, trust_remote_code=False)
    weight_type = config.dtype if dtype == "source" else torch.float32
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    narrowed = {name for name, _ in model.named_parameters(remove_duplicate=False) if weight_type != torch.float32}
    others = {
        name: x.to(weight_type) if name in narrowed else x for name, x in load_file(blueprint / OTHER_TENSORS).items()
    }
    stored = others | _tensors_in(trained, narrowed, weight_type)
    model.load_state_dict(_for_every_name(model, stored, trained), assign=True)
    model.save_pretrained(folder, max_shard_size=LARGEST_SHARD)
    unwanted = shutil.ignore_patterns(".*", CONFIG, OTHER_TENSORS, ROLES)
    shutil.copytree(blueprint, folder, ignore=unwanted, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for path in folder.glob("*.safetensors"):  # which safetensors makes readable by their owner alone
        shutil.copymode(folder / CONFIG, path)


def _tensors_in(path: Path, narrowed: Collection[str], weight_type: torch.dtype) -> dict[str, Tensor]:
    """Those in `narrowed` are converted one at a time, so that their part of the file leaves the memory again."""
    initializers = read_model(path).graph.initializer
    with warnings.catch_warnings(action="ignore"):  # that the arrays are read-only
        tensors = {name: torch.from_numpy(values) for name, values in values_of_all(initializers).items()}
        return tensors | {
            x.name: torch.from_numpy(values_of(x)).to(weight_type) for x in initializers if x.name in narrowed
        }


def _for_every_name(model: Any, stored: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Returns the model's whole state dict. A tied weight is stored under only one of its names."""
    blanks = model.state_dict(keep_vars=True)
    of_blank = {blanks[name]: tensor for name, tensor in stored.items() if name in blanks}
    found = {name: stored.get(name, of_blank[blank]) for name, blank in blanks.items() if blank in of_blank}
    faults = {
        "lacks": [name for name in blanks if name not in found],
        "has the surplus tensors": [name for name in stored if name not in blanks],
        "has another shape for": [name for name, each in found.items() if each.shape != blanks[name].shape],
    }
    if listed := [f"{fault} {list_some(names, 4)}" for fault, names in faults.items() if names]:
        raise UserError(
            f"The trained {path.name} does not fit transformers' {type(model).__name__}: it {', and '.join(listed)}. "
            "Use the version of transformers that exported the model, which the trial's provenance.json names."
        )
    return found
