"""Builds the kernels in `csrc/`, on the machine that runs them."""

import ctypes
import functools
import logging
from pathlib import Path

from ortsweep.extensions import build

logger = logging.getLogger(__name__)


@functools.cache
def native_library() -> Path | None:
    """Returns the library of our CPU kernels, built if need be. Returns None, with a warning, if that fails."""
    vectors = build.vector_flags()
    arithmetic = ("-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast")
    flags = ("-O3", *arithmetic, *vectors, *(["-mfma"] if vectors else []))
    source = Path(__file__).parent / "csrc/library.cpp"
    library = build.Library("ortsweep_graph", (source,), flags, ("-fopenmp",))
    try:
        build.load(library)
    except build.BuildError as error:
        logger.warning("The model runs on standard operators alone, which is slower, because %s", error)
        return None
    return library.path


def tell_threads(threads: int) -> None:
    """Tells the kernels how many threads the sessions of this process have. It changes only their speed."""
    ctypes.CDLL(str(native_library())).SetPoolSize(threads)


def lend_threads(count: int) -> None:
    """Lets the kernels use so many threads, if their sessions have fewer. That changes no bit of their results."""
    ctypes.CDLL(str(native_library())).SetTeamSize(count)
