"""Bounds the depth and size of a config, before anything walks through it or copies it."""

from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from ortsweep.errors import UserError

MOST_LEVELS = 100
MOST_REPEATED = 1_000_000  # values that aliases add
_CHARACTERS_IN_A_VALUE = 100  # a longer text counts as several


def too_deep(place: str) -> UserError:
    """Returns the error for a config that nests more than MOST_LEVELS deep."""
    return UserError(f"{place} is nested more than {MOST_LEVELS} levels deep. Check its brackets and indentation.")


def check_extent(config: Any, origin: str) -> None:
    """Raises UserError if a config holds itself, or is too deep or too large once its aliases are written out.

    It may be plain values or YAML's nodes. Each part is visited once, however many aliases name it.
    """
    measured: dict[int, tuple[int, int] | None] = {}  # by id: its levels and values, or None while it is open
    repeated = 0

    def measure(part: Any, level: int) -> tuple[int, int]:
        nonlocal repeated
        place = f"{origin}, line {part.start_mark.line + 1}" if isinstance(part, yaml.Node) else origin
        inner = _parts_of(part)
        if inner is None and not isinstance(part, yaml.Node):
            return 0, 1
        if id(part) in measured:
            if (known := measured[id(part)]) is None:
                raise UserError(f"{place} holds an alias of itself, and so has no end. Remove that alias.")
            if level + known[0] > MOST_LEVELS:
                raise too_deep(place)
            if (repeated := repeated + known[1]) > MOST_REPEATED:
                raise UserError(f"{place}: aliases repeat more than {MOST_REPEATED:,} values. Use fewer of them.")
            return known
        if inner is None:
            found = 0, 1 + len(part.value) // _CHARACTERS_IN_A_VALUE
        elif level == MOST_LEVELS:
            raise too_deep(place)
        else:
            measured[id(part)] = None
            extents = [measure(each, level + 1) for each in inner]
            found = 1 + max((levels for levels, _ in extents), default=0), 1 + sum(values for _, values in extents)
        measured[id(part)] = found
        return found

    measure(config, 0)


def _parts_of(part: Any) -> Iterable[Any] | None:
    """None for a single value."""
    if isinstance(part, yaml.MappingNode):
        return [each for pair in part.value for each in pair]
    if isinstance(part, yaml.SequenceNode):
        return part.value
    if isinstance(part, Mapping):
        return part.values()
    return part if isinstance(part, list | tuple) else None
