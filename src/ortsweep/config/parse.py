"""From a raw mapping to typed settings, with one plain message for a mistake."""

import copy
import functools
import io
import json
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ortsweep.config.extent import check_extent, too_deep
from ortsweep.config.keys import DEFAULTS
from ortsweep.config.other_names import hint_for
from ortsweep.config.settings import Group, Settings
from ortsweep.config.values import Section, show
from ortsweep.errors import UserError, suggest

Kind = TypeVar("Kind", bound=Section)


def parse(config: Mapping[str, Any]) -> Settings:
    """Returns the typed settings of one trial. Raises UserError for a key or value that is not valid."""
    return validated(Settings, config)


def validated(kind: type[Kind], config: Mapping[str, Any]) -> Kind:
    """Returns the mapping as the pydantic model `kind`. Raises UserError, with the first mistake in plain words."""
    try:
        return kind.model_validate(dict(config))
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and the misspelling is the news.
        first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise UserError(_explain(first, kind)) from None


def _explain(error: ErrorDetails, kind: type[Section]) -> str:
    key = ".".join(str(part) for part in error["loc"] if part != "[key]")
    value = error["input"]
    match error["type"]:
        case "extra_forbidden":
            nearest = _nearest_key(key) if kind is Settings else suggest(key, kind.known_keys())
            return f"{show(key, value)} is not a setting. {nearest}"
        case "missing":
            return f"`{key}` is missing. Add it."
        case "literal_error":
            choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            return f"{show(key, value)} is not valid. {suggest(str(value), choices)}"
        case "model_type" | "dict_type":
            remedy = "it must be a mapping, such as {key: value}"
        case "list_type":
            remedy = "it must be a list, such as [a, b]"
        case "too_short" if not value:
            remedy = "it must not be empty"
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
    if section.startswith("optimizer.groups."):
        return f"A group has the keys {', '.join(Group.known_keys())}."
    if hint := hint_for(key):
        return hint
    if elsewhere := [known for known in DEFAULTS if known.rpartition(".")[2] == last]:
        return f"Did you mean '{elsewhere[0]}'?"
    prefix = f"{section}." if section else ""
    siblings = (known.removeprefix(prefix).partition(".")[0] for known in DEFAULTS if known.startswith(prefix))
    return f"{suggest(last, siblings)} config/README.md lists every key."


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        check_extent(node, self.name)  # on the nodes, since constructing a merge key writes its aliases out
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_clock_time = isinstance(node, yaml.ScalarNode) and node.tag.endswith(":int") and ":" in node.value
        return node.value if is_clock_time else super().construct_object(node, deep)  # YAML makes 12:00:00 43200

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in lines:
                raise UserError(
                    f"{key.start_mark.name}: `{key.value}` is set twice, on lines {lines[key.value]} and {line}. "
                    "Remove one."
                )
            lines[key.value] = line
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    """Reads a YAML file. Unlike Snakemake, it refuses a repeated key instead of taking the last value."""
    text = _read_utf8(path)
    try:
        return copy.deepcopy(_parsed(text, str(path)))
    except RecursionError:
        raise too_deep(str(path)) from None
    except yaml.MarkedYAMLError as error:
        raise UserError(_explain_syntax(path, text, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{path}, line {line} holds a control character. Remove it, and save as UTF-8.") from None
    except ValueError as error:  # YAML takes 2024-13-01 for a date
        raise UserError(f"{path} has a value that YAML cannot read: {error}. Put it in quotes.") from None


@functools.lru_cache(1024)
def _parsed(text: str, name: str) -> Any:
    """Parsing is most of what it costs to load a trial, which each job on a whole sweep does for all of them."""
    stream = io.StringIO(text.replace("\t", " ") if _is_json(text) else text)
    stream.name = name
    return yaml.load(stream, _UniqueKeyLoader)


def _read_utf8(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode("utf-8-sig")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Correct the path.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line} is not UTF-8. Save the file as UTF-8.") from None


def _is_json(text: str) -> bool:
    """Snakemake also takes JSON, which is YAML except that it may be indented with tabs."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _explain_syntax(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    mark, start = error.problem_mark, error.context_mark
    assert mark, "the loader always says where"
    if text[mark.index : mark.index + 1] == "\t":
        return f"{path}, line {mark.line + 1} has a tab, which YAML does not allow. Use spaces."
    if "\xa0" in "".join(text.splitlines()[max(0, mark.line - 1) : mark.line + 1]):
        return f"{path}, line {mark.line + 1} or the one before has a no-break space. Type a plain space there."
    begun = f" ({error.context} from line {start.line + 1})" if start and start.line != mark.line else ""
    return (
        f"{path}, line {mark.line + 1} is not valid YAML: {error.problem}{begun}. "
        "Check the indentation, brackets and quotes; a value that starts with * or holds ': ' needs quotes."
    )
