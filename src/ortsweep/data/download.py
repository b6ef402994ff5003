"""Fetches a data file, which gets its final name only if its checksum is right."""

import http.client
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ortsweep import stages
from ortsweep.config.secrets import lacks_its_secret
from ortsweep.errors import UserError
from ortsweep.files import atomically, sha256_of


def download(url: str, originals: Sequence[str], checksum: str, destination: Path) -> None:
    """Fetches a URL to `destination`. Raises UserError, and leaves no file, if that fails or the checksum differs.

    Messages name `url`. The `originals` are what it stands for, with their secrets, and are tried in turn.
    """
    if destination.is_file() and sha256_of(destination) == checksum:
        return None
    failure = lacks_its_secret(url, "Put the whole URL in the config.")
    for original in originals:
        try:
            with stages.stage(f"Downloading {url}"), atomically(destination) as partial:
                _fetch(url, original, partial)
                return verify(url, checksum, partial)
        except UserError as error:
            failure = error
    raise failure


def _fetch(url: str, original: str, file: Path) -> None:
    try:
        parts, passwords = urlsplit(original), urllib.request.HTTPPasswordMgrWithPriorAuth()
        host = parts.netloc.rpartition("@")[2]
        if parts.username is not None:  # for this host alone, wherever it redirects to
            login = unquote(parts.username), unquote(parts.password or "")
            passwords.add_password(None, f"{parts.scheme}://{host}/", *login, is_authenticated=True)
        opener = urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))
        with opener.open(parts._replace(netloc=host).geturl(), timeout=60) as response, file.open("wb") as stream:
            while block := response.read(1 << 20):
                stream.write(block)
                stages.reached(
                    stream.tell(), stream.tell() + response.length if getattr(response, "length", None) else 0
                )
    except (OSError, ValueError, http.client.HTTPException) as error:
        # Those other errors quote the URL.
        reason = "it is not a valid URL" if isinstance(error, ValueError | http.client.InvalidURL) else error
        raise UserError(
            f"{url} could not be downloaded: {reason}. Try again, or put a local copy's path in its place."
        ) from None


def verify(source: str, checksum: str, *paths: Path) -> None:
    """Raises UserError if the files do not have this sha256. `source` names them in the message."""
    if (found := sha256_of(*paths)) != checksum:
        raise UserError(
            f"{source} has the sha256 {found}, but the config says {checksum}. "
            "If this is the data that you want, put the new checksum in the config."
        )
