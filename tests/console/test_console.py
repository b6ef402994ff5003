"""A plain run of the real workflow: its console, and the workers in which its jobs run."""

import os
import pty
import re
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import yaml

from ortsweep.console.pace import Pace
from ortsweep.console.states import State
from ortsweep.jobs.train import train
from ortsweep.report.results import read_results
from ortsweep.store.attempts import attempts_of
from support import project
from support.project import final_weights, same_bits, table
from support.sweeps import RATE, planned
from support.workflow import ROOT, SNAKEMAKE

COMMAND = [SNAKEMAKE, "-s", ROOT / "Snakefile", "-c2", "--configfile", "my.yaml", "--keep-going"]


@pytest.fixture(autouse=True)
def data(workdir, monkeypatch):
    monkeypatch.delenv("ORTSWEEP_CONSOLE")
    project.write_data()


def prepared(updates):
    config = project.MLP | {"num_updates": None, "sweep": {"grid": {"num_updates": updates}}}
    Path("my.yaml").write_text(yaml.safe_dump(config))
    trials = list(planned({}, config).trials.values())
    project.build(trials[0])
    return trials


def process_training(trial, running, attempt):
    while not ((log := trial.paths.attempts / f"{attempt}.log").exists() and ": update " in log.read_text()):
        assert running.poll() is None
        time.sleep(0.01)
    return psutil.Process(attempts_of(trial.paths)[-1].process[0])


@pytest.mark.slow
def test_a_trial_that_is_killed_twice_takes_no_other_with_it_and_a_log_gets_few_lines():
    victim, *others = prepared([10**7, 5, 6, 7])
    with subprocess.Popen(COMMAND, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as running:
        for attempt in (1, 2):
            worker = process_training(victim, running, attempt)
            server = worker.parent()
            assert "ortsweep.jobs.workers.nursery" in server.cmdline()
            worker.kill()
        output = running.communicate()[0]
    assert ("the job's process died" in output, "localrule" in output, server.is_running()) == (True, False, False)
    assert [row["status"] for row in table("results/summary.csv")] == 3 * ["completed"] + ["failed"]
    for trial in others:
        assert 2 <= sum(line.count(trial.name) for line in output.splitlines()) <= 4
        loss = project.record(trial, "evaluation.json")["test_loss"]
        assert re.search(rf"^\d +{trial.name} +completed +{loss:.4g} +{trial.settings.num_updates}$", output, re.M)
    alone = project.run({"num_updates": 5, "output_dir": "alone"})
    assert same_bits(final_weights(others[0]), final_weights(alone))


@pytest.mark.slow
def test_a_terminal_gets_a_live_view_and_an_interrupt_saves_the_trial(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "160")
    short, endless = prepared([5, 10**7])
    train(short)
    screen, terminal = pty.openpty()
    running, shown = subprocess.Popen(COMMAND, stdout=terminal, stderr=terminal, start_new_session=True), ""
    os.close(terminal)
    try:
        live = rf"1 done, 1 running, 0 waiting. Best so far: test_loss \S+ by {short.name}. About .* left"
        while not re.search(live, shown):
            shown += os.read(screen, 4096).decode(errors="replace")
    finally:
        os.killpg(running.pid, signal.SIGINT)
    with suppress(OSError):
        while part := os.read(screen, 4096):
            shown += part.decode(errors="replace")
    assert (running.wait(), "\x1b[2K" in shown, "localrule" in shown) == (1, True, False)
    assert re.search(rf"{endless.name} +running +\d+/10000000", shown)
    assert (attempts_of(endless.paths)[-1].outcome, "stopped on SIGINT" in shown) == ("stopped", True)


def test_the_time_left_expects_only_the_best_to_go_on():
    plan = planned({"sweep": {"grid": {RATE: [0.1, 0.2, 0.3, 0.4]}, "halving": {"stops": [0.2], "keep": 0.25}}})
    waiting, pace = [State(result, "waiting", total=100) for result in read_results(plan)], Pace()
    assert [pace.seconds_left(plan, waiting, now) for now in (0, 500)] == [None, None]
    paused = replace(waiting[0], word="paused", update=20)
    # 20 updates took 10 s. Three trials have as many to make, and then one has 80.
    assert pace.seconds_left(plan, [paused, *waiting[1:]], 510) == pytest.approx(70)
