"""Value types that read what Snakemake hands over: `1e-3` from a file is a string, as is all that `--config` nests."""

import functools
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WORDS = {"true": True, "false": False, "none": None, "null": None, "~": None}


def show(key: str, value: Any) -> str:
    """A setting as its user would write it, for messages."""
    plain = isinstance(value, str) and value and value == value.strip()
    return f"`{key}: {value if plain else json.dumps(value, default=str)}`"


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a nested mapping as a flat one with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_blank(value: Any) -> bool:
    """Whether a value stands for "not set": None, empty text, or a word such as `null`."""
    return value is None or (isinstance(value, str) and _WORDS.get(value.strip().lower(), value.strip()) in (None, ""))


def typed(value: Any) -> Any:
    """Turns strings that spell a number, a truth value or null into what they spell, at any depth."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, str):
        return value
    if _NUMBER.fullmatch(value):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    return _WORDS.get(value.lower(), value)


def _number(value: Any) -> Any:
    number = typed(value)
    if isinstance(number, bool):
        raise ValueError("it must be a number")
    return number


def _text(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be text; YAML reads yes, no, on and off as true or false unless they are quoted")
    return str(value) if isinstance(value, int | float) else value


def is_remote(source: str) -> bool:
    """Whether a data source is a URL."""
    return source.startswith(("http://", "https://"))


def _tidy_path(path: str) -> str:
    return path if is_remote(path) else os.path.normpath(Path(path).expanduser() if path.startswith("~/") else path)


def tidy_name_or_path(name: str) -> str:
    """A leading ./ stays: it says that a folder is meant, and not the Hub's model of that name."""
    return ("./" if name.startswith("./") else "") + _tidy_path(name)


def one_of(*names: str, **aliases: str) -> BeforeValidator:
    """Accepts the names and their aliases in any letter case."""
    spellings = {spelling.lower(): name for spelling, name in (dict(zip(names, names, strict=True)) | aliases).items()}
    return BeforeValidator(lambda value: spellings.get(str(value).strip().lower(), value))


Whole = Annotated[int, BeforeValidator(_number)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
AboveZero = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Text = Annotated[str, BeforeValidator(_text)]
Location = Annotated[Text, AfterValidator(_tidy_path)]
NameOrFolder = Annotated[Text, AfterValidator(tidy_name_or_path)]
Names = Annotated[list[Text], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def _class_weights(given: Any) -> Any:
    if isinstance(given, str) and given.strip().lower() == "balanced":
        return "balanced"
    weights = typed(given)
    is_list = isinstance(weights, list) and all(type(x) in (int, float) and 0 <= x < math.inf for x in weights)
    if not is_list or (weights and not any(weights)):
        raise ValueError("it must be `balanced`, or a list with a number for each class: none below 0, and not all 0")
    return weights


def _by_name(given: Any) -> Any:
    names = [given] if isinstance(given, str) else given
    return {str(name): name for name in names} if isinstance(names, list) else given


ClassWeights = Annotated[list[float] | Literal["balanced"], BeforeValidator(_class_weights)]
Functions = Annotated[dict[Text, Text], BeforeValidator(_by_name)]
Checksum = Annotated[Text, Field(pattern="^[0-9a-fA-F]{64}$"), AfterValidator(str.lower)]


class Section(BaseModel):
    """A group of settings. An unknown key is an error, and a key left blank takes its default."""

    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True, protected_namespaces=())
    keys_where_null_is_a_value: ClassVar[tuple[str, ...]] = ()

    @classmethod
    @functools.cache
    def known_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = cls.known_keys()
        blank = [key for key, value in given.items() if key in known and is_blank(value)]
        kept = {key: value for key, value in given.items() if key not in blank}
        return kept | {key: None for key in blank if key in cls.keys_where_null_is_a_value}
