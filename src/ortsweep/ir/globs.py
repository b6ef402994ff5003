"""Selects tensors by the names or globs in a setting."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from ortsweep.config.values import show
from ortsweep.errors import UserError, suggest


def matching(key: str, patterns: Sequence[str], names: Collection[str], by_name_only: Collection[str] = ()) -> set[str]:
    """Returns the `names` that the patterns of the setting `key` select, and refuses a pattern that selects none.

    A tensor in `by_name_only` is selected by its exact name, but by no glob.
    """
    selected = set()
    for pattern in patterns:
        is_name = pattern in names or pattern in by_name_only
        found = {pattern} if is_name else {name for name in names if fnmatchcase(name, pattern)}
        if not found:
            raise UserError(f"{show(key, pattern)} matches no tensor of the model. {suggest(pattern, names)}")
        selected |= found
    return selected
