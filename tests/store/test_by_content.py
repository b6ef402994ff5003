import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from logging import getLogger
from pathlib import Path

import pytest

from ortsweep.logs import noting_warnings
from ortsweep.store import by_content


class Maker:
    def __init__(self, results: Path) -> None:
        self.results, self.calls, self.depends_on = results, 0, []

    def make(self, folder: Path) -> list[str]:
        self.calls += 1
        (folder / "inner").mkdir()
        (folder / "inner/small").write_text("small")
        (folder / "large").write_text("large" * 10)
        getLogger("ortsweep.test").warning("Mind the 100%.")
        return self.depends_on

    def obtain(self, user: str, key="key", make=None, **circumstances) -> bool:
        is_reused = by_content.obtain(self.results, "kind", key, self.results / user, make or self.make, circumstances)
        assert [(self.results / user / x).read_text() for x in ("inner/small", "large")] == ["small", "large" * 10]
        return is_reused

    def entries(self) -> list[Path]:
        return [*self.results.glob("kind/[!.]*")]


@pytest.fixture
def maker(tmp_path, monkeypatch):
    monkeypatch.setattr(by_content, "SHARED_FROM_BYTES", 20)
    return Maker(tmp_path)


def test_a_key_is_made_once_and_its_warnings_come_back(maker, tmp_path):
    assert not maker.obtain("a")
    with noting_warnings(warnings := []):
        assert maker.obtain("b")
    assert (maker.calls, warnings) == (1, ["Mind the 100%."])
    assert (tmp_path / "a/large").samefile(tmp_path / "b/large")
    assert not (tmp_path / "a/inner/small").samefile(tmp_path / "b/inner/small")
    assert not maker.obtain("c", key="other")


def test_only_the_circumstances_that_a_result_depends_on_count(maker):
    maker.depends_on = ["seed"]
    found = [maker.obtain(f"{seed}-{length}", seed=seed, length=length) for length in (8, 9) for seed in (1, 2)]
    assert found == [False, False, True, True]


def test_another_version_of_the_library_reuses_nothing(maker, monkeypatch):
    maker.obtain("a")
    monkeypatch.setattr(by_content, "digest_of_library", lambda: "next")
    assert not maker.obtain("a")
    assert len(maker.entries()) == 1


@pytest.mark.parametrize("name", ["files/large", "files/inner/small", "entry.json"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("{}")])
def test_a_damaged_entry_is_made_again(maker, name, harm):
    maker.obtain("a")
    harm(maker.entries()[0] / name)
    assert [maker.obtain("a"), maker.obtain("b")] == [False, True]


def test_a_failed_job_leaves_no_entry(maker, tmp_path):
    def fail(folder):
        (folder / "large").write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        maker.obtain("a", make=fail)
    assert not [*tmp_path.rglob("large")]
    assert not maker.obtain("a")


def test_an_entry_goes_with_its_last_user(maker, tmp_path):
    maker.obtain("a")
    maker.obtain("b")
    maker.obtain("a", key="second")
    assert len(maker.entries()) == 2
    shutil.rmtree(tmp_path / "b")
    (killed := tmp_path / "kind/.killed.making").mkdir()
    os.utime(killed, (0, 0))
    maker.obtain("a", key="third")
    assert len(maker.entries()) == 1
    assert not killed.exists()


def test_jobs_with_one_key_work_once(maker):
    def slowly(folder):
        time.sleep(0.2)
        return maker.make(folder)

    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(lambda user: maker.obtain(user, make=slowly), "abc")) == [False, True, True]


def test_jobs_that_need_their_own_results_work_side_by_side(maker):
    maker.depends_on, both = ["seed"], threading.Barrier(2, timeout=20)
    maker.obtain("first", seed=0)

    def together(folder):
        both.wait()
        return maker.make(folder)

    with ThreadPoolExecutor() as pool:
        assert not any(pool.map(lambda seed: maker.obtain(str(seed), make=together, seed=seed), [1, 2]))


def test_a_second_project_takes_whole_entries_from_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv(by_content.SHARING_VARIABLE)
    monkeypatch.setenv("ORTSWEEP_CACHE_DIR", str(tmp_path / "cache"))
    first, second, third, fourth = (Maker(tmp_path / name) for name in "abcd")
    assert not first.obtain("a")
    shutil.rmtree(first.results)
    assert second.obtain("a")
    next((tmp_path / "cache").rglob("small")).write_text("wrong")
    assert not third.obtain("a")
    monkeypatch.setenv(by_content.SHARING_VARIABLE, "0")
    assert not fourth.obtain("a")
