"""All that reads an older stored form."""

from collections.abc import Mapping
from typing import Any


def current_config(config: Mapping[str, Any], *, is_frozen: bool = False) -> dict[str, Any]:
    """Returns a config in today's keys. A trial's frozen one may also be given as if a user had written it."""
    if not isinstance(config.get("data"), dict):
        return dict(config)
    data = dict(config["data"])
    # Both releases filled in `pack: true` where only texts are packed. The first knew no conversations.
    packs_conversations = data.pop("pack_conversations", "messages" in data or not is_frozen)
    if data.get("pack") is True and not (packs_conversations or data.get("messages") or data.get("prompt")):
        data["pack"] = "texts"
    return {**config, "data": data}
