"""In a sweep over several kinds of data, a key that only some kinds need may be meant for those alone."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ortsweep.config import keys
from ortsweep.config.data import ARRAYS, TABLES, format_for
from ortsweep.config.parse import parse
from ortsweep.errors import UserError
from ortsweep.sweep.points import Point

# For each key: the formats that it is usually for, and those to which it applies only in a sweep without the first.
_USUALLY_FOR = {
    "data.image_size": (("images",), ("parquet",)),
    "data.image_channels": (("images",), ("parquet",)),
    "data.categorical": (TABLES, ARRAYS),
}


def keys_for_other_sources(base: Mapping[str, Any], points: Sequence[Point]) -> list[list[str]]:
    """Returns for each point the keys that it must go without, since they are meant for other points' data."""
    formats = [_format_at(base, point) for point in points]
    present = set(formats)
    return [
        [key for key, (usual, others) in _USUALLY_FOR.items() if own in others and present.intersection(usual)]
        for own in formats
    ]


def _format_at(base: Mapping[str, Any], point: Point) -> str | None:
    of_data = {key: value for key, value in point.items() if key.partition(".")[0] == "data"}
    with suppress(UserError):  # the point's own check says what is wrong
        data = parse(keys.overridden({"data": base.get("data")}, of_data)).data
        return format_for(data) if data else None
    return None
