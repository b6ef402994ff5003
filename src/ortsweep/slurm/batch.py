"""The first process of every SLURM job. It runs the job's command, and sees to it that a preempted job goes on.

It also leaves a note of how the job ended, since the controller soon forgets that.
"""

import logging
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from ortsweep.errors import UserError
from ortsweep.slurm import commands

logger = logging.getLogger(__name__)

NOTES_VARIABLE = "ORTSWEEP_JOB_NOTES"  # their folder
COMPLETED, FAILED, UNFINISHED = "COMPLETED", "FAILED", "UNFINISHED"


def note_of(job_id: str) -> str | None:
    """How the job has said that it ended."""
    with suppress(KeyError, OSError):
        return Path(os.environ[NOTES_VARIABLE], job_id).read_text() or None
    return None


def _note(job_id: str, ending: str) -> None:
    with suppress(KeyError, OSError):  # the Snakemake that would read it may be gone
        Path(os.environ[NOTES_VARIABLE], job_id).write_text(ending)


def is_preempted(job_id: str) -> bool:
    """Whether SLURM is taking the job's nodes away. During a `GraceTime`, it signals only the job's steps."""
    with suppress(UserError):
        return bool(re.search(r"\bPreemptTime=\d", commands.describe(job_id)))
    return False


def go_on_later(job_id: str) -> None:
    """Has the job run again, without using up a retry. If it cannot be requeued, Snakemake submits another."""
    _note(job_id, UNFINISHED)
    try:
        if "JobState=RUNNING" in commands.describe(job_id):  # scontrol would also revive one that was cancelled
            commands.ask("scontrol", "requeue", job_id)
            logger.warning("Job %s is back in the queue, and will continue.", job_id)
    except UserError as error:
        logger.warning("%s Snakemake will submit another job.", error)


def run(job_id: str, command: list[str]) -> int:
    """Returns the command's exit status."""
    # When this process ends, SLURM kills the others, which may still be saving.
    signal.signal(signal.SIGTERM, lambda *_: None)
    _note(job_id, "")  # a requeued job keeps its id
    if not (status := subprocess.call(command)):
        _note(job_id, COMPLETED)
    elif not note_of(job_id):
        # Failing within a GraceTime is final up to SLURM 23.11, and later counts against MaxBatchRequeue.
        go_on_later(job_id) if is_preempted(job_id) else _note(job_id, FAILED)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(run(os.environ["SLURM_JOB_ID"], sys.argv[1:]))
