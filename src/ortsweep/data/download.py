"""Fetches a data file, which gets its final name only if its checksum is right."""

import http.client
import shutil
import urllib.request
from pathlib import Path

from ortsweep.errors import UserError
from ortsweep.files import atomically, sha256_of


def download(url: str, checksum: str, destination: Path) -> None:
    """Fetches a URL to `destination`. Raises UserError, and leaves no file, if that fails or the checksum differs."""
    with atomically(destination) as partial:
        try:
            with urllib.request.urlopen(url, timeout=60) as response, partial.open("wb") as stream:
                shutil.copyfileobj(response, stream)
        except (OSError, http.client.HTTPException) as error:
            raise UserError(
                f"{url} could not be downloaded: {error}. Try again, or put a local copy's path in its place."
            ) from None
        verify(url, checksum, partial)


def verify(source: str, checksum: str, *paths: Path) -> None:
    """Raises UserError if the files do not have this sha256. `source` names them in the message."""
    if (found := sha256_of(*paths)) != checksum:
        raise UserError(
            f"{source} has the sha256 {found}, but the config says {checksum}. "
            "If this is the data that you want, put the new checksum in the config."
        )
