"""Starts ranks as the tasks of a SLURM step, with srun. They report through files, and log to srun's output."""

import logging
import os
import pickle
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ortsweep.errors import OutOfMemory, Stopped, UserError
from ortsweep.files import remove
from ortsweep.logs import terminal
from ortsweep.parallel.backends.seat import Seat
from ortsweep.parallel.launcher.call import Call
from ortsweep.parallel.launcher.rank import Link, rank_command
from ortsweep.parallel.launcher.reports import Report, Reports
from ortsweep.parallel.launcher.signals import stop_requests
from ortsweep.slurm.batch import is_preempted
from ortsweep.slurm.commands import SlurmJob
from ortsweep.slurm.site import Site
from ortsweep.store.attempts import SLURM_ON_MEMORY

if TYPE_CHECKING:
    from ortsweep.parallel.backends.base import Backend

logger = logging.getLogger(__name__)

_FOLDER_PREFIX = ".meeting-"
_KILLED = 128 + 9
_SECONDS_TO_SETTLE = 2.0


def launch_step(
    function: Callable[..., Any],
    *args: Any,
    ranks: int,
    backend: str,
    timeout: float,
    job: SlurmJob,
    site: Site,
    shared_folder: Path,
) -> Any:
    """Calls `function(backend, *args, local_rank)` on every task of this job, and returns rank 0's result.

    Failures are raised as by `launch`, or as OutOfMemory or Stopped if SLURM is the cause.
    All nodes must see `shared_folder`.
    """
    command = _srun_command(ranks, job, site)
    with tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX, dir=shared_folder, ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        Call.of(_call_with_local_rank, (function, *args), ranks, backend, timeout).write(folder)
        with stop_requests() as signals:
            status, lacked_memory = _run_srun(command + rank_command(SrunLink, folder))
        reports = Reports()
        for path in filter(Path.exists, (folder / "first_result", folder / "first_error")):
            reports.add(pickle.loads(path.read_bytes()))
    if reports.results:
        return reports.results[0]
    if lacked_memory:
        raise OutOfMemory(f"The job ran out of memory, of which it had {job.memory_mb} MB on each node.")
    how = "was killed" if status == _KILLED else f"ended with status {status}"
    cause = reports.first_cause(f"A rank {how} without a message. srun's lines in the log name it.")
    # A rank that is still starting dies of SLURM's signal. That is no fault of the trial.
    if not isinstance(cause, UserError) and ("SIGTERM" in signals or is_preempted(job.id)):
        raise Stopped("SLURM stopped the job. Run again to resume.") from cause
    raise cause


def remove_abandoned_steps(shared_folder: Path) -> None:
    """Removes what a killed `launch_step` left in `shared_folder`. No step may be running there."""
    for folder in shared_folder.glob(f"{_FOLDER_PREFIX}*"):
        remove(folder)


def _srun_command(ranks: int, job: SlurmJob, site: Site) -> list[str]:
    if job.tasks != ranks or ranks % job.nodes:
        raise UserError(
            f"The job has {job.tasks} tasks on {job.nodes} nodes, which does not fit {ranks} ranks. "
            "Leave the resource `tasks` as it is, and choose `nodes` that divide the ranks."
        )
    # Which of these srun takes from the job depends on SLURM's version.
    geometry = {"nodes": job.nodes, "ntasks": ranks, "ntasks-per-node": ranks // job.nodes}
    geometry["cpus-per-task"] = job.cpus_per_task
    command = ["srun", *(f"--{key}={value}" for key, value in geometry.items()), "--distribution=block"]
    return [*command, "--kill-on-bad-exit=1", "--export=ALL", "--unbuffered", *shlex.split(site.srun_options)]


def _run_srun(command: list[str]) -> tuple[int, bool]:
    """Logs srun's output. Returns its exit status, and whether it reported a lack of memory."""
    logger.info("%s", shlex.join(command))
    lacked_memory = False
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as srun:
        for line in filter(None, map(str.rstrip, srun.stdout or ())):
            terminal.info("%s", line)
            lacked_memory |= bool(SLURM_ON_MEMORY.search(line))
    return srun.returncode, lacked_memory


class SrunLink(Link):
    """The link of a rank that srun started. srun passes on signals, and ends all ranks when one exits with an error."""

    def __init__(self, call: Call, folder: Path) -> None:
        super().__init__(call, folder, _slurm_number("PROCID"))

    def route_logs(self, logger: logging.Logger) -> None:
        logger.handlers = [logging.StreamHandler()]
        logger.setLevel(logging.INFO if self.rank == 0 else logging.ERROR)

    def begin(self) -> Seat:
        if (size := _slurm_number("STEP_NUM_TASKS")) != self.call.size:
            raise UserError(
                f"srun started {size} tasks for {self.call.size} ranks. Check `srun_options` in the site's file."
            )
        one_machine = _slurm_number("STEP_NUM_NODES") == 1
        return Seat(self.rank, size, self.folder, _local_rank(), one_machine, self.call.timeout)

    def finish(self, result: Any) -> None:
        assert self.backend is not None
        self.backend.barrier()
        if self.rank == 0:  # it shares the launcher's node, where another node's new file may be seen late
            self._write(Report("result", self.rank, result))

    def fail(self, error: Exception) -> NoReturn:
        # If this only follows from another rank's death, srun ends this one while it waits, and so it says nothing.
        # If it is the cause, its open connections keep the others from failing first.
        time.sleep(0 if isinstance(error, UserError) else _SECONDS_TO_SETTLE)
        self._write(Report("error", self.rank, error))
        os._exit(1)

    def _write(self, report: Report) -> None:
        """Makes `first_<kind>` a link to the whole report, unless another rank was first."""
        own = self.folder / f"{report.kind}{report.rank}"
        own.write_bytes(pickle.dumps(report))
        with suppress(FileExistsError):
            (self.folder / f"first_{report.kind}").symlink_to(own.name)


def _call_with_local_rank(backend: "Backend", function: Callable[..., Any], *args: Any) -> Any:
    return function(backend, *args, _local_rank())


def _local_rank() -> int:
    """This task's number on its node, which chooses its GPU. It is 0 where the site shows each task only its own."""
    sees_one_gpu = len(os.environ.get("CUDA_VISIBLE_DEVICES", ",").split(",")) == 1
    shares_its_node = _slurm_number("STEP_NUM_TASKS") // _slurm_number("STEP_NUM_NODES") > 1
    return 0 if sees_one_gpu and shares_its_node else _slurm_number("LOCALID")


def _slurm_number(name: str) -> int:
    return int(os.environ[f"SLURM_{name}"])
