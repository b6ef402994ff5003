import os

from ortsweep.files import read_once


def test_a_file_is_read_again_only_when_it_changes_even_under_its_old_time(tmp_path):
    reads = []

    def read(path):
        reads.append(path.read_text())
        return reads[-1]

    path, other = tmp_path / "file", tmp_path / "other"
    path.write_text("one")
    other.write_text("two")
    os.utime(other, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    assert [read_once(read, path), read_once(read, path)] == ["one", "one"]
    other.replace(path)
    assert read_once(read, path) == "two"
    assert reads == ["one", "two"]
