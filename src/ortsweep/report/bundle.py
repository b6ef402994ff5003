"""The JavaScript that draws the report's charts."""

import os
import socket
from contextlib import suppress
from importlib import metadata

import vl_convert

from ortsweep.machine import cache_dir


def vega_bundle() -> str:
    """Bundling takes a second, which is most of a small report's time. So the result stays in the user's cache."""
    file = cache_dir() / f"vega-{metadata.version('vl-convert-python')}.js"
    with suppress(OSError):
        return file.read_text("utf-8")
    bundle = vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")
    with suppress(OSError):  # the cache may be read-only or full
        file.parent.mkdir(parents=True, exist_ok=True)
        # Several runs may write at once.
        (partial := file.with_suffix(f".{socket.gethostname()}.{os.getpid()}")).write_text(bundle, "utf-8")
        partial.replace(file)
    return bundle
