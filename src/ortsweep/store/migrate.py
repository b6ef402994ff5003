"""Opens what earlier releases stored. Their files are never rewritten, so a trial's checksums and receipts hold.

Exports, compiled graphs and verdicts are not read here, since they are made again.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ortsweep.store import records
from ortsweep.store.paths import CONFIG, KEPT

LABEL_SCALE = "scale of the labels"  # a key among a record's hashes
_STAMP = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+ "
_OF_COMPUTATION = "computes:"  # begins a model's hash. Earlier releases hashed the bytes of its graph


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


def current_program(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of a `program.json` that still mean what they did. A stored trial's weights open by them."""
    if "key" in record:
        return dict(record)
    # The others described graphs of one length each.
    kept = {name: value for name, value in record.items() if name not in ("offsets", "lengths", "footprints")}
    return kept | {
        "stages": [{name: each[name] for name in ("trained", "untrained")} for each in kept.get("stages", ())]
    }


def hash_of_model(current: str, former: Iterable[str], stored: Collection[str]) -> str:
    """Returns a former hash of the model for as long as a stored trial knows it by that, and else the current one."""
    return next((each for each in former if each in stored), _OF_COMPUTATION + current)


def former_hash(of_bytes: "hashlib._Hash", has_frozen_batch_norm: bool, most_tokens: int | None) -> str:
    """Completes the hash of a model's graphs as the second release did, which told its trials from wrong ones."""
    if has_frozen_batch_norm:  # the first release trained the same graph with batch statistics
        of_bytes.update(b"frozen BatchNorm")
    if most_tokens:
        of_bytes.update(f"at most {most_tokens} tokens".encode())
    return of_bytes.hexdigest()


def former_hashes_in(output_dir: Path | None) -> frozenset[str]:
    """Returns the hashes of that kind in the results and checkpoints of all trials."""
    found = set()
    for trial in output_dir.glob("trials/*") if output_dir else ():
        for path in _records_of(trial):
            with suppress(OSError, ValueError, LookupError, TypeError):  # whoever needs the file reports its damage
                found.add(str(json.loads(path.read_bytes())["hashes"]["model"]))
    return frozenset(each for each in found if not each.startswith(_OF_COMPUTATION))


def _records_of(trial: Path) -> Iterator[Path]:
    for folder in (trial, trial / KEPT):
        yield from (folder / records.PROVENANCE, *folder.glob("stops/*.json"))
    yield from trial.glob("checkpoints/*/state.json")
    with suppress(OSError, ValueError, yaml.YAMLError):  # one line, since parsing every config would take seconds
        line = re.search(r"^checkpoints_dir:.*(\n .*)*", (trial / CONFIG).read_text("utf-8"), re.MULTILINE)
        if periodic := line and yaml.safe_load(line[0])["checkpoints_dir"]:
            yield from Path(periodic, trial.name).glob("*/state.json")


def was_not_hashed(what: str, recorded: Mapping[str, str]) -> bool:
    """Whether a record lacks this hash only because the first release did not take it."""
    return what == LABEL_SCALE and what not in recorded


def hash_of_result(origin: Mapping[str, Any], result: Path) -> str | None:
    """The first release wrote no receipts, and has the hash of a trial's model in its provenance."""
    digest: str | None = origin["hashes"].get(result.name)
    return digest


def warnings_in_log(log: Path) -> Iterator[str]:
    """A receipt of version 1 has no warnings, and only the job's log has them."""
    with suppress(OSError):
        for entry in re.split(_STAMP, log.read_text("utf-8", "replace"), flags=re.MULTILINE):
            if entry.startswith("WARNING ") and "back in the queue" not in entry:
                yield entry.removeprefix("WARNING ").strip()


def revision_in_log(log: Path) -> str | None:
    """Both releases wrote the commit of a copy from the Hub only into the job's log."""
    found = log.is_file() and re.search("is at revision ([0-9a-f]{40})", log.read_text("utf-8", "replace"))
    return found[1] if found else None
