"""Keeps the passwords and tokens in a config's URLs out of all that is stored or shown."""

import re
from typing import Any

from ortsweep.errors import UserError

HIDDEN = "***"
_URL = re.compile(r"(?P<scheme>[a-zA-Z][\w+.-]*://)(?P<login>[^/?#]*@)?(?P<place>[^?#]*)(?P<rest>[?#].*)?", re.DOTALL)
# Any other parameter may be a key, whatever its name.
_HARMLESS = {"alt", "dl", "download", "export", "format", "gid", "inline", "output", "raw", "ref", "rev", "revision"}
_HARMLESS |= {"sheet", "v", "version", "charset", "sslmode", "timeout"}

_originals: dict[str, dict[str, None]] = {}  # by their hidden form. They exist only in this process's memory


def without_secrets(text: str) -> str:
    """Returns a URL with its login and its parameters' values hidden, and any other text as it is."""
    if not (url := _URL.fullmatch(text)):
        return text

    def hidden(parameter: re.Match[str]) -> str:
        name, is_named, _ = parameter[0].partition("=")
        return parameter[0] if name.lower() in _HARMLESS else f"{name}=" * bool(is_named) + HIDDEN

    return (
        url["scheme"] + f"{HIDDEN}@" * bool(url["login"]) + url["place"] + re.sub("[^?#&]+", hidden, url["rest"] or "")
    )


def hide_secrets(config: Any) -> Any:
    """Returns a copy of a config in which the URLs have none. `originals_of` has them from then on.

    `model.args` stays, since no checksum tells a factory's URLs apart, and jobs on other machines need them.
    """
    if isinstance(config, dict):
        return {key: x if "args" in str(key).split(".") else hide_secrets(x) for key, x in config.items()}
    if isinstance(config, list):
        return list(map(hide_secrets, config))
    if not isinstance(config, str) or (public := without_secrets(config)) == config:
        return config
    _originals.setdefault(public, {})[config] = None
    return public


def originals_of(url: str) -> list[str]:
    """Returns the URLs that one from a config stands for. That is none, if it is a stored one with a hidden part."""
    return list(_originals.get(url, [url] * (HIDDEN not in url)))


def lacks_its_secret(url: str, remedy: str) -> UserError:
    """The error for a URL that has no original."""
    return UserError(f"{url} is from a stored config, which keeps no password or token. {remedy}")
