"""What the second release left on disk opens whole: a chat sweep under LoRA, a search by TPE, and paused trials."""

from pathlib import Path

import pytest
from released.project import SECOND_ARCHIVE, unpack
from released.test_stored import assert_same_summary, assert_same_training, changed, column, contents, names_in, rows_of
from safetensors.numpy import load_file

from ortsweep.cli import main
from support.editable import extensions_in
from support.forked import run

PAUSED = {"lamb-lr0.05-b8-80a578cf2a": 6, "lamb-lr0.05-b8-dp2-zero3-e078ad7c0b": 7}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Nothing runs in this copy."""
    return unpack(tmp_path_factory.mktemp("stored"), SECOND_ARCHIVE)


@pytest.fixture
def project(workdir):
    return unpack(workdir, SECOND_ARCHIVE)


def run_again(project, name):
    """The archive has no .snakemake, and no report."""
    done = run(project, "--configfile", f"{name}.yaml")
    page = (project / name / "report.html").read_text()
    assert [row["trial"] for row in rows_of(project / name / "summary.csv") if row["trial"] not in page] == []
    return done


@pytest.mark.parametrize("name", ["chat", "tpe", "remote", "paused"])
def test_status_lists_every_trial(project, capsys, name):
    assert main(["status", name]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:-1]]
    states = {row[0]: row[1] for row in rows}
    assert states == dict.fromkeys(names_in(project / name / "trials"), "paused" if name == "paused" else "completed")
    assert name != "paused" or {row[0]: row[2] for row in rows} == {x: f"{saved}/16" for x, saved in PAUSED.items()}


@pytest.mark.parametrize("name", ["tpe", "remote"])
def test_predictions_are_those_of_the_release(project, name):
    assert main(["predict", f"{name}/best", "new.csv", "--output", "labels.csv"]) == 0
    for each in ("probability_ash", "probability_elm", "probability_oak"):
        assert column(Path("labels.csv"), each) == pytest.approx(column(Path(f"expected/{name}.csv"), each), abs=1e-5)


def test_answers_are_those_of_the_release(project):
    assert main(["predict", "chat/best", "prompts.jsonl", "--max-new-tokens", "6", "--output", "answers.csv"]) == 0
    assert rows_of(Path("answers.csv")) == rows_of(Path("expected/chat.csv"))


@pytest.mark.parametrize(("rate", "exported"), [(0.001, None), (0.03, "chat/best")])
def test_an_export_is_that_of_the_release(project, rate, exported):
    (trial,) = project.glob(f"chat/trials/adam-lr{rate}-*")
    assert main(["export", str(trial), "--output", "again"]) == 0
    for file in ("huggingface/model.safetensors", "adapter/adapter_model.safetensors"):
        ours, theirs = (load_file(Path(folder, file)) for folder in ("again", exported or trial))
        assert ours.keys() == theirs.keys()
        assert [name for name in theirs if ours[name] != pytest.approx(theirs[name], abs=1e-6)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chat", "tpe"])
def test_a_finished_sweep_keeps_its_trials_and_trains_nothing(stored, project, name):
    assert not run_again(project, name).trained
    before, after = stored / name, project / name
    assert names_in(after / "trials") == names_in(before / "trials")
    kept = contents(before, "trials/*/*.onnx", "trials/*/metrics.csv", "trials/*/*/*.safetensors", "trials/*/*/*/*")
    assert changed(kept, after) == []
    assert_same_summary(after / "summary.csv", before / "summary.csv")
    assert [row["status"] for row in extensions_in(after)] == ["completed"] * (name == "tpe")
    assert run_again(project, name).jobs == []


@pytest.mark.slow
def test_paused_trials_resume_to_the_weights_of_the_release(stored, project):
    run_again(project, "paused")
    assert names_in(project / "paused/trials") == PAUSED.keys()
    for name, saved in PAUSED.items():
        before, after = (folder / "paused/trials" / name for folder in (stored, project))
        assert_same_training(after, stored / "expected" / name)
        assert column(after / "metrics.csv", "seconds")[:saved] == column(before / "metrics.csv", "seconds")


@pytest.mark.slow
def test_a_trial_whose_url_had_a_token_hands_its_results_to_one_without(stored, project):
    assert not run_again(project, "remote").trained  # nor is its server there any more
    best = contents(project / "remote/best", "*")
    assert best["model.onnx"] == (stored / "remote/best/model.onnx").read_bytes()
    assert [name for name, content in best.items() if b"hunter2" in content] == []
