"""Dotted keys, such as `lr_params.initial_lr`, into nested mappings."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic.fields import FieldInfo

from ortsweep.config.settings import Settings
from ortsweep.config.values import Section


def _parts(key: str) -> list[str]:
    # Tensor names may hold dots.
    return key.split(".", 1 if key.startswith("input_name_map.") else -1)


def get(config: Mapping[str, Any], key: str) -> Any:
    value: Any = config
    for part in _parts(key):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `config` with each dotted key set. A mapping is merged in; an empty one clears."""
    result = copy.deepcopy(dict(config))
    for key, value in flatten(overrides).items():
        *parents, last = _parts(key)
        section = result
        for part in parents:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        section[last] = copy.deepcopy(value)
    return result


def declared(section: type[Section] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting's dotted key and field, in the order of their declaration."""
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        kinds = (field.annotation, *get_args(field.annotation))
        if inner := [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]:
            yield from declared(inner[0], f"{key}.")
        else:
            yield key, field


DEFAULTS = {key: None if field.is_required() else field.default for key, field in declared()}
