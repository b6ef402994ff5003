"""What the release left on disk opens whole: a finished sweep, and a search that was killed.

Training times are in metrics.csv, so a row that is unchanged was not trained again.
"""

import csv
import io
import re
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from released.project import ARCHIVE, EXTENSION, SECOND_ARCHIVE, snakemake, unpack

from ortsweep.cli import main
from support.project import same_bits, weights_in

# The finished sweep. The pruned trial's model is a factory's, and all others' an ONNX file.
WINNER = "adam-lr0.05-b8-f553f629e5"
PRUNED = "lamb-lr0.05-b8-945f343783"
STOPPED = "lamb-lr1e-05-b8-ef2de10b85"
# The search, whose stop is at update 8 of 16. It has a STOPPED too.
KILLED = "lamb-lr0.05-b8-80a578cf2a"
ZERO = "lamb-lr0.05-b8-dp2-zero2-200d524652"
TENSOR = "lamb-lr0.05-b8-tp2-9f8957d33e"
# The release wrote no receipts, so every other rule would run again too. The fixture `forced` covers that.
REPORTING = ["--allowed-rules", "all", "summary", "report"]
TRAINING = [*REPORTING, "artifacts", "guard", "layout", "train_to_stop", "promote", "train", "evaluate"]
TRAINING += ["prune", "prune_sweep"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Nothing runs in this copy."""
    return unpack(tmp_path_factory.mktemp("stored"))


@pytest.fixture
def project(workdir):
    return unpack(workdir)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Trains on from the stored shards, model and checkpoints."""
    snakemake(folder := unpack(tmp_path_factory.mktemp("resumed")), "search.yaml", *TRAINING)
    return folder


@pytest.fixture(scope="module")
def forced(tmp_path_factory):
    """Without receipts every rule runs again, also where Snakemake itself sees no reason."""
    snakemake(folder := unpack(tmp_path_factory.mktemp("forced")), "finished.yaml", "--rerun-triggers", "params")
    return folder


def rows_of(path):
    return list(csv.DictReader(io.StringIO(path.read_text())))


def column(path, name):
    return [float(row[name]) for row in rows_of(path)]


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def contents(folder, *patterns):
    found = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    assert found
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def changed(before, folder):
    return sorted(name for name, was in before.items() if contents(folder, name)[name] != was)


def assert_same_training(trial, expected):
    """To rounding, since this may be another processor."""
    ours, theirs = (
        {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(folder / "model.onnx").graph.initializer}
        for folder in (trial, expected)
    )
    assert len(theirs) == 4
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, atol=2e-5, err_msg=name)
    for name in ("update", "loss", "learning_rate", "grad_norm"):
        assert column(trial / "metrics.csv", name) == pytest.approx(column(expected / "metrics.csv", name), rel=1e-3)


def assert_same_summary(path, expected):
    ours, theirs = ({row["trial"]: row for row in rows_of(each)} for each in (path, expected))
    assert ours.keys() == theirs.keys()
    for name, row in theirs.items():
        assert row.keys() <= ours[name].keys()
        assert ours[name]["status"] == row["status"]
        for figure in row.keys() & {"test_loss", "accuracy", "validation_loss", "train_loss"}:
            assert float(ours[name][figure] or "nan") == pytest.approx(float(row[figure] or "nan"), 1e-3, nan_ok=True)


def assert_reported(output):
    page = (output / "report.html").read_text()
    assert [name for name in names_in(output / "trials") if name not in page] == []


@pytest.mark.parametrize("file", [ARCHIVE, SECOND_ARCHIVE], ids=["first", "second"])
def test_the_archive_holds_no_absolute_path_and_no_owner(file):
    # The nodes of a language model have names such as /model/embed_tokens/Gather.
    absolute = re.compile(rb"(?<![\w./-])/(?!model/)(?:tmp|home|root|usr|opt|var|mnt|srv|Users|[a-z]{3,}/[\w.-]+)/")
    with tarfile.open(file) as archive:
        for member in archive:
            content = archive.extractfile(member).read() if member.isfile() else b""
            assert not absolute.search(content), member.name
            assert set(re.findall(rb'"host": "(.*?)"', content)) <= {b"host"}, member.name
            assert (member.uname, member.gname, member.uid, member.issym()) == ("", "", 0, False), member.name


@pytest.mark.parametrize(
    ("arguments", "states"),
    [
        (["finished"], {WINNER: "completed 16/16", PRUNED: "completed 16/16", STOPPED: "stopped 8/16"}),
        (
            ["search", "--verbose"],
            {KILLED: "interrupted 11/16", ZERO: "paused 8/16", TENSOR: "paused 8/16", STOPPED: "stopped 8/16"},
        ),
    ],
    ids=["finished", "search"],
)
def test_status_lists_every_trial(project, capsys, arguments, states):
    assert main(["status", *arguments]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert {row[0]: " ".join(row[1:3]) for row in rows if row and row[0] in states} == states


@pytest.mark.parametrize("folder", ["best", f"trials/{WINNER}", f"trials/{PRUNED}"])
def test_predictions_are_those_of_the_release(project, capsys, folder):
    arguments = ["predict", f"finished/{folder}", "new.csv"]
    assert main(arguments) == 0
    printed = capsys.readouterr().out
    assert main([*arguments, "--output", "labels.csv", "--verbose"]) == 0
    ours, theirs = Path("labels.csv"), Path("expected", f"{Path(folder).name}.csv")
    assert printed.splitlines() == ours.read_text().splitlines()
    assert list(rows_of(ours)[0]) == list(rows_of(theirs)[0])
    assert [row["kind"] for row in rows_of(ours)] == [row["kind"] for row in rows_of(theirs)]
    for name in ("probability_ash", "probability_elm", "probability_oak"):
        assert column(ours, name) == pytest.approx(column(theirs, name), abs=1e-5)


def test_a_finished_sweep_is_reported_from_its_stored_records(project):
    output = project / "finished"
    results = [path for name in ("data", "models", "artifacts", "trials") for path in (output / name).rglob("*")]
    # A config is written anew when a release adds keys.
    times = {path: path.stat().st_mtime_ns for path in results if path.is_file() and path.name != "config.yaml"}
    snakemake(project, "finished.yaml", *REPORTING)
    assert [path for path, time in times.items() if path.stat().st_mtime_ns != time] == []
    assert names_in(output / "trials") == {WINNER, PRUNED, STOPPED}
    assert_reported(output)


@pytest.mark.parametrize("name", [WINNER, PRUNED, STOPPED])
@pytest.mark.slow
def test_running_every_rule_again_trains_nothing(stored, forced, name):
    trial = Path("finished/trials", name)
    before = contents(stored / trial, "*.csv", "model.onnx", "provenance.json", "checkpoints/*/*")
    assert changed(before, forced / trial) == []
    assert list((forced / trial).rglob("set_aside")) == []


@pytest.mark.slow
def test_running_every_rule_again_keeps_every_path_and_the_ranking(stored, forced):
    before, after = stored / "finished", forced / "finished"
    gone = [name for name in contents(before, "**/*") if not (after / name).exists()]
    assert set(gone) <= set(contents(before, "plans/*.json"))  # which the present plan has replaced
    for folder in ("data", "models", "artifacts", "trials"):
        assert names_in(after / folder) == names_in(before / folder)
    assert changed(contents(before, "data/**/*.pb", "best/model.onnx"), after) == []
    assert_same_summary(after / "summary.csv", before / "summary.csv")
    assert_reported(after)
    assert "Nothing to be done" in snakemake(forced, "finished.yaml", "--dry-run", "--rerun-triggers", "params")


@pytest.mark.parametrize(("name", "saved"), [(KILLED, 10), (ZERO, 8), (TENSOR, 8)])
@pytest.mark.slow
def test_a_trial_resumes_to_the_weights_of_the_release(stored, resumed, name, saved):
    trial = Path("search/trials", name)
    assert_same_training(resumed / trial, stored / "expected/search" / name)
    before, after = (column(folder / trial / "metrics.csv", "seconds")[:saved] for folder in (stored, resumed))
    assert after == before


def test_a_search_goes_on_as_under_the_release(stored, resumed):
    before, after = stored / "search", resumed / "search"
    assert_same_summary(after / "summary.csv", stored / "expected/search/summary.csv")
    kept = contents(before, "data/**/*", f"trials/{STOPPED}/*.csv", f"trials/{STOPPED}/checkpoints/*/*")
    assert changed(kept, after) == []
    for name in names_in(before / "artifacts"):  # their graphs are compiled again, in place
        then, now = (weights_in(each / "artifacts" / name / "inference_model.onnx") for each in (before, after))
        assert same_bits(then, now)
    assert list(after.rglob("set_aside")) == []
    assert_reported(after)


@pytest.mark.slow
def test_an_extension_gets_the_name_and_the_weights_that_it_did(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = project / "finished"
    before = contents(output, "summary.csv", "best/*", "trials/*/*.csv", "trials/*/model.onnx")
    assert main(["extend", f"finished/trials/{WINNER}", "--verbose", *EXTENSION]) == 0
    (expected,) = Path("expected/extended").iterdir()
    assert_same_training(output / "trials" / expected.name, expected)
    assert changed(before, output) == []


def test_a_trial_is_reproduced(project, capsys):
    trial = Path("finished/trials", WINNER)
    status = main(["reproduce", str(trial), "--output-dir", "again", "--verbose"])
    assert_same_training(Path("again/trials", WINNER), trial)
    # Another processor may round otherwise, which the command must then say.
    is_identical = Path("again/trials", WINNER, "model.onnx").read_bytes() == (trial / "model.onnx").read_bytes()
    assert (status, "are identical" in capsys.readouterr().out) == ((0, True) if is_identical else (1, False))
