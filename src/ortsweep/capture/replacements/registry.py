"""The table of replacements, by the function that each stands for."""

from collections.abc import Callable
from typing import Any

REPLACEMENTS: dict[Any, Callable[..., Any]] = {}


def replaces(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers the decorated function as the replacement of these."""

    def register(replacement: Callable[..., Any]) -> Callable[..., Any]:
        REPLACEMENTS.update(dict.fromkeys(functions, replacement))
        return replacement

    return register
