"""Hashes of the tensors in a safetensors file. The user's cache remembers them, so a large model is read once."""

import hashlib
import json
import os
from pathlib import Path

from ortsweep import stages
from ortsweep.errors import UserError
from ortsweep.files import read_once
from ortsweep.ir.tensor_index import Entry, index_of
from ortsweep.machine import cache_dir, in_threads
from ortsweep.store.digests import Digests

_AT_ONCE = 2**20  # bytes


def digests_of_tensors(file: Path) -> dict[str, str]:
    """Returns the SHA-256 of each tensor's bytes."""
    index_of(file)  # which explains a missing file
    return read_once(_remembered, file)


def digest_of_weights(file: Path) -> str:
    """Hashes the names, types, shapes and values in the file, or its bytes if it is damaged."""
    try:
        listed = {name: [*index_of(file)[name][:2], digest] for name, digest in digests_of_tensors(file).items()}
    except UserError:  # which the job that reads it reports
        return Digests(cache_dir() / "hashes").of_content(file)
    return hashlib.sha256(json.dumps(listed, sort_keys=True).encode()).hexdigest()


def _remembered(file: Path) -> dict[str, str]:
    found = Digests(cache_dir() / "tensor_hashes").remembered([file.resolve()], lambda: json.dumps(_computed(file)))
    return dict(json.loads(found))


def _computed(file: Path) -> dict[str, str]:
    index, done = index_of(file), [0]
    total = sum(each.stop - each.start for each in index.values())

    def of_entry(entry: Entry) -> str:
        digest, buffer = hashlib.sha256(), memoryview(bytearray(_AT_ONCE))
        for first in range(entry.start, entry.stop, _AT_ONCE):
            digest.update(buffer[: os.preadv(stream.fileno(), [buffer[: entry.stop - first]], first)])
        done[0] += entry.stop - entry.start
        stages.reached(done[0], total)
        return digest.hexdigest()

    with file.open("rb") as stream, stages.stage(f"Reading {file.name}"):
        return dict(zip(index, in_threads(of_entry, [*index.values()]), strict=True))
