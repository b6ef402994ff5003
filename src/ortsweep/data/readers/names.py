"""The names of columns, arrays, classes and categories, matched as a person would."""

import fnmatch
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from ortsweep.config.data import USUAL_LABELS, Data
from ortsweep.config.values import show
from ortsweep.errors import UserError, list_some, suggest

logger = logging.getLogger(__name__)

USUAL_TEXTS = ("text", "sentence")
INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060]")


def tidied(name: str) -> str:
    """Returns a name with one spelling for each letter and space, and without characters that show as nothing."""
    return " ".join(INVISIBLE.sub("", unicodedata.normalize("NFKC", name)).split())


def key_of(name: str) -> str:
    """Returns the form in which names are compared, which ignores letter case and spacing."""
    return tidied(name).casefold().replace(" ", "_")


def is_identifier(name: str) -> bool:
    """Whether a column's name says that it identifies something, as `id`, `user_id` and `PassengerId` do."""
    return bool(re.search(r"(^|[-_.])id$", key_of(name)) or re.search(r"[a-z]I[dD]$", name))


def select(names: Sequence[str], patterns: Sequence[str], key: str, path: Path) -> list[str]:
    """The names that the setting `key` means, in its order and in the file's spelling.

    The name of a list or of a JSON object means all of its columns.
    """
    keys, chosen = [key_of(name) for name in names], []
    for pattern in patterns:
        wanted = key_of(pattern)
        found = [pattern] if pattern in names else []
        found = found or [name for name, each in zip(names, keys, strict=True) if each == wanted]
        found = found or [name for name, each in zip(names, keys, strict=True) if fnmatch.fnmatchcase(each, wanted)]
        found = found or [name for name, each in zip(names, keys, strict=True) if each.startswith(f"{wanted}.")]
        if not found:
            raise UserError(f"{show(key, pattern)} is not in {path}. {suggest(pattern, names)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def find_labels(names: Sequence[str], given: Sequence[str], path: Path) -> list[str]:
    """Returns the label columns: those in `given`, or else the one column or list with a usual name, if any."""
    if given:
        return select(names, given, "data.label", path)
    found = [name for name in names if key_of(name) in USUAL_LABELS]
    found = found or [name[:-2] for name in names if name.endswith(".0") and key_of(name[:-2]) in USUAL_LABELS]
    if len(found) > 1:
        raise UserError(f"{path}: both '{found[0]}' and '{found[1]}' may be the label. Name one in `data.label`.")
    return select(names, found, "data.label", path)


def find_features(names: Sequence[str], labels: Sequence[str], data: Data, path: Path) -> list[str]:
    """Returns the columns that the model reads: those chosen by `data`, without the labels and the dropped ones."""
    dropped = select(names, data.drop_columns, "data.drop_columns", path)
    if both := [name for name in labels if name in dropped]:
        raise UserError(f"{path}: '{both[0]}' is the label, and is in `data.drop_columns`. Change one.")
    chosen = select(names, data.columns, "data.columns", path) or names
    if not (features := [name for name in chosen if name not in dropped and name not in labels]):
        raise UserError(f"{path} has no column besides the label and those that are left out. Add the features.")
    return features


def in_order(names: Iterable[str], what: str) -> list[str]:
    """Classes or categories as they are numbered: sorted, and by value if all are whole numbers."""
    ordered = sorted(set(names))
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in ordered):
        ordered.sort(key=int)
    logger.info("The %s are %s.", what, list_some(map(repr, ordered), most=100))
    spellings: dict[str, str] = {}
    for name in ordered:
        if (other := spellings.setdefault(name.casefold().strip(" .,;"), name)) != name:
            logger.warning("%r and %r are two %s. If they mean the same, spell them alike.", other, name, what)
    return ordered


def unknown_class(place: str, name: str, classes: Sequence[str]) -> UserError:
    """Returns the error for a label that the training data does not have."""
    return UserError(f"{place}: the class {name!r} is not in `data.train`. {suggest(name, classes)}")
