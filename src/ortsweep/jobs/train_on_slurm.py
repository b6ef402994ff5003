"""The training rule within a SLURM job. A job that made progress and then ended early puts itself back in the queue."""

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.errors import OutOfGpuMemory, OutOfMemory, Removed, UserError
from ortsweep.jobs.attempts import next_attempt
from ortsweep.jobs.train import be_rank, making_results, skipping_what_does_not_fit
from ortsweep.parallel.launcher.failures import RankError
from ortsweep.parallel.launcher.signals import stop_requests
from ortsweep.slurm import commands
from ortsweep.slurm.batch import go_on_later
from ortsweep.slurm.site import Site
from ortsweep.slurm.step import launch_step, remove_abandoned_steps
from ortsweep.sweep.trial import Trial


def train_in_job(trial: Trial, site: Site, stop: float | None = None) -> None:
    """Trains a trial on the nodes of the current SLURM job. With `stop`, only that share of the schedule is run."""
    job, before = commands.SlurmJob.current(), None
    with stop_requests():
        try:
            with skipping_what_does_not_fit(trial), next_attempt(trial.paths, job):
                before = newest_update(trial)
                remove_abandoned_steps(trial.folder)
                with making_results(trial, stop) as must_train:
                    if must_train:
                        _start_ranks(trial, job, site, stop)
        except (UserError, RankError) as error:
            is_in_vain = isinstance(error, OutOfMemory | OutOfGpuMemory | Removed)
            if before is not None and newest_update(trial) > before and not is_in_vain:
                go_on_later(job.id)
            raise


def _start_ranks(trial: Trial, job: commands.SlurmJob, site: Site, stop: float | None) -> None:
    launch_step(
        be_rank,
        *(trial, job.cpus_per_task, stop),
        ranks=trial.settings.ranks,
        backend=trial.settings.backend,
        timeout=trial.settings.sharding.timeout,
        job=job,
        site=site,
        shared_folder=trial.folder,
    )


def newest_update(trial: Trial) -> int:
    """The update of the trial's newest checkpoint, or 0."""
    return max((each.update for each in Checkpoint.all_in(*trial.paths.checkpoint_folders)), default=0)
