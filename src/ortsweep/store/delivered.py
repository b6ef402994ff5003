"""Tells ortsweep's files from the user's, in the folders that people take a model from and add to."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ortsweep.errors import UserError
from ortsweep.files import partial_path, remove, revising, sync
from ortsweep.store import records
from ortsweep.store.digests import Digests
from ortsweep.store.paths import CONFIG, DESCRIPTION, TOKENIZER
from ortsweep.store.pretrained import FILES

COPIED_FROM_THE_WINNER = (records.EVALUATION, records.PROVENANCE, DESCRIPTION, TOKENIZER)
_MADE_FROM_THE_WINNER = (records.MODEL, records.MODEL_DATA, records.HUGGINGFACE, records.PEFT_ADAPTER)
IN_BEST = (*_MADE_FROM_THE_WINNER, *COPIED_FROM_THE_WINNER, CONFIG, "best.json")
QUANTIZATION_CONFIG = "quantization_config.json"  # how to quantize an adapter's base model

# What transformers and PEFT load from a folder. One of these left over from a former model would change the new one.
# Wider patterns would take in the user's own files.
_LOADED = {
    *(name for name in FILES["model"] if not re.search(r"\*(?!\.jinja)", name)),
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt", "target_vocab.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    QUANTIZATION_CONFIG,
}


def own_files(path: Path) -> list[Path]:
    """Returns our files in a delivered folder. A file stands for itself."""
    return sorted(each for pattern in _LOADED for each in path.glob(pattern)) if path.is_dir() else [path]


def digest_of_own(digests: Digests, path: Path) -> str | None:
    """Hashes a delivered file or folder, whatever the user has added to it."""
    return digests.of_files(own_files(path), path) if path.is_dir() else digests.of_path(path)


def remove_own(path: Path) -> None:
    """Removes a delivered file, or a delivered folder less what the user has added to it."""
    for file in own_files(path):
        remove(file)
        for folder in (each for each in file.parents if each.is_relative_to(path)):
            if not folder.is_symlink() and not any(folder.iterdir()):
                folder.rmdir()


@contextmanager
def delivering(folder: Path) -> Iterator[Path]:
    """Yields an empty folder. On success its files replace ours in `folder`, all at once."""
    new = partial_path(folder.with_name(f"new_{folder.name}"))
    remove(new)
    new.mkdir(parents=True)
    try:
        yield new
        with revising(folder) as revised:
            remove_own(revised)
            for file in [each for each in new.rglob("*") if each.is_file()]:
                sync(file)
                (place := revised / file.relative_to(new)).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, place)
    finally:
        remove(new)


def refuse_own_winner(output_dir: Path, reader: str, paths: Iterable[Path]) -> None:
    """Raises UserError if one of the paths is a result that the run will replace. `reader` names who needs it."""
    best = (output_dir / "best").resolve()
    for path in paths:
        found = path.resolve()
        if found.is_relative_to(best) and (found == best or _is_ours(best, found)):
            raise UserError(
                f"{reader} reads {path}, which this run would replace by its own winner. "
                "Set another `output_dir`, or copy it to a place outside this one and name the copy."
            )


def _is_ours(best: Path, path: Path) -> bool:
    top = best / path.relative_to(best).parts[0]
    return top.name in IN_BEST and (path == top or path in own_files(top))
