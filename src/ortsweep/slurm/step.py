"""Runs a function on every task of this job through srun, and finds what made it fail."""

import logging
import pickle
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortsweep.errors import OutOfMemory, UserError
from ortsweep.jobs.attempts import SLURM_ON_MEMORY
from ortsweep.logs import terminal
from ortsweep.parallel.launcher.failures import RankError
from ortsweep.slurm.commands import Job
from ortsweep.slurm.site import Site

logger = logging.getLogger(__name__)

CALL, FIRST_ERROR, RESULT = "call.pickle", "first_error.pickle", "result.pickle"
_KILLED = 128 + 9


@dataclass(frozen=True)
class Call:
    """Each rank calls `function(backend, *arguments, local_rank)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    ranks: int
    backend: str
    timeout: float


def run_step(call: Call, job: Job, site: Site, shared_folder: Path) -> Any:
    """Returns rank 0's result. All nodes must see `shared_folder`."""
    if job.tasks != call.ranks or call.ranks % job.nodes:
        raise UserError(
            f"The job has {job.tasks} tasks on {job.nodes} nodes, which does not fit {call.ranks} ranks. "
            "Leave the resource `tasks` as it is, and choose `nodes` that divide the ranks."
        )
    # The plugin removes the variables from which srun would take these.
    geometry = {"nodes": job.nodes, "ntasks": call.ranks, "ntasks-per-node": call.ranks // job.nodes}
    geometry["cpus-per-task"] = job.cpus_per_task
    command = ["srun", *(f"--{key}={value}" for key, value in geometry.items()), "--distribution=block"]
    command += ["--kill-on-bad-exit=1", "--export=ALL", "--unbuffered", *shlex.split(site.srun_options)]
    with tempfile.TemporaryDirectory(prefix=".meeting-", dir=shared_folder, ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        (folder / CALL).write_bytes(pickle.dumps(call))
        command += [sys.executable, "-P", "-m", "ortsweep.slurm.rank", str(folder)]
        logger.info("%s", shlex.join(command))
        lacked_memory = False
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        ) as srun:
            for line in filter(None, map(str.rstrip, srun.stdout or ())):
                terminal.info("%s", line)
                lacked_memory |= bool(SLURM_ON_MEMORY.search(line))
        if (folder / RESULT).exists():
            return pickle.loads((folder / RESULT).read_bytes())
        if lacked_memory:
            raise OutOfMemory(f"The job ran out of memory, of which it had {job.memory_mb} MB on each node.")
        if (folder / FIRST_ERROR).exists():
            raise pickle.loads((folder / FIRST_ERROR).read_bytes())
    how = "was killed" if srun.returncode == _KILLED else f"ended with status {srun.returncode}"
    raise RankError(f"A rank {how} without a message. srun's lines in the log name it.")
