"""The conversion rule: a source becomes `train/*.pb`, `validation/*.pb`, `test/*.pb` and `dataset.json`."""

import logging
from typing import Any

from ortsweep import files
from ortsweep.config.data import PARTS, held_share
from ortsweep.config.pretrained import pretrained_tokenizer
from ortsweep.config.sources import data_files, data_sources
from ortsweep.config.trial import DESCRIPTION, TOKENIZER, Trial
from ortsweep.data.arrays import read_digits, read_npz
from ortsweep.data.download import verify
from ortsweep.data.pb import ShardWriter, listing
from ortsweep.data.tables import read_tables
from ortsweep.data.text import read_text
from ortsweep.data.tokenized import load_tokenizer, read_tokenized
from ortsweep.errors import UserError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_READERS = {"csv": read_tables, "npz": read_npz, "text": read_text, "digits": read_digits}


def convert(trial: Trial, threads: int = 1) -> None:
    data, folder = trial.settings.data, trial.data_folder
    assert data and folder, "ready shards are not converted"
    sources = data_files(trial)
    for part, (location, checksum) in data_sources(trial).items():
        if checksum:
            verify(location, checksum, *sources[part])

    pretrained = pretrained_tokenizer(trial)
    tokenizer = load_tokenizer(pretrained) if pretrained else None
    source = read_tokenized(sources, data, tokenizer) if pretrained else _READERS[str(data.format)](sources, data)
    staging = files.partial_path(folder)
    files.remove(staging)
    try:
        if tokenizer is not None:
            tokenizer.save_pretrained(staging / TOKENIZER)  # before use, which leaves its truncation switched on
        writers = {part: ShardWriter(staging / part) for part in PARTS}
        for part, chunk in source.chunks:
            writers[part].write(chunk)
        for part in (part for part in PARTS if getattr(data, part) or held_share(data, part)):
            if not writers[part].samples:
                raise UserError(
                    f"{data.train} leaves no {part} samples. Give more data, or change the held-out fractions."
                )
            logger.info("%s: %d samples of %s", part, writers[part].samples, listing(writers[part].features))
        folder.mkdir(exist_ok=True)
        for written in list(staging.iterdir()):
            files.remove(folder / written.name)
            written.rename(folder / written.name)
    finally:
        files.remove(staging)
    samples = {part: writer.samples for part, writer in writers.items()}
    files.write_record(
        folder / DESCRIPTION, FORMAT_VERSION, {"format": data.format, "samples": samples, **source.facts}
    )


def read_description(trial: Trial) -> dict[str, Any]:
    """What the conversion learnt. Ready shards have no description."""
    return files.read_record(trial.data_folder / DESCRIPTION, FORMAT_VERSION) if trial.data_folder else {}
