"""Tracking in a local MLflow store, and in Weights & Biases: offline, and with a stand-in for its server."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import yaml

from ortsweep.cli import main
from ortsweep.config import keys
from ortsweep.errors import UserError
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.train import train
from ortsweep.store import records
from ortsweep.tracking import process, sending
from ortsweep.tracking.sending import Sender, senders_for
from support import project
from support.forked import run
from support.project import metrics, record, table
from support.sweeps import RATE, planned, swept
from support.workflow import ROOT

from .wandb_server import Server

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


@pytest.fixture(autouse=True)
def data(workdir, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(workdir))
    project.write_data()


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    import mlflow

    mlflow.MlflowClient(f"sqlite:///{(path := tmp_path_factory.mktemp('mlflow') / 'empty.db')}").search_experiments()
    return path


@pytest.fixture
def uri(empty_store, workdir):
    return f"sqlite:///{shutil.copy(empty_store, workdir / 'mlflow.db')}"


@pytest.fixture
def server(monkeypatch):
    import wandb

    with Server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setattr("ortsweep.tracking.wandb._SECONDS_TO_CONFIRM", 0)
        yield server
        wandb.teardown()
        server.shutdown()


def half_trained(rates=(0.1, 0.2), **tracking):
    """Returns the plan and its trials, which have made three of their six updates."""
    settings = {"tracking": tracking | {"project": "ours"}, "evaluation_period": 2, "sweep.grid": {RATE: list(rates)}}
    plan = planned(settings)
    return plan, [project.crash_at(project.build(trial), 4) for trial in plan.trials.values()]


def finish(trials):
    for trial in trials:
        train(trial)
        evaluate(trial)


def assert_is_in_mlflow(trial, uri, experiment="ours"):
    client, runs = runs_in(uri, experiment)
    (found,) = (each for each in runs if each.info.run_name == trial.name)
    assert (found.info.status, found.data.params[RATE]) == ("FINISHED", str(trial.settings.lr_params.initial_lr))
    history = sorted((each.step, each.value) for each in client.get_metric_history(found.info.run_id, "loss"))
    assert history == list(enumerate(metrics(trial, "loss"), 1))
    assert sorted(each.step for each in client.get_metric_history(found.info.run_id, "test_loss")) == [2, 4, 6]
    assert found.data.metrics["final/accuracy"] == record(trial, "evaluation.json")["accuracy"]


def assert_is_in_wandb(trial, server):
    found = server.named(trial.name)
    losses = [(row["update"], row["loss"]) for row in found.history if "loss" in row]
    assert losses == list(enumerate(metrics(trial, "loss"), 1))
    assert [row["update"] for row in found.history if "test_loss" in row] == [2, 4, 6]
    assert found.summary["final/accuracy"] == record(trial, "evaluation.json")["accuracy"]
    assert json.loads(found.config)[RATE]["value"] == trial.settings.lr_params.initial_lr


def runs_in(uri, experiment):
    import mlflow

    client = mlflow.MlflowClient(uri)
    found = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return client, sorted(found, key=lambda each: each.info.run_name)


@pytest.mark.slow
def test_a_resumed_trial_is_one_run_with_each_update_once(uri):
    plan, (trial,) = half_trained([0.1], mlflow=uri)
    assert senders_for(plan)[0].send(plan)
    assert runs_in(uri, "ours")[1][0].info.status == "RUNNING"
    finish([trial])
    assert [main(["track"]), main(["track"])] == [0, 0]
    assert len(runs_in(uri, "ours")[1]) == 1
    assert_is_in_mlflow(trial, uri)


@pytest.mark.slow
@pytest.mark.parametrize("was_stored", [False, True], ids=["the rows are lost", "the answer is lost"])
def test_mlflow_gets_each_row_once_after_a_failure_that_holds_up_no_other_trial(uri, was_stored, monkeypatch, caplog):
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    plan, (first, second) = half_trained(mlflow=uri)
    finish([first, second])
    log_batch = SqlAlchemyStore.log_batch

    def failing_for_the_first(store, run_id, **batch):
        is_first = store.get_run(run_id).info.run_name == first.name
        if was_stored or not is_first:
            log_batch(store, run_id, **batch)
        if is_first:
            raise ConnectionError

    monkeypatch.setenv("MLFLOW_ENABLE_ASYNC_LOGGING", "true")
    with mock.patch.object(SqlAlchemyStore, "log_batch", failing_for_the_first):
        assert not senders_for(plan)[0].send(plan)
    assert f"Tracking in MLflow failed for {first.name}" in caplog.text
    assert_is_in_mlflow(second, uri)
    assert main(["track"]) == 0
    assert_is_in_mlflow(first, uri)


@pytest.mark.slow
@pytest.mark.parametrize("deleted", ["run", "run for good", "experiment"])
def test_what_was_deleted_in_mlflow_is_replaced(uri, deleted):
    plan, trials = half_trained(mlflow=uri)
    assert (sender := senders_for(plan)[0]).send(plan)
    client, (found, _) = runs_in(uri, "ours")
    if deleted == "experiment":
        client.delete_experiment(found.info.experiment_id)
    else:
        client.delete_run(found.info.run_id)
    if deleted == "run for good":  # as by `mlflow gc`
        client._tracking_client.store._hard_delete_run(found.info.run_id)
    finish(trials)
    assert sender.send(plan)
    for trial in trials:
        assert_is_in_mlflow(trial, uri, "ours (2)" if deleted == "experiment" else "ours")


@pytest.mark.slow
def test_a_record_that_counts_queued_rows_as_sent_is_not_believed(uri):
    plan, (trial,) = half_trained([0.1], mlflow=uri)
    senders_for(plan)[0].send(plan)
    ((key, entry),) = records.read(trial.folder / "tracking.json").items()
    records.write(trial.folder / "tracking.json", {key: {"run": entry["run"], "updates": 5, "evaluations": 4}})
    finish([trial])
    assert main(["track"]) == 0
    assert_is_in_mlflow(trial, uri)


SEND_AND_DIE = """
import os, pathlib
from ortsweep.tracking.sending import Plan, senders_for
plan = Plan.latest(pathlib.Path("results"))
assert senders_for(plan)[0].send(plan)
os._exit(0)
"""


def send_and_die():
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    subprocess.run([sys.executable, "-c", SEND_AND_DIE], env=environment, check=True, capture_output=True, timeout=100)


@pytest.mark.slow
def test_rows_that_were_queued_for_wandb_at_a_kill_are_sent_again(server):
    _, (trial,) = half_trained([0.1], wandb="online")
    server.refusals[trial.name] = 503
    send_and_die()
    assert not server.named(trial.name).history
    server.refusals.clear()
    assert main(["track"]) == 0
    assert len(server.named(trial.name).history) == 4
    finish([trial])
    assert main(["track"]) == 0
    assert_is_in_wandb(trial, server)


@pytest.mark.slow
def test_the_newest_offline_run_is_whole_after_a_kill():
    import wandb

    _, (trial,) = half_trained([0.1], wandb="offline")
    send_and_die()
    finish([trial])
    assert [main(["track"]), main(["track"])] == [0, 0]
    wandb.teardown()
    assert len({path.name for path in Path("results/wandb").glob("offline-run-*/*.wandb")}) == 1
    assert len(list(Path("results/wandb").glob("offline-run-*"))) == 2
    (newest,) = (path.read_bytes() for path in Path("results/wandb/latest-run").glob("*.wandb"))
    assert all(str(each).encode() in newest for each in [trial.name, RATE, *metrics(trial, "loss")])


@pytest.mark.slow
@pytest.mark.parametrize("status", [400, 503], ids=["the client drops the rows", "the client tries for ever"])
def test_a_run_that_wandb_refuses_holds_up_no_other_and_is_sent_later(server, status):
    _, (first, second) = half_trained(wandb="online")
    finish([first, second])
    server.refusals[first.name] = status
    with mock.patch("ortsweep.tracking.wandb._SECONDS_TO_UPLOAD", 3):
        assert main(["track"]) == 1
    assert_is_in_wandb(second, server)
    server.refusals.clear()
    assert main(["track"]) == 0
    assert_is_in_wandb(first, server)


@pytest.mark.slow
@pytest.mark.parametrize("is_open", [False, True], ids=["between two sweeps", "during one"])
def test_a_run_that_was_deleted_in_wandb_is_replaced(server, is_open):
    plan, trials = half_trained(wandb="online")
    assert (sender := senders_for(plan)[0]).send(plan, is_last_chance=not is_open)
    server.delete(trials[0].name)
    finish(trials)
    assert sender.send(plan)
    for trial in trials:
        assert_is_in_wandb(trial, server)


def test_only_trials_whose_files_have_changed_are_read_again():
    plan, trials = half_trained(wandb="offline")
    finish(trials[:1])
    sender = Sender("a tracker", "anywhere", lambda: mock.Mock(**{"start.return_value": "run"}))
    for _ in range(2):  # the first writes the records
        sender.send(plan)
    with mock.patch.object(sending, "read_result", wraps=sending.read_result) as reading:
        sender.send(plan)
        records.append_row(trials[1].folder / records.METRICS, {"update": 4, "loss": 1})
        sender.send(plan)
    assert [call.args[1].name for call in reading.call_args_list] == [trials[1].name]


def test_a_tracker_that_is_down_is_not_tried_for_each_trial(caplog):
    plan, _ = half_trained(wandb="offline")
    error = ConnectionError("http://me:secret@127.0.0.1/api is down")
    tracker = mock.Mock(**{"start.side_effect": error, "check.side_effect": error})
    sender = Sender("a tracker", "anywhere", lambda: tracker)
    assert [sender.send(plan), sender.send(plan), sender.send(plan, is_last_chance=True)] == 3 * [False]
    assert (tracker.start.call_count, caplog.text.count("Tracking in a tracker failed with")) == (2, 1)
    assert "ConnectionError: http://127.0.0.1/api is down" in caplog.text


@pytest.mark.slow
def test_a_tracker_that_never_answers_holds_up_neither_the_other_nor_the_end(server, monkeypatch, caplog):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "MLFLOW_HTTP_REQUEST_TIMEOUT": "1000"}
    monkeypatch.setattr(process, "_SECONDS_TO_FINISH", 1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        plan, (trial,) = half_trained([0.1], mlflow=f"http://127.0.0.1:{mute.getsockname()[1]}", wandb="online")
        finish([trial])
        with process.tracking(Path("tracking.log"), environment) as follow:
            follow(plan.file)
            deadline = time.monotonic() + 100
            while not any("status" in each.summary for each in list(server.runs.values())):
                assert time.monotonic() < deadline
                time.sleep(0.1)
    assert_is_in_wandb(trial, server)
    assert "The tracker is too slow to wait for" in caplog.text


@pytest.mark.slow
def test_a_tracker_that_fails_stops_neither_training_nor_the_other(workdir):
    Path("mlflow.db").write_text("This is no database, and long enough to be taken for one. " * 20)
    tracking = {"mlflow": f"sqlite:///{workdir}/mlflow.db", "wandb": "offline"}
    config = keys.overridden(project.MLP, {"tracking": tracking, "sweep.grid": {RATE: [0.1, 0.2]}})
    Path("my.yaml").write_text(yaml.safe_dump(config))
    assert run(workdir).output.count("Tracking in MLflow failed") == 1
    rows = table("results/summary.csv")
    assert [row["status"] for row in rows] == 2 * ["completed"]
    stored = [path.read_bytes() for path in Path("results/wandb").glob("offline-run-*/*.wandb")]
    assert len(stored) == 2
    for row in rows:
        (own,) = (each for each in stored if row["trial"].encode() in each)
        losses = [each["loss"] for each in table(f"results/trials/{row['trial']}/metrics.csv")]
        assert all(json.dumps(float(value)).encode() in own for value in [*losses, row["test_loss"]])


def test_mistakes(capsys):
    with pytest.raises(UserError, match=r"has no effect without `tracking\.mlflow`"):
        planned({"tracking.project": "ours"})
    with pytest.raises(UserError, match="cannot be swept"):
        planned({"sweep.grid": {"tracking.wandb": ["online", "offline"]}})
    swept({})
    assert (main(["track"]), "names no tracker" in capsys.readouterr().err) == (1, True)


def test_a_secret_in_the_uri_or_among_a_models_arguments_is_neither_stored_nor_sent(uri, monkeypatch):
    import mlflow

    monkeypatch.setenv("ORTSWEEP_SECRETS", "")
    whole = f"{uri}?check_same_thread=false"  # a parameter that could be a key
    Path("net.py").write_text("import torch\ndef net(url):\n    return torch.nn.Linear(5, 3)\n")
    model = {"factory": "net.py:net", "args": {"url": "https://example.org/weights?token=s3cret"}}
    (trial,) = swept(
        {"model": None, "tracking.mlflow": whole} | {f"model.{x}": model[x] for x in model}
    ).trials.values()
    assert "thread=false" not in trial.paths.config.read_text()
    monkeypatch.setattr("ortsweep.config.secrets._originals", {})  # as in a new process
    assert main(["track"]) == 1
    monkeypatch.setenv("MLFLOW_TRACKING_URI", whole)
    assert main(["track"]) == 0
    (sent,) = (client := mlflow.MlflowClient(uri)).search_runs([x.experiment_id for x in client.search_experiments()])
    assert "weights?token=***" in str(sent.data.params)
