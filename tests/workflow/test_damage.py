"""Results that were deleted, cut short or interrupted are repaired from what is left."""

import os
import shutil
import signal

import pytest

from ortsweep.cli import main
from support.editable import contents
from support.forked import Interrupt, run

pytestmark = pytest.mark.slow


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("best/model.onnx", os.remove),
        ("best/model.onnx", truncate),
        ("data/*/train/*.pb", os.remove),
        ("data/*/test/*.pb", truncate),
        ("models/*/model.onnx", truncate),
        ("artifacts/*/program.json", truncate),
        ("artifacts/*/graphs/gradients_*.onnx", os.remove),
        ("guards/*.json", truncate),
        ("trials/*/model.onnx", truncate),
        ("trials/*/evaluation.json", truncate),
        ("trials/*/evaluation.json", os.remove),
        ("trials/*/provenance.json", truncate),
        ("trials/*/metrics.csv", os.remove),
        ("trials/*/config.yaml", truncate),
        ("report.html", truncate),
    ],
)
def test_a_damaged_result_comes_back_without_training(ran, fresh, pattern, harm):
    project = ran()
    before = {path: path.read_bytes() for path in project.results.glob(pattern)}
    assert before
    for path in before:
        harm(path)
    done = run(project.folder)
    assert not done.trained
    assert any(str(path.relative_to(project.folder).parent) in done.output for path in before)
    assert project.outcome() == fresh().outcome()
    assert [path for path, content in before.items() if len(path.read_bytes()) != len(content)] == []


@pytest.mark.parametrize(
    "pattern", ["search/*/*.json", "trials/*/stops/*.json", "trials/*/stops/model.onnx", "trials/*/metrics.csv"]
)
def test_a_damaged_search_comes_back_without_training(ran, fresh, pattern):
    project = ran(halves=True)
    assert [truncate(path) for path in project.results.glob(pattern)]
    assert not run(project.folder).trained
    assert project.outcome() == fresh(halves=True).outcome()


def test_a_damaged_decision_at_a_later_stop_is_made_again(ran):
    project = ran(halves=True, stops=(0.25, 0.5), rates=(0.01, 0.1, 0.5, 2.0))
    before = project.outcome()
    truncate(*project.results.glob("search/*/0.5.json"))
    assert not run(project.folder).trained
    assert project.outcome() == before


def test_results_without_their_second_copy_survive_a_repeated_job(ran):
    project = ran(halves=True, prunes=True)
    before = project.outcome()
    assert [shutil.rmtree(folder) for folder in project.results.glob("trials/*/kept")]
    assert not run(project.folder, "--forcerun", "artifacts").trained
    assert project.outcome() == before


def test_a_dry_run_names_the_damage_and_repairs_nothing(ran):
    truncate(model := (project := ran()).results / "best/model.onnx")
    before = contents(model.parent)
    done = run(project.folder, "--dry-run")
    assert "results/best/model.onnx was altered or damaged" in done.output
    assert (done.jobs, contents(model.parent)) == (["report", "summary"], before)


def test_commands_name_a_damaged_file(ran, capsys, monkeypatch):
    monkeypatch.chdir((project := ran()).folder)
    trial = project.results / "trials" / project.summary()[0]["trial"]
    for name, command in [
        ("evaluation.json", ["status", "results"]),
        ("provenance.json", ["reproduce", str(trial)]),
        ("model.onnx", ["predict", str(trial), "test.csv"]),
        ("dataset.json", ["predict", str(trial), "test.csv"]),
    ]:
        truncate(trial / name)
        main(command)
        said = "".join(capsys.readouterr())
        assert f"{trial.name}/{name}" in said and "unexpectedly" not in said


@pytest.mark.parametrize("rule", ["artifacts", "evaluate"])
def test_an_interrupted_repeat_loses_nothing(ran, fresh, rule):
    project = ran(rates=(0.1,))
    best = contents(project.results / "best")
    run(project.folder, "--forcerun", rule, interrupt=Interrupt(rule, write=6 * (rule == "artifacts")), succeeds=False)
    assert contents(project.results / "best") == best
    assert not run(project.folder).trained
    assert project.outcome() == fresh(rates=(0.1,)).outcome()


@pytest.mark.parametrize("write", range(20, 70, 12))
def test_a_kill_leaves_one_winner_in_best(ran, fresh, write):
    project = ran()
    (project.results / "best/notes.txt").write_text("mine")
    former = contents(project.results / "best")
    project.rates = (float(project.summary()[1]["lr_params.initial_lr"]),)
    run(project.write().folder, interrupt=Interrupt("summary", write, signal.SIGKILL), succeeds=False)
    left = contents(project.results / "best")
    run(project.folder, "--unlock")
    run(project.folder)
    assert left in (former, new := contents(project.results / "best"))
    assert (new["notes.txt"], new["model.onnx"] == former["model.onnx"]) == (b"mine", False)
