"""How jobs end, with stand-ins for SLURM's commands that say what the test cluster cannot be made to."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from ortsweep.errors import UserError
from ortsweep.slurm import batch, commands
from ortsweep.slurm.fates import Fate, Follower

NEVER, LATELY = "N/A", "2030-01-02T03:04:05"
FAILURES = ["BOOT_FAIL", "CANCELLED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT"]
ON_THE_WAY = ["PENDING", "RUNNING", "COMPLETING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "SUSPENDED", "STAGE_OUT"]


@pytest.fixture
def slurm(workdir, monkeypatch):
    """Returns a function that sets what commands do. Any other fails."""

    def stand_in(**scripts):
        for name, script in scripts.items():
            Path(name).write_text(f'#!/bin/sh\necho {name} "$@" >> calls\n{script}\n')
            Path(name).chmod(0o755)

    stand_in(squeue="exit 1", sacct="exit 1", scontrol="exit 1")
    monkeypatch.setenv("PATH", f"{workdir}:{os.environ['PATH']}")
    monkeypatch.setenv(batch.NOTES_VARIABLE, str(workdir))
    return stand_in


def fate(follower=None):
    return (follower or Follower("run", 0)).look(["7"])["7"].fate


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        *((f"{state} {NEVER} a None", Fate.FAILED) for state in FAILURES),
        *((f"{state} {LATELY} a None", Fate.ALIVE) for state in ON_THE_WAY),
        *((f"{state} {LATELY} a None", Fate.INTERRUPTED) for state in ("PREEMPTED", "FAILED", "TIMEOUT")),
        (f"CANCELLED {LATELY} a None", Fate.FAILED),
        (f"COMPLETED {LATELY} a None", Fate.SUCCEEDED),
        (f"PENDING {NEVER} a JobHeldUser", Fate.HELD),
        (f"REQUEUE_HOLD {NEVER} a job requeued in held state", Fate.HELD),
        (f"REQUEUE_HOLD {NEVER} a JobHoldMaxRequeue", Fate.STUCK),
        (f"SPECIAL_EXIT {NEVER} a JobHeldUser", Fate.STUCK),
        (f"PENDING {NEVER} a launch failed requeued held", Fate.STUCK),
        (f"PENDING {NEVER} a DependencyNeverSatisfied", Fate.STUCK),
        (f"PENDING {NEVER} a QOSMaxWallDurationPerJobLimit", Fate.STUCK),
        (f"PENDING {NEVER} a QOSMaxJobsPerUserLimit", Fate.ALIVE),
        (f"PENDING {NEVER} short,long PartitionTimeLimit", Fate.ALIVE),
    ],
)
def test_the_controller_decides_while_it_knows_the_job(slurm, row, expected):
    slurm(squeue=f"echo 'CLUSTER: ours\n7 {row}\n7 REVOKED {NEVER} a None'", sacct="echo '7|PREEMPTED'")
    assert fate() is expected


@pytest.mark.parametrize(
    ("accounted", "expected"),
    [
        ("CANCELLED by 1000", Fate.FAILED),
        ("TIMEOUT", Fate.FAILED),
        ("RUNNING", Fate.FAILED),
        ("PREEMPTED", Fate.INTERRUPTED),
        ("COMPLETED", Fate.SUCCEEDED),
    ],
)
def test_accounting_tells_of_a_forgotten_job(slurm, accounted, expected):
    slurm(squeue="", sacct=f"echo '7|{accounted}'")
    assert fate() is expected


@pytest.mark.parametrize(
    ("command", "preempted", "expected"),
    [("true", "None", Fate.SUCCEEDED), ("false", "None", Fate.FAILED), ("false", LATELY, Fate.INTERRUPTED)],
)
def test_without_accounting_a_forgotten_job_has_left_a_note(slurm, monkeypatch, command, preempted, expected):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    slurm(squeue="", scontrol=f'[ "$1" != requeue ] && echo JobState=RUNNING PreemptTime={preempted}')
    Path("7").write_text(batch.UNFINISHED)  # from before it was requeued
    assert batch.run("7", [command]) == (command == "false")
    assert fate() is expected


def test_a_job_that_vanishes_fails_once_its_note_would_have_been_seen(slurm):
    slurm(squeue="")
    assert fate(follower := Follower("run", 0.3)) is Fate.ALIVE
    time.sleep(0.3)
    assert fate(follower) is Fate.FAILED


def test_neither_silence_nor_a_hidden_partition_nor_a_users_filter_ends_a_job(slurm, monkeypatch):
    with pytest.raises(UserError, match="squeue"):
        fate()
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    slurm(squeue=f'case "$SQUEUE_PARTITION $* " in " --all "*) echo 7 RUNNING {NEVER} hidden None;; esac')
    assert fate() is Fate.ALIVE


@pytest.mark.parametrize(("state", "requeues"), [("RUNNING", 1), ("CANCELLED", 0), ("COMPLETING", 0)])
def test_only_a_running_job_requeues_itself_and_it_waits_for_the_controller(slurm, monkeypatch, state, requeues):
    monkeypatch.setattr(time, "sleep", lambda _: slurm(scontrol=f"echo JobState={state}"))
    slurm(scontrol="echo Unable to contact slurm controller >&2; exit 1")
    batch.go_on_later("7")
    assert Path("calls").read_text().count("scontrol requeue 7") == requeues


@pytest.mark.parametrize(
    ("said", "expected"),
    [(commands.UNREACHABLE, True), ("Invalid job id", False), ("Could not establish a configuration source", False)],
)
def test_an_earlier_job_is_awaited_only_where_there_is_a_cluster(slurm, said, expected):
    slurm(squeue=f"echo {said} >&2; exit 1")
    assert commands.is_running("7") == expected


def test_a_jobs_first_process_outlives_those_that_still_save(slurm):
    previous = signal.getsignal(signal.SIGTERM)
    try:
        assert (
            batch.run("7", [sys.executable, "-c", "import os; os.kill(os.getppid(), 15); os.kill(os.getpid(), 15)"])
            == 143
        )
    finally:
        signal.signal(signal.SIGTERM, previous)
