"""Real workers. Without a GPU, a pretended one has trials run in the threads of a worker on the CPU."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from ortsweep.jobs.train import train
from ortsweep.jobs.workers import imports
from ortsweep.jobs.workers.job import TRIAL, Job
from ortsweep.jobs.workers.pool import Pool
from ortsweep.jobs.workers.seating import Seating
from ortsweep.memory.capacity import Capacity
from ortsweep.runtime.local_gpus import visible_gpus
from ortsweep.store.attempts import attempts_of
from support import project
from support.project import final_weights, same_bits
from support.sweeps import RATE
from support.workflow import ROOT

pytestmark = pytest.mark.slow
GPT = project.MLP | {
    "model": {"factory": "ortsweep.models.gpt:gpt", "args": {"width": 8, "layers": 1, "heads": 2, "dropout": 0.1}},
    "checkpoints_dir": "saved",
    "checkpoint_period": 2,
    "executor": "torch",
}


@pytest.fixture
def pool(workdir, monkeypatch):
    project.write_data(project.tokens)
    monkeypatch.setattr("ortsweep.jobs.workers.pool._torch_has_cuda", lambda: True)
    monkeypatch.setattr(Seating, "admits", lambda *_: True)
    monkeypatch.setattr("ortsweep.jobs.workers.pool.visible_gpus", lambda: visible_gpus()[:1])
    search_path = {"PYTHONPATH": os.pathsep.join(str(ROOT / each) for each in ("src", "tests"))}
    with closing(Pool(Capacity(2**34, 2**34, True), 2, lambda: False, imports.FOR_TRIALS, (), search_path)) as made:
        yield made


def side_by_side(pool, first_rate, harms):
    trials = [project.trial_of({RATE: first_rate + number / 100}, GPT) for number in range(len(harms))]
    for trial in trials:
        trial.freeze() if trial.inputs.artifacts.exists() else project.build(trial)
    for each in Path().glob("*.met"):
        each.unlink()

    def run(trial, harm):
        function, arguments = "support.neighbours:train_beside", (len(harms), harm)
        return pool.run(
            Job("training", function, TRIAL, str(trial.paths.config), f"{trial.name}.log", arguments), 1, trial
        )

    with ThreadPoolExecutor(len(harms)) as threads:
        return trials, list(threads.map(run, trials, harms))


def assert_as_alone(trial):
    alone = project.prepare(
        {RATE: trial.settings.lr_params.initial_lr, "output_dir": "alone", "checkpoints_dir": None}, GPT
    )
    train(alone)
    assert same_bits(final_weights(trial), final_weights(alone))


def outcomes(trial):
    return [each.outcome for each in attempts_of(trial.paths)]


def test_trials_side_by_side_have_their_own_bits_and_logs_and_outlive_a_bad_neighbour(pool, capfd):
    trials, succeeded = side_by_side(pool, 0.1, [None, None, None])
    (worker,) = {attempts_of(trial.paths)[0].process[0] for trial in trials}
    for trial in trials:
        log = Path(f"{trial.name}.log").read_text()
        assert [each.name in log for each in trials] == [each is trial for each in trials]

    (calm, raising, crowded), succeeded = side_by_side(pool, 0.2, [None, "raise", "crowded"])
    assert succeeded == [True, False, True] and attempts_of(calm.paths)[0].process[0] == worker
    assert [*map(outcomes, (calm, raising, crowded))] == [["finished"], ["stopped", "failed"], ["stopped", "finished"]]

    (victim, killer), succeeded = side_by_side(pool, 0.3, [None, "crash"])
    assert succeeded == [True, False]
    assert (outcomes(victim), outcomes(killer)) == (["stopped", "finished"], ["stopped", None])
    assert "resuming after update 2" in Path(f"{victim.name}.log").read_text()
    assert f"process died. The usual cause is a lack of memory. Its log is {killer.name}.log" in capfd.readouterr().err

    for trial in (*trials, calm, crowded, victim):
        assert_as_alone(trial)
    assert not psutil.pid_exists(worker)


def test_a_job_that_never_began_in_a_dead_nurserys_worker_keeps_its_second_try(pool, capfd):
    nursery = psutil.Process(pool._nursery._process.pid)
    nursery.suspend()
    with ThreadPoolExecutor() as thread:
        running = thread.submit(side_by_side, pool, 0.1, [None])
        while not (pool._workers or running.done()):
            time.sleep(0.01)
        nursery.kill()
    (trial,), succeeded = running.result()
    assert (succeeded, outcomes(trial), "worker died" in capfd.readouterr().err) == ([True], ["finished"], False)
