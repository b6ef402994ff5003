import hashlib
import os

import pytest

from ortsweep.store import digests
from ortsweep.store.digests import Digests

LARGE = 1 << 17


@pytest.fixture
def reads(monkeypatch):
    made, read = [], digests.sha256_of
    monkeypatch.setattr(digests, "sha256_of", lambda *paths: made.append(paths) or read(*paths))
    return made


@pytest.mark.parametrize("sizes", [[LARGE], [1, 2, 3]], ids=["a large file", "many small ones"])
def test_files_are_read_again_only_after_a_change(tmp_path, reads, sizes):
    paths = [tmp_path / str(size) for size in sizes]
    for path, size in zip(paths, sizes, strict=True):
        path.write_bytes(b"a" * size)
    for _ in range(2):
        assert Digests(tmp_path / "hashes").of_content(*paths) == hashlib.sha256(b"a" * sum(sizes)).hexdigest()
    assert len(reads) == 1

    before = paths[0].stat()
    paths[0].write_bytes(b"b" * sizes[0])
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    expected = hashlib.sha256(b"b" * sizes[0] + b"a" * sum(sizes[1:])).hexdigest()
    assert Digests(tmp_path / "hashes").of_content(*paths) == expected


def test_a_remembered_hash_that_is_cut_short_is_not_used(tmp_path):
    (path := tmp_path / "file").write_bytes(b"a" * LARGE)
    expected = Digests(tmp_path / "hashes").of_content(path)
    (entry,) = (tmp_path / "hashes").iterdir()
    for length in (entry.stat().st_size - 2, 70, 0):
        os.truncate(entry, length)
        assert Digests(tmp_path / "hashes").of_content(path) == expected


def test_a_folders_hash_has_its_names_and_where_each_file_ends(tmp_path):
    found = []
    for number, files in enumerate([{"a": "12", "b": "3"}, {"a": "1", "b": "23"}, {"a": "12", "c": "3"}] * 2):
        (folder := tmp_path / str(number)).mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
        found.append(Digests(tmp_path / "hashes").of_path(folder))
    assert found[:3] == found[3:]
    assert len(set(found)) == 3
