"""What a user's function may read beside its arguments, and the present state of each such thing.

A name is a file's path from the working directory, or has one of the prefixes below. watcher.py finds the names.
"""

import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

from ortsweep.config.identity import digest_of
from ortsweep.store.digests import Digests

Reads = dict[str, str | None]  # a hash of each thing's state, or None if it was absent

VARIABLE, PACKAGE, LISTING, PRESENCE = "variable:", "package:", "listing:", "presence:"
MENTION = "mention:"  # a file that is not seen to be read, and may be
WRITTEN = "written"  # the state of one that is an output instead
SETUP = f"{VARIABLE}the site's setup"  # stands for the variables that a job has and Snakemake has not
_WORDS = {
    VARIABLE: "the variable",
    PACKAGE: "the package",
    LISTING: "the list of files in",
    PRESENCE: "the presence of",
    MENTION: "",
}
_SURROUNDINGS_VARIABLE = "ORTSWEEP_SURROUNDINGS"


def fix_surroundings(setup: list[str]) -> None:
    """Has this process and its jobs judge by the variables and the search path that it has now.

    A job's own may differ, under conda or on a cluster, and Snakemake would then find a change on every run.
    """
    os.environ.pop(_SURROUNDINGS_VARIABLE, None)
    surroundings = _surroundings()
    surroundings["variables"] |= {SETUP.removeprefix(VARIABLE): digest_of(setup)} if setup else {}
    os.environ[_SURROUNDINGS_VARIABLE] = json.dumps(surroundings)


def _surroundings() -> dict[str, Any]:
    if fixed := os.environ.get(_SURROUNDINGS_VARIABLE):
        return json.loads(fixed)
    return {"variables": {name: digest_of(value) for name, value in os.environ.items()}, "path": sys.path}


def is_set_for_this_job(variable: str) -> bool:
    """Whether it has another value here than in Snakemake."""
    here = digest_of(os.environ[variable]) if variable in os.environ else None
    return _surroundings()["variables"].get(variable) != here


def find_package(name: str) -> Path | None:
    """Returns the top-level file or folder of that name on the search path. An absolute name stands for itself."""
    return next(filter(Path.exists, (Path(folder, name) for folder in _surroundings()["path"])), None)


def state_of(name: str, digests: Digests) -> str | None:
    """Hashes a thing as it is now."""
    prefix, what = _split(name)
    if prefix == VARIABLE:
        return _surroundings()["variables"].get(what)
    if prefix == PACKAGE:
        return _of_package(found, digests) if (found := find_package(what)) else None
    path = Path(what)
    if prefix == LISTING:
        return digest_of(sorted(x.name for x in path.glob("[!.]*") if x.name != "__pycache__"))
    if prefix == PRESENCE:
        return "present" if path.exists() else None
    return digests.of_content(path) if path.is_file() else None


def in_words(name: str) -> str:
    """Names a thing within a message."""
    prefix, what = _split(name)
    return what if name == SETUP else f"{_WORDS.get(prefix, '')} {what}".lstrip()


def _split(name: str) -> tuple[str, str]:
    prefix = next(filter(name.startswith, _WORDS), "")
    return prefix, name.removeprefix(prefix)


@functools.cache
def _of_package(location: Path, digests: Digests) -> str | None:
    """Once in a process, since a package has thousands of files, and every trial asks."""
    return digests.of_path(location)
