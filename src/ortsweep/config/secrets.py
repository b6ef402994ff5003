"""Keeps the passwords and tokens in a config's URLs out of all that is stored or shown."""

import json
import os
import re
from typing import Any

from ortsweep.errors import UserError

HIDDEN = "***"
_LOGIN = r"[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$)).*@"  # the second for a password whose / ? or # is not escaped
_URL = re.compile(rf"(?P<scheme>[a-zA-Z][\w+.-]*://)(?P<login>{_LOGIN})?(?P<place>[^?#]*)(?P<rest>.*)", re.DOTALL)
_HARMLESS = re.compile(
    r"(alt|charset|dl|download|export|format|gid|inline|output|raw|sheet|sslmode|timeout|v|version)=[\w.-]{0,12}"
    r"|(ref|rev|revision)=[\w./-]*",
    re.IGNORECASE,
)
_SURELY_SECRET = re.compile(
    r"([\w-]*[-_])?(auth|credentials?|password|secret|sig|signature|token|(api|(aws)?access)[-_]?key(id)?)=.*",
    re.IGNORECASE,
)
_FOR_FACTORIES_VARIABLE = "ORTSWEEP_SECRETS"

_originals: dict[str, dict[str, None]] = {}  # by their hidden form. They exist only in this process's memory


def without_secrets(text: str, has_checksum: bool = True) -> str:
    """Returns a URL with its login and its parameters' values hidden, and any other text as it is.

    Any parameter may be a key. Without a checksum they also tell one file from another, so only the sure ones go.
    """
    if not (url := _URL.fullmatch(text)):
        return text

    def hidden(parameter: re.Match[str]) -> str:
        name, is_named, _ = parameter[0].partition("=")
        stays = _HARMLESS.fullmatch(parameter[0]) if has_checksum else not _SURELY_SECRET.fullmatch(parameter[0])
        return parameter[0] if stays else f"{name}=" * bool(is_named) + HIDDEN

    return url["scheme"] + f"{HIDDEN}@" * bool(url["login"]) + url["place"] + re.sub("[^?#&;]+", hidden, url["rest"])


def hide_secrets(config: Any, is_argument: bool = False) -> Any:
    """Returns a copy of a config in which the URLs have none. `originals_of` and `revealed` have them from then on."""
    if isinstance(config, dict):
        return {key: hide_secrets(x, is_argument or _is_of_arguments(key)) for key, x in config.items()}
    if isinstance(config, list):
        return [hide_secrets(each, is_argument) for each in config]
    if not isinstance(config, str) or (public := without_secrets(config, not is_argument)) == config:
        return config
    if is_argument:  # the user's function runs in several jobs, on any machine
        os.environ[_FOR_FACTORIES_VARIABLE] = json.dumps(_for_factories() | {public: config})
    else:
        _originals.setdefault(public, {})[config] = None
    return public


def _is_of_arguments(key: object) -> bool:
    return not {"args", "loss_args"}.isdisjoint(str(key).split("."))


def originals_of(url: str) -> list[str]:
    """Returns the URLs that one from a config stands for. That is none, if it is a stored one with a hidden part."""
    return list(_originals.get(url, [url] * (HIDDEN not in url)))


def revealed(arguments: Any) -> Any:
    """Returns `model.args` or `loss_args` with their secrets."""
    if isinstance(arguments, dict):
        return {key: revealed(each) for key, each in arguments.items()}
    if isinstance(arguments, list):
        return list(map(revealed, arguments))
    if not (isinstance(arguments, str) and HIDDEN in arguments and _URL.fullmatch(arguments)):
        return arguments
    if arguments not in (known := _for_factories()):
        raise lacks_its_secret(arguments, "Put the whole URL in the config.")
    return known[arguments]


def lacks_its_secret(url: str, remedy: str) -> UserError:
    """The error for a URL that has no original."""
    return UserError(f"{url} is from a stored config, which keeps no password or token. {remedy}")


def _for_factories() -> dict[str, str]:
    return json.loads(os.environ.get(_FOR_FACTORIES_VARIABLE) or "{}")
