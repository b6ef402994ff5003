"""The section `data`: its keys, and which apply to which source."""

import codecs
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, TypeAdapter, WithJsonSchema, WrapValidator

from ortsweep.config.affects import CHECKSUM, DATA, setting
from ortsweep.config.augment import Augment
from ortsweep.config.values import (
    Checksum,
    Count,
    Fraction,
    Location,
    NameOrFolder,
    Positive,
    Section,
    Text,
    is_remote,
    one_of,
    show,
    typed,
)
from ortsweep.errors import UserError

PLAIN, OWN = "plain", "own"  # as a chat template
AUTO = "auto"  # as a context
DIGITS = "sklearn:digits"
PARTS = ("train", "validation", "test")
SOURCES = (*PARTS, *(f"{part}_labels" for part in PARTS))  # the keys that name files
TABLES = ("csv", "parquet", "jsonl", "xlsx")
OF_TEXT = (*TABLES, "text", "conll")  # the formats that may go through a tokenizer
ARRAYS = ("npy", "npz", "idx")
USUAL_LABELS = ("labels", "label", "target", "y")
MOST_SAMPLE_BYTES = 2**31  # protobuf holds no more
IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_ENDINGS = {
    "csv": (".csv", ".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "xlsx": (".xlsx", ".xlsm"),
    "npy": (".npy",),
    "npz": (".npz",),
    "idx": (".idx", "-ubyte"),
    "images": IMAGE_ENDINGS,
    "text": (".txt",),
    "conll": (".conll", ".conllu", ".iob", ".iob2", ".bio"),
}
_OF_CONVERSATIONS = ("messages", "prompt", "completion", "chat_template", "chat_template_args")
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz")

Format = Annotated[
    Literal["csv", "parquet", "jsonl", "xlsx", "npy", "npz", "idx", "images", "text", "conll", "digits"],
    one_of(*_ENDINGS, tsv="csv", txt="text"),
]
# A column's name may be a number.
Columns = Annotated[list[Text], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
Size = Annotated[
    list[Positive],
    Field(min_length=2, max_length=2),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value, value]),
]
_TRUTH = TypeAdapter(bool)
Packing = Annotated[
    bool | Literal["texts"], BeforeValidator(lambda x: x if x == "texts" else _TRUTH.validate_python(x))
]
# `auto` is held as 0, so that readers can count on a number. The conversion puts the model's limit in its place.
Context = Annotated[
    Positive,
    WrapValidator(lambda value, validate: 0 if str(value).strip().lower() == AUTO else validate(value)),
    PlainSerializer(lambda value: value or AUTO),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"const": AUTO}]}),
]
# `none` stays a word, since it is one of the values of `reasoning_effort`.
TemplateArgs = Annotated[
    dict[str, Any], AfterValidator(lambda args: {name: x if x == "none" else typed(x) for name, x in args.items()})
]


def encoding_named(name: str) -> str:
    """Returns Python's one name for an encoding, so that its spelling renames no trial."""
    try:
        "a".encode(name)  # refuses codecs such as base64
    except (LookupError, ValueError):
        raise ValueError("it must be the name of an encoding, such as cp1251, latin-1 or shift_jis") from None
    return codecs.lookup(name).name


class Data(Section):
    """The source of the samples, and how they are converted to shards."""

    train: Location = setting(..., DATA, "A path, a glob, a folder of class folders, a URL or `sklearn:digits`.")
    validation: Location | None = setting(
        None, DATA, "Data by which trials are chosen, so that the test figure stays honest."
    )
    test: Location | None = setting(None, DATA, "Data for the final figures. Default: split off `train`.")
    validation_fraction: Fraction = setting(0.0, DATA, "Share of `train` that is held out for validation.")
    test_fraction: Fraction = setting(0.1, DATA, "Share of `train` that is held out for the test. 0: none.")
    split_seed: Count = setting(0, DATA, "Chooses the samples that are held out.")
    format: Format | None = setting(None, DATA, "Default: by the file's ending; `images` for a folder.")
    encoding: Annotated[Text, AfterValidator(encoding_named)] | None = setting(
        None, DATA, "Of text files that are not UTF-8 and have no byte-order mark, such as `cp1251`. Default: detected."
    )

    train_labels: Location | None = setting(
        None, DATA, "The labels of an NPY or IDX file. Default for IDX: its name, with `labels` for `images`."
    )
    validation_labels: Location | None = setting(None, DATA, "Likewise, of `validation`.")
    test_labels: Location | None = setting(None, DATA, "Likewise, of `test`.")
    sha256: Checksum | None = setting(None, CHECKSUM, "Checksum of `train`. Required for a URL.")
    validation_sha256: Checksum | None = setting(None, CHECKSUM, "Likewise, of `validation`.")
    test_sha256: Checksum | None = setting(None, CHECKSUM, "Likewise, of `test`.")
    train_labels_sha256: Checksum | None = setting(None, CHECKSUM, "Likewise, of `train_labels`.")
    validation_labels_sha256: Checksum | None = setting(None, CHECKSUM, "Likewise, of `validation_labels`.")
    test_labels_sha256: Checksum | None = setting(None, CHECKSUM, "Likewise, of `test_labels`.")

    sheet: Text | None = setting(
        None, DATA, "The sheet to read in each workbook. Default: the only one that has data, or the label's column."
    )
    label: Columns = setting(
        [],
        DATA,
        "The labels' column or array, or several columns; or that of tags, target texts or answers. "
        "Default: label, labels, target or y.",
    )
    columns: Columns = setting([], DATA, "Names or globs of the feature columns or arrays. Default: all others.")
    drop_columns: Columns = setting([], DATA, "Names or globs of columns or arrays to leave out.")
    categorical: Columns = setting(
        [],
        DATA,
        "Columns, the label too, that name categories although they look like numbers or identifiers. "
        "Of arrays, only `labels`.",
    )
    missing: Annotated[Literal["error", "drop", "mean", "zero"], one_of("error", "drop", "mean", "zero")] = setting(
        "error", DATA, "For a missing value: stop, drop its row, or fill in the training mean or zero."
    )
    decimal: Annotated[Literal["point", "comma"], one_of("point", "comma", **{".": "point", ",": "comma"})] | None = (
        setting(None, DATA, "A CSV file's decimal mark. Default: detected in each file.")
    )
    standardize: bool = setting(False, DATA, "Scale features to mean 0 and deviation 1 on the training part.")
    standardize_labels: bool = setting(
        False, DATA, "Likewise a regression's targets. RMSE, MAE and predictions keep the original units."
    )

    image_size: Size | None = setting(None, DATA, "Resize images to [height, width], or a square of one number.")
    image_channels: Annotated[Literal[1, 3], BeforeValidator(typed)] | None = setting(
        None, DATA, "Grey or RGB. Default: 1 if all training images are grey."
    )
    augment: Augment = Augment()

    tokenizer: NameOrFolder | None = setting(
        None, DATA, "A Hugging Face tokenizer for text files or tables. Default: that of `model.huggingface`."
    )
    text: Columns = setting(
        [],
        DATA,
        "The table's column to tokenize, or a pair, such as a question and its context. "
        "Under `embedding`, those of the anchor, the positive and any negatives. "
        "Default: the one named `text` or `sentence`, or else the only one besides the label.",
    )
    messages: Text | None = setting(
        None,
        DATA,
        "The table's column of conversations. The loss counts the assistant's turns. "
        "Default: the one named `messages` or `conversations`.",
    )
    prompt: Text | None = setting(
        None, DATA, "Instead, a column of prompts, as texts or as lists of messages. Default: the one named `prompt`."
    )
    completion: Text | None = setting(
        None, DATA, "The column of their answers, which the loss counts. Default: the one named `completion`."
    )
    chat_template: Text | None = setting(
        None, DATA, "A Jinja template for conversations, a file with one, `plain`, or `own`, which is the default."
    )
    chat_template_args: TemplateArgs = setting(
        {}, DATA, "Variables for the template, such as `enable_thinking`. A row's `chat_template_kwargs` go first."
    )
    pack: Packing | None = setting(
        None,
        DATA,
        "Fill each sample of a language model with several of the table's rows: `true`, `false`, or `texts`, which "
        "packs texts and no conversations. Default: `texts` under `causal_lm` and `masked_lm`.",
    )
    separate_documents: bool = setting(
        False, DATA, "Keep packed texts or conversations from attending to each other, and restart their positions."
    )
    context: Context = setting(
        64,
        DATA,
        "Tokens in a sample, or characters without a tokenizer. "
        "A Hugging Face model gets `auto`, which holds the longest sample, within the model's limit.",
    )
    target_context: Positive | None = setting(
        None, DATA, "Under `seq2seq_lm`, tokens in a target text. Default: `context`, or under `auto` the longest."
    )
    tag_names: Columns = setting(
        [], DATA, "Under `token_classification`, the tags' names in the order of their numbers."
    )
    stride: Positive | None = setting(
        None,
        DATA,
        "Distance between training windows. Default: `context`. "
        "Under `question_answering`, between all windows, which otherwise overlap by a third.",
    )

    _limits: tuple[str, ...] = ()

    @property
    def has_automatic_context(self) -> bool:
        return not self.context

    def within(self, limits: Mapping[str, int]) -> "Data":
        """Returns the section as the readers get it under `auto`: these keys only bound the samples' length."""
        data = self.model_copy(update=limits)
        data._limits = tuple(limits)
        return data

    def is_limit(self, key: str = "context") -> bool:
        """Whether the key is such a bound."""
        return key in self._limits

    def shown(self, key: str = "context") -> str:
        """Returns what texts are truncated to, for messages."""
        length = getattr(self, key) or self.context
        return f"the model's limit of {length} tokens" if self.is_limit(key) else show(f"data.{key}", length)


def held_share(data: Data, part: str) -> float:
    """The share of `data.train` that goes to the part `validation` or `test`."""
    return 0.0 if getattr(data, part) else float(getattr(data, f"{part}_fraction"))


def checksum_key(source: str) -> str:
    """Returns the key of `data` that holds the checksum of a source, such as `test_sha256` for `test`."""
    return "sha256" if source == "train" else f"{source}_sha256"


def format_of(location: str) -> str | None:
    """Returns the format that a file's name stands for, or None if it says nothing."""
    name = PurePosixPath(urlsplit(location).path if is_remote(location) else location).name.lower()
    if name.endswith(_COMPRESSED):
        name = name.rpartition(".")[0]
    return next((kind for kind, endings in _ENDINGS.items() if name.endswith(endings)), None)


def template_file(data: Data | None) -> Path | None:
    """Returns the file that `data.chat_template` names, unless that is a template itself."""
    given = data and data.chat_template
    return (
        Path(given).expanduser()
        if given and given not in (PLAIN, OWN) and "{%" not in given and "{{" not in given
        else None
    )


def format_for(data: Data) -> str:
    """Returns the format that is given, or that follows from the source's name."""
    given = {key: source for key in SOURCES if (source := getattr(data, key))}
    for key, source in given.items():
        shown = show(f"data.{key}", source)
        if source.startswith("sklearn:") and (key, source) != ("train", DIGITS):
            raise UserError(f"{shown} is not available. The one bundled source is `data.train: {DIGITS}`.")
        if data.train == DIGITS and key in PARTS[1:]:
            raise UserError(f"{shown} does not go with {DIGITS}. Use `data.{key}_fraction`.")
    if data.train == DIGITS:
        if data.format not in (None, "digits"):
            raise UserError(f"{show('data.format', data.format)} does not go with {DIGITS}. Remove it.")
        return "digits"
    found = data.format or format_of(data.train) or ("images" if Path(data.train).is_dir() else None)
    if found not in _ENDINGS:
        raise UserError(
            f"{show('data.train', data.train)} is not a folder, and has no known ending. "
            f"Set `data.format` to one of {', '.join(_ENDINGS)}. Save a spreadsheet as .xlsx or CSV."
        )
    if found == "images" and (remote := [key for key in given if is_remote(given[key])]):
        raise UserError(
            f"{show(f'data.{remote[0]}', given[remote[0]])}: images must be in a local folder. Unpack them."
        )
    return str(found)


def without_effect(data: Data, has_windows: bool) -> Iterator[tuple[str, str]]:
    """The keys that do nothing for this source, each with the reason. `has_windows` is the task's rule."""
    labelled, augmenting = (*TABLES, *ARRAYS), tuple(f"augment.{key}" for key in Augment.known_keys())
    formats = {
        ("label",): (*TABLES, "npz", "conll"),
        ("columns", "drop_columns"): (*TABLES, "npz"),
        ("text",): (*TABLES, "conll"),
        ("missing", "pack", "sheet", *_OF_CONVERSATIONS): TABLES,
        ("decimal",): ("csv",),
        ("encoding",): (*TABLES, "text", "conll"),
        ("standardize",): (*labelled, "images", "digits"),
        ("split_seed",): (*labelled, "images", "digits", "conll"),
        ("categorical", "standardize_labels"): labelled,
        SOURCES[len(PARTS) :]: ("npy", "idx"),
        tuple(map(checksum_key, PARTS)): (*labelled, "text", "conll"),
        ("image_size", "image_channels"): ("images", "parquet"),
        augmenting: ("images", "parquet", "digits", *ARRAYS),
        ("tokenizer", "context"): OF_TEXT,
        ("stride", "separate_documents"): (*TABLES, "text"),
    }
    kind, is_table = f"on {data.format} data", data.format in TABLES
    groups = [(data.format not in acts_on, kind, names) for names, acts_on in formats.items()]
    has_workbook = "xlsx" in (data.format, *(format_of(getattr(data, part) or "") for part in PARTS))
    labels = {name.lower() for name in (*USUAL_LABELS, *data.label)}
    names_labels = all(name.lower() in labels for name in data.categorical)
    groups += [
        (data.format in ARRAYS and not names_labels, f"{kind} unless it names only the labels", ("categorical",)),
        (is_table and not has_workbook, kind, ("sheet",)),
        (is_table and bool(data.tokenizer), "on a table of text", ("image_size", "image_channels", *augmenting)),
        (not data.tokenizer, f"{kind} without `data.tokenizer`", ("separate_documents", *_OF_CONVERSATIONS)),
        (is_table and not data.tokenizer, f"{kind} without `data.tokenizer`", ("text", "pack", "context", "stride")),
        (is_table and bool(data.tokenizer), "on a table of text", ("columns", "drop_columns", "standardize")),
        (is_table and not data.pack, f"{kind} without `data.pack: true`", ("separate_documents",)),
        (is_table and not (data.pack or has_windows), f"{kind} without `data.pack: true`", ("stride",)),
        (bool(data.messages or data.prompt), "on conversations", ("stride",)),
        (bool(data.text), "beside `data.text`", ("chat_template", "chat_template_args")),
        (
            data.pack is not None,
            "on text for a language model",
            ("label", "categorical", "decimal", "standardize_labels"),
        ),
        (bool(data.test) and not held_share(data, "validation"), "beside `data.test`", ("split_seed",)),
    ]
    for part in PARTS[1:]:
        groups.append((bool(getattr(data, part)), f"beside `data.{part}`", (f"{part}_fraction",)))
        groups.append((not getattr(data, part), f"without `data.{part}`", (f"{part}_labels",)))
    groups += [(not getattr(data, key), f"without `data.{key}`", (checksum_key(key),)) for key in SOURCES]
    yield from ((f"data.{name}", reason) for applies, reason, names in groups if applies for name in names)
