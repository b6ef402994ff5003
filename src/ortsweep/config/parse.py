"""From a raw mapping to typed settings, with one plain message for a mistake."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ortsweep.config.keys import DEFAULTS, show
from ortsweep.config.settings import Settings
from ortsweep.errors import UserError, suggest


def parse(config: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(dict(config))
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and the misspelling is the news.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise UserError(_explain(first)) from None


def _explain(error: ErrorDetails) -> str:
    key = ".".join(str(part) for part in error["loc"] if part != "[key]")
    value = error["input"]
    match error["type"]:
        case "extra_forbidden":
            return f"{show(key, value)} is not a setting. {_nearest_key(key)}"
        case "missing":
            return f"`{key}` is missing. Add it."
        case "literal_error":
            choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            return f"{show(key, value)} is not valid. {suggest(str(value), choices)}"
        case "model_type" | "dict_type":
            remedy = "it must be a mapping, such as {key: value}"
        case "list_type":
            remedy = "it must be a list, such as [a, b]"
        case "bool_parsing" | "bool_type":
            remedy = "it must be true or false"
        case "int_parsing" | "int_from_float" | "int_type":
            remedy = "it must be a whole number"
        case "float_parsing" | "float_type":
            remedy = "it must be a number, such as 0.001 or 1e-3"
        case "string_pattern_mismatch":
            remedy = "it must be the 64 hexadecimal digits that sha256sum prints"
        case _:
            remedy = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    return f"{show(key, value)} is not valid: {remedy}."


def _nearest_key(key: str) -> str:
    section, _, last = key.rpartition(".")
    if key in DEFAULTS:
        return f"Dotted keys belong in `sweep`; elsewhere write `{section}: {{{last}: ...}}`."
    if elsewhere := [known for known in DEFAULTS if known.rpartition(".")[2] == last]:
        return f"Did you mean '{'lr_params.initial_lr' if last == 'learning_rate' else elsewhere[0]}'?"
    if key == "optimizer.weight_decay":
        return "Did you mean 'lambda'?"
    prefix = f"{section}." if section else ""
    siblings = (known.removeprefix(prefix).partition(".")[0] for known in DEFAULTS if known.startswith(prefix))
    return f"{suggest(last, siblings)} config/README.md lists every key."


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if key.value in lines:
                raise UserError(
                    f"{key.start_mark.name}: `{key.value}` is set twice, on lines {lines[key.value]} and {line}. "
                    "Remove one."
                )
            lines[key.value] = line
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    """Reads a YAML file. Unlike Snakemake, it refuses a repeated key instead of taking the last value."""
    with path.open("rb") as stream:
        return yaml.load(stream, _UniqueKeyLoader)
