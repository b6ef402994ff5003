"""What runs for `executor: slurm`. Snakemake's plugin submits the jobs, and this follows them and starts their work.

The plugin alone waits for ever on many a job that has ended, and its second half, `slurm-jobstep`, drops SLURM_CONF.
"""

import asyncio
import os
import shlex
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import snakemake_executor_plugin_slurm as plugin  # type: ignore[import-untyped]
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry  # type: ignore[import-untyped]

from ortsweep.errors import UserError
from ortsweep.slurm import batch, commands
from ortsweep.slurm.fates import Fate, Finding, Follower

# These say how to reach the controller. SLURM's other variables describe an allocation that Snakemake itself runs in.
_OF_THE_SITE = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_")
_MOST_SECONDS_BETWEEN_LOOKS = 60


def install(library: Path) -> None:
    """Takes the plugin's place, so that any profile that names it gets this. `library` holds the package for jobs."""
    Executor.library = library
    ExecutorPluginRegistry().get_plugin("slurm").executor = Executor


class Executor(plugin.Executor):
    """Sees every job end, and submits one that was interrupted again without using up a retry."""

    library: ClassVar[Path]

    def __init__(self, workflow: Any, logger: Any) -> None:
        for name in list(os.environ) if "SLURM_JOB_ID" in os.environ else ():
            if name.startswith("SLURM_") and not name.startswith(_OF_THE_SITE):
                del os.environ[name]
        self._last_change, self._has_submitted, self._said = time.monotonic(), False, set[str]()
        super().__init__(workflow, logger)
        self.array_jobs = set[str]()  # an array would give all its jobs the resources of the first
        self._follower = Follower(self.run_uuid, workflow.execution_settings.latency_wait)
        os.environ[batch.NOTES_VARIABLE] = self.tmpdir

    def get_python_executable(self) -> str:
        """The start of a job's command."""
        python, path = super().get_python_executable(), [str(self.library), os.environ.get("PYTHONPATH")]
        search_path = shlex.quote(os.pathsep.join(filter(None, path)))
        return f"exec env PYTHONPATH={search_path} {python} -P -m {batch.__name__} {python}"

    def additional_general_args(self) -> str:
        """None, so the rule runs in the batch script itself. Those that need several tasks call srun."""
        return ""

    def report_job_submission(self, job_info: Any, register_job: bool = True) -> None:
        self._last_change, self._has_submitted = time.monotonic(), True
        super().report_job_submission(job_info, register_job)

    def _report_job_error_threadsafe(self, job_info: Any, msg: str) -> None:
        """sbatch has failed. A controller that has answered before is worth waiting for."""
        if self._has_submitted and commands.UNREACHABLE in msg:
            self._say_once("SLURM's controller takes no jobs. Waiting for it.")
            time.sleep(1)
            self._submit_again(job_info)
        else:
            super()._report_job_error_threadsafe(job_info, msg)

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        """Reports the jobs that have ended, and yields the others."""
        findings, job_ids = {}, [each.external_jobid for each in active_jobs]
        try:
            findings = self._follower.look(job_ids, self._submitted_job_clusters) if job_ids else {}
        except UserError as error:
            self._say_once(f"{error} Waiting for SLURM to answer.")
        for job_info in active_jobs:
            fate, why = finding = findings.get(job_info.external_jobid, Finding(Fate.ALIVE))
            if fate is Fate.HELD:
                self._say_once(f"SLURM job {job_info.external_jobid} is {why}. Waiting until that is changed.")
            if fate in (Fate.ALIVE, Fate.HELD):
                yield job_info
            else:
                self._conclude(job_info, finding)

    def _conclude(self, job_info: Any, finding: Finding) -> None:
        self._last_change, log = time.monotonic(), job_info.aux["slurm_logfile"]
        message = f"SLURM job {job_info.external_jobid} is {finding.why}."
        if finding.fate is Fate.SUCCEEDED:
            self.report_job_success(job_info)
            if not self.workflow.executor_settings.keep_successful_logs:
                with suppress(OSError):
                    log.unlink()
        elif finding.fate is Fate.INTERRUPTED:
            self.logger.info(f"ortsweep: {message} It was interrupted, and goes on in a new job.")
            self._submit_again(job_info)
        else:
            if finding.fate is Fate.STUCK:
                self._scancel(job_info.external_jobid)
                message += " It would never start, so it is cancelled. If it asks too much, change the site's file."
            self.report_job_error(job_info, msg=f"{message} ", aux_logs=[str(log)])

    def _submit_again(self, job_info: Any) -> None:
        with suppress(RuntimeError):  # Snakemake is shutting down
            self._job_submission_executor.submit(self.run_job, job_info.job)

    async def sleep(self) -> None:
        """Asks less often the longer nothing has happened, and holds up no shutdown."""
        start, least = time.monotonic(), self.workflow.executor_settings.init_seconds_before_status_checks
        while self.wait:
            seconds = max(least, min((start - self._last_change) / 10, _MOST_SECONDS_BETWEEN_LOOKS))
            if time.monotonic() - start >= seconds:
                return
            await asyncio.sleep(0.1)

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        """By their name, since `active_jobs` lacks those that are just being submitted or looked at."""
        self._job_submission_executor.shutdown(cancel_futures=True)
        self._scancel(f"--name={self.run_uuid}")

    def _scancel(self, which: str) -> None:
        for cluster in [[f"--clusters={each}"] for each in self._submitted_job_clusters] or [[]]:
            try:
                commands.ask("scancel", *cluster, which)
            except UserError as error:
                self._say_once(str(error))

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.logger.warning(f"ortsweep: {message}")
