"""The section `data`: its keys, what follows from them, and which apply to which source."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field

from ortsweep.config.values import (
    Checksum,
    Count,
    Fraction,
    Location,
    NameOrFolder,
    Names,
    Positive,
    Section,
    Text,
    is_remote,
    show,
)
from ortsweep.errors import UserError

DIGITS = "sklearn:digits"
PARTS = ("train", "validation", "test")
FORMATS = {".csv": "csv", ".tsv": "csv", ".npz": "npz", ".txt": "text"}


class Data(Section):
    train: Location = Field(description="A path, a glob, a URL or `sklearn:digits`.")
    test: Location | None = Field(None, description="Likewise. Without it, the test set is split off `train`.")
    sha256: Checksum | None = Field(None, description="Checksum of `train`. Required for a URL.")
    test_sha256: Checksum | None = Field(None, description="Checksum of `test`. Required for a URL.")
    format: Literal["csv", "npz", "text", "digits"] | None = Field(None, description="Default: by the file's ending.")
    label: Text | None = Field(
        None, description="The column or array of labels. Default: the one named label, labels, target or y."
    )
    test_fraction: Fraction = Field(0.1, description="Share of `train` that is held out. 0: no test set.")
    validation: Location | None = Field(
        None, description="Data by which trials are chosen, so that the test figure stays honest."
    )
    validation_sha256: Checksum | None = Field(None, description="Checksum of `validation`. Required for a URL.")
    validation_fraction: Fraction = Field(0.0, description="Or the share of `train` that is held out for that.")
    split_seed: Count = Field(0, description="Chooses the samples that are held out.")
    tokenizer: NameOrFolder | None = Field(
        None, description="A Hugging Face tokenizer for text or CSV files. Default: that of `model.huggingface`."
    )
    text: Names = Field(
        [], description="The CSV's column to tokenize, or a pair. Default: the only one, or the one named text."
    )
    pack: bool | None = Field(
        None, description="Join the CSV's texts into windows for a language model. Default: true for `causal_lm`."
    )
    context: Positive = Field(64, description="Tokens in a sample, or characters without a tokenizer.")
    stride: Positive | None = Field(None, description="Distance between training windows. Default: `context`.")


def held_share(data: Data, part: str) -> float:
    """The share of `data.train` that goes to the part `validation` or `test`."""
    return 0.0 if getattr(data, part) else float(getattr(data, f"{part}_fraction"))


def checksum_key(part: str) -> str:
    return "sha256" if part == "train" else f"{part}_sha256"


def resolve_data(data: Data, huggingface: str | None, task: str | None) -> Data:
    data_format = _format(data)
    if held_share(data, "test") + held_share(data, "validation") >= 1:
        raise UserError(
            f"{show('data.validation_fraction', data.validation_fraction)} and "
            f"{show('data.test_fraction', data.test_fraction)} leave nothing to train on. Lower one."
        )
    tokenizer = (data.tokenizer or huggingface) if data_format in ("csv", "text") else None
    is_text_table = bool(tokenizer) and data_format == "csv"
    pack = is_text_table and (task == "causal_lm" if data.pack is None else data.pack)

    if task and (data_format == "digits" or (data_format == "text" and task != "causal_lm")):
        raise UserError(
            f"{show('model.task', task)} cannot learn from {show('data.train', data.train)}. "
            "Give a CSV file with a column of text and, for a classifier, one of labels."
        )
    if task and is_text_table and pack != (task == "causal_lm"):
        raise UserError(f"{show('data.pack', data.pack)} does not go with {show('model.task', task)}. Remove it.")
    if is_text_table and len(data.text) > (1 if pack else 2):
        most = "one column to pack" if pack else "one column, or a pair"
        raise UserError(f"{show('data.text', data.text)} names too many columns. Name {most}.")
    stride = None if data.stride == data.context else data.stride
    return data.model_copy(
        update={"format": data_format, "tokenizer": tokenizer, "pack": pack or None, "stride": stride}
    )


def _format(data: Data) -> str:
    for key, source in [(f"data.{part}", getattr(data, part) or "") for part in PARTS]:
        if source.startswith("sklearn:") and (key, source) != ("data.train", DIGITS):
            raise UserError(f"{show(key, source)} is not available. The one bundled source is `data.train: {DIGITS}`.")
    if data.train == DIGITS:
        for part in PARTS[1:]:
            if source := getattr(data, part):
                raise UserError(
                    f"{show(f'data.{part}', source)} does not go with {DIGITS}. Use `data.{part}_fraction`."
                )
        return "digits"
    ending = PurePosixPath(urlsplit(data.train).path if is_remote(data.train) else data.train).suffix.lower()
    if (found := data.format or FORMATS.get(ending)) not in FORMATS.values():
        raise UserError(f"{show('data.train', data.train)} has no known format. Set `data.format`: csv, npz or text.")
    return str(found)


def without_effect(data: Data) -> Iterator[tuple[str, str]]:
    """The keys that do nothing for this source, each with the reason."""
    for_text = ["tokenizer", "text", "pack", "context", "stride"]
    reason = f"on {data.format} data"
    if data.format == "text":
        unused = ["label", "split_seed", "text", "pack"]
    elif data.format != "csv":
        unused = for_text + (["label", "sha256"] if data.format == "digits" else [])
    elif not data.tokenizer:
        unused, reason = for_text, f"{reason} without `data.tokenizer`"
    elif data.pack:
        unused, reason = ["label"], "on text that is packed for a language model"
    else:
        unused, reason = ["stride"], f"{reason} without `data.pack: true`"
    yield from ((f"data.{key}", reason) for key in unused)
    for part in PARTS[1:]:
        if getattr(data, part):
            yield (f"data.{part}_fraction", f"beside `data.{part}`")
        else:
            yield (f"data.{part}_sha256", f"without `data.{part}`")
    if data.test and not held_share(data, "validation"):
        yield ("data.split_seed", "beside `data.test`")
