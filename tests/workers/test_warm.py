"""What a worker keeps from trial to trial changes no bit, and spares the warming up."""

import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.train import train
from ortsweep.runtime import streams, turns, warm
from ortsweep.runtime.onnxruntime import sessions
from ortsweep.runtime.torch import cuda_graphs
from ortsweep.store import records
from ortsweep.store.programs import load_program
from ortsweep.training.engine import Engine
from ortsweep.training.learner import Learner
from ortsweep.training.pacing import LISTENER
from ortsweep.training.resting_weights import RestingWeights
from support import families, project
from support.fake_gpu import FakeGpu
from support.families import PRECISIONS
from support.fusing import Replays
from support.project import final_weights, metrics, record, same_bits
from support.sweeps import RATE

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.fixture(autouse=True)
def new_worker():
    with mock.patch.multiple(warm, _idle=[], _shared={}):
        yield


@contextmanager
def counting(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as calls:
        yield calls


def in_a_worker(trials):
    for trial in trials:
        for job in (train, evaluate):
            with warm.keeping():
                job(trial)


def assert_as_alone(trial, base, changes):
    alone = project.run(changes | {"output_dir": "alone"}, base)
    assert same_bits(final_weights(trial), final_weights(alone))
    assert str(metrics(trial, "loss")) == str(metrics(alone, "loss"))
    assert str(record(trial, "evaluation.json")) == str(record(alone, "evaluation.json"))


@pytest.mark.parametrize("name", ["resnet", "bert"])
def test_trials_of_any_seed_and_optimizer_take_turns_in_one_engine(name, executor):
    base = families.config(name) | {"evaluation_period": 2, "test_data_dir": "train", "num_updates": 3}
    changes = [
        {RATE: 1e30, "training_optimizer_name": "SGD"},
        {"seed": 1, "training_optimizer_name": "Lamb", "optimizer": {"ema_decay": 0.5}},
        {"training_optimizer_name": "Adam"},
    ]
    trials = [project.prepare(each, base) for each in changes]
    with counting(Engine, "__init__") as engines, Replays().in_use():
        in_a_worker(trials)
    assert (engines.call_count, record(trials[0], "training.json")["status"]) == (1, "diverged")
    with Replays().in_use():
        for trial, each in [*zip(trials, changes, strict=True)][1:]:
            assert_as_alone(trial, base, each)


def test_frozen_weights_are_read_once_whatever_the_rank_and_the_batch_size(executor):
    base = families.config("llama") | {"test_data_dir": "train", "num_updates": 2, "lora": {"rank": 2}}
    changes = [{}, {"lora.rank": 4}, {"batch_size": 1}, {"batch_size": 1, RATE: 0.1}, {"batch_size": 1, "seed": 1}]
    trials = [project.prepare(each, base) for each in changes]
    with counting(RestingWeights, "_load") as loads:
        in_a_worker(trials)
    frozen = load_program(trials[0].inputs.artifacts).frozen
    # The factory's weights come from the seed.
    assert sum(not frozen.keys().isdisjoint(call.args[0].forms) for call in loads.call_args_list) == 2
    for trial, each in [*zip(trials, changes, strict=True)][1:]:
        assert_as_alone(trial, base, each)


def test_a_further_trial_opens_no_session_and_a_failed_one_leaves_none():
    project.write_data()
    first, second, third = (project.prepare({RATE: rate}) for rate in (0.1, 0.2, 0.3))
    in_a_worker([first])
    with mock.patch.object(sessions, "_options", side_effect=AssertionError):
        in_a_worker([second])
    with pytest.raises(project.Crash), warm.keeping(), mock.patch.object(Learner, "apply_gradients") as step:
        step.side_effect = project.Crash
        train(third)
    assert not warm.forget("training")


def test_a_starting_checkpoint_changes_no_frozen_weight_of_another_trial():
    project.write_data()
    earlier = project.run()
    frozen = {"weights_not_to_train": [next(iter(final_weights(earlier)))], "num_updates": 8}
    continuing = frozen | {"checkpoint_to_load_path": str(next(earlier.paths.checkpoints.iterdir()))}
    trials = [project.prepare(each) for each in (frozen | {RATE: 0.5}, continuing, frozen)]
    in_a_worker(trials)
    assert_as_alone(trials[2], project.MLP, frozen)


def test_threads_that_a_trial_borrows_change_no_bit():
    project.write_data(project.tokens, length=32)
    arguments = {"width": 96, "layers": 1, "heads": 2, "dropout": 0.1}
    base = project.MLP | {"model": {"factory": "ortsweep.models.gpt:gpt", "args": arguments}}
    trial, offers, had = project.prepare({}, base), iter([3, 2, 1, 5, 2, 2, 1]), []

    def listen(pace):
        had.append(pace and pace.threads)
        return next(offers)

    def in_a_thread():
        LISTENER.set(listen)
        before = len([*Path("/proc/self/task").iterdir()])
        train(trial)
        had.append(len([*Path("/proc/self/task").iterdir()]) > before)

    with mock.patch("ortsweep.training.pacing._SECONDS_BETWEEN_REPORTS", 0):
        (thread := threading.Thread(target=in_a_thread)).start()
        thread.join()
    assert had == [1, 3, 2, 1, 5, 2, None, True]
    evaluate(trial)
    assert_as_alone(trial, base, {})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of torch would ask the driver")
def test_on_a_gpu_a_later_trial_replays_the_graphs_and_neighbours_have_their_own():
    base = families.config("llama", uneven=True) | PRECISIONS["bfloat16"] | {"lora": {"rank": 4}}
    trials = [project.prepare({RATE: rate}, base) for rate in (0.1, 0.2, 0.3)]
    records.write(trials[0].inputs.verdict, {"ignores_padding": True, "runs_unpadded": True})

    def started(trial):
        learner = Learner(trial.settings, trial.inputs, load_program(trial.inputs.artifacts), 1)
        gpu.start_counting()
        for _ in range(2):
            learner.compute_gradients(1)
            learner.apply_gradients(1)
        return learner, gpu.recorded, len(gpu.code)

    with FakeGpu().present() as gpu:
        with warm.keeping():
            first, recorded, compiled = started(trials[0])
            with warm.keeping():
                neighbour, recorded_by_neighbour, _ = started(trials[1])
        with warm.keeping():
            later, *of_later = started(trials[2])
    assert recorded and recorded_by_neighbour == recorded
    assert of_later == [0, compiled] and gpu.work.from_host["graph"] == 4
    assert later.engine in (first.engine, neighbour.engine) and first.engine is not neighbour.engine
    assert first.state.resting.tensors is neighbour.state.resting.tensors
    used = [(x.runner.executor._recordings._stream, x.batches._uploads) for x in (first, neighbour)]
    assert len({stream.cuda_stream for pair in used for stream in pair}) == 4


def test_a_stream_that_is_in_use_is_not_handed_out_again(monkeypatch):
    circle = iter(range(1000))
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: SimpleNamespace(cuda_stream=-1 - next(circle) % 32))
    kept = streams.own_stream()
    for _ in range(70):
        other = streams.own_stream()
        assert other.cuda_stream != kept.cuda_stream


def test_a_graph_is_recorded_only_while_no_other_trial_is_within_an_update(monkeypatch):
    """Three trials make updates in threads, and each records in some of them."""
    busy, seen, most_at_once, start = set(), [], [], threading.Barrier(3)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())

    def look():
        threading.Event().wait(0.002)
        seen.append(len(busy))
        return {}

    def trial(number):
        with turns.sharing_the_device():
            start.wait()
            for update in range(30):
                turns.give_way()
                if update % 7 == number:
                    cuda_graphs.capture(look, None, None)
                busy.add(number)
                threading.Event().wait(0.001)
                most_at_once.append(len(busy))
                busy.remove(number)

    threads = [threading.Thread(target=trial, args=[number], daemon=True) for number in range(3)]
    for each in threads:
        each.start()
    for each in threads:
        each.join(30)
    assert (seen, len(most_at_once), max(most_at_once) > 1) == (14 * [0], 90, True)
