"""A run that fails or is interrupted takes nothing away, and a run shows no figure that no longer holds."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import yaml

from ortsweep.cli import main
from support.editable import BROKEN, DIVERGING, Project, contents, extensions_in
from support.forked import Interrupt, run

pytestmark = pytest.mark.slow


def test_a_search_whose_trials_all_fail_for_good_keeps_the_last_winner(ran, fresh):
    project = ran(halves=True, measures=True)
    before = contents(project.results / "best")
    project.edit("train")
    project.edit("metric", BROKEN)
    done = run(project.folder, "--retries", 1, succeeds=False)
    assert "there is no winner, and best/ stays as it was" in done.output
    assert "the search waits" not in done.output
    assert contents(project.results / "best") == before
    assert [(x["status"], "ZeroDivisionError" in x["reason"]) for x in project.summary()] == 2 * [("failed", True)]


def test_a_sweep_whose_trials_all_diverge_keeps_the_last_winner(ran):
    before = contents((project := ran()).results / "best")
    done = run(project.folder, *DIVERGING, succeeds=False)
    assert "there is no winner" in done.output
    assert (contents(project.results / "best"), [x["status"] for x in project.summary()]) == (before, ["diverged"])
    assert "so best/ is as it was" in (project.results / "report.html").read_text()


@pytest.mark.parametrize(
    ("rule", "write", "statuses"), [("train", 8, {"paused", "waiting"}), ("export", 2, {"waiting"})]
)
def test_ctrl_c_fails_no_trial(tmp_path, capsys, rule, write, statuses):
    project = Project(tmp_path).write()
    done = run(tmp_path, interrupt=Interrupt(rule, write), succeeds=False)
    assert "Interrupted." in done.output
    assert [word for word in ("Exception", "Traceback", "Error", "failed") if word in done.output] == []
    assert {row["status"] for row in project.summary()} == statuses
    assert main(["status", str(project.results), "--follow"]) == 0
    said = "".join(capsys.readouterr())
    assert [word for word in ("failed", "search") if word in said] == []


def test_an_interrupted_run_leaves_the_last_winner(ran):
    before = contents((project := ran()).results / "best")
    project.rates = (0.2, 0.3)
    run(project.write().folder, interrupt=Interrupt("prune", 0, signal.SIGINT), succeeds=False)
    assert "completed" in [row["status"] for row in project.summary()]
    assert contents(project.results / "best") == before


def test_an_extension_gets_new_figures_or_none(ran, tmp_path):
    def shown():
        (row,) = extensions_in(project.results)
        return row

    def from_scratch():
        shutil.rmtree((anew := project.copy(tmp_path / project.test_name)).results / "trials" / shown()["trial"])
        run(anew.folder, *anew.extension_of(anew.summary()[0]["trial"]))
        found = [json.loads(x.read_text()) for x in anew.results.glob("trials/*/evaluation.json")]
        newest = json.loads((anew.results / "best/evaluation.json").read_text())["hashes"]
        return next(x["test_loss"] for x in found if x["update"] == 6 and x["hashes"] == newest)

    project = ran(rates=(0.1,))
    run(project.folder, *project.extension_of(project.summary()[0]["trial"]))
    losses = set()
    for project.test_name in ("test", "other_test"):
        project.edit("test")
        assert not run(project.folder).trained
        assert shown()["extends"] == project.summary()[0]["trial"]
        assert float(shown()["test loss"]) == pytest.approx(from_scratch(), rel=1e-3)
        losses.add(shown()["test loss"])
    assert (len(losses), run(project.folder).jobs) == (2, [])

    project.edit("train")
    assert run(project.folder).trained == {project.summary()[0]["trial"]}
    assert (shown()["test loss"], "changed" in shown()["status"], run(project.folder).jobs) == ("", True, [])


def test_an_extension_on_data_of_its_own_shows_no_old_figures(ran):
    project = ran(rates=(0.1,))
    arguments = project.extension_of(project.summary()[0]["trial"])
    shutil.copy(project.folder / "other_test.csv", project.folder / "more.csv")
    (longer := project.folder / "longer.yaml").write_text(longer.read_text().replace("train.csv", "more.csv"))
    run(project.folder, *arguments)
    project.edit("test")
    run(project.folder)
    assert [(row["test loss"], "changed" in row["status"]) for row in extensions_in(project.results)] == [("", True)]


def test_a_module_that_the_ranking_metric_imports_decides_the_winner(tmp_path):
    config = (project := Project(tmp_path, measures=True, halves=True)).config()
    config["sweep"] |= {"metric": "height", "direction": "max"}
    winners = []
    for version in (0, BROKEN + 1):  # whose factor is negative
        project.edit("metric", version)
        (tmp_path / "my.yaml").write_text(yaml.safe_dump(config))
        run(tmp_path)
        winners.append(json.loads((project.results / "best/best.json").read_text())["trial"])
    assert winners[0] != winners[1]
    assert run(tmp_path).jobs == []


def test_an_edit_of_what_the_loss_computes_retrains_and_no_other(tmp_path):
    project = Project(tmp_path, model="onnx", rates=(0.1,), has_own_loss=True).write()
    trained, before = run(tmp_path).trained, project.summary()
    assert (len(trained), run(tmp_path).jobs) == (1, [])
    project.edit("loss")  # in a module that it imports
    assert (run(tmp_path).trained, project.summary() == before) == (trained, False)
    (tmp_path / "loss.py").write_text("# A remark.\n" + (tmp_path / "loss.py").read_text())
    assert not run(tmp_path).trained


def test_the_reports_warnings_need_no_logs(tmp_path):
    project = Project(tmp_path, rates=(0.1,)).write()
    factory = Path(tmp_path, "net.py")
    factory.write_text(factory.read_text() + "import logging\nlogging.getLogger('ortsweep').warning('Mind the gap.')\n")
    run(tmp_path)
    shutil.rmtree(project.results / "logs")
    (project.results / "report.html").unlink()
    assert run(tmp_path).jobs == ["report"]
    assert "Mind the gap." in (project.results / "report.html").read_text()


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_gets_one_message_and_changes_no_search(small_disk, fresh):
    project, filler = Project(small_disk, proposes=True).write(), small_disk / "filler"
    for free in (0, 300_000):  # for Snakemake's lock, and for the second trial
        filler.write_bytes(b"")
        filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - free))
        said = run(small_disk, "--retries", 1, "--keep-going", succeeds=False).output
        assert ("is full. Free some space" in said, "Traceback" in said, "goes on without" in said) == (
            True,
            False,
            False,
        )
    filler.unlink()
    run(small_disk)
    assert project.outcome() == fresh(proposes=True).outcome()
