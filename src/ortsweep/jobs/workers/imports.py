"""The modules that the nursery imports for its workers, since that takes longer than a small trial does."""

from ortsweep.jobs.workers.job import Job

FOR_TRIALS = ["ortsweep.jobs.train_rule", "ortsweep.training.run", "ortsweep.jobs.evaluate", "ortsweep.jobs.prune"]
FOR_THE_END = ["ortsweep.report.summary", "ortsweep.report.page"]
_FOR_PREPARING = [
    *("ortsweep.jobs.convert", "ortsweep.jobs.export", "ortsweep.jobs.compile", "ortsweep.compiler.compiling"),
    *("ortsweep.jobs.guard", "ortsweep.guard.judging"),
]
_FOR_PRETRAINED_MODELS = ["ortsweep.jobs.workers.pretrained"]


def ahead(prepares: bool, trains: bool, is_pretrained: bool) -> list[str]:
    """Returns those that a run will need, in that order."""
    return (_FOR_PRETRAINED_MODELS * is_pretrained + _FOR_PREPARING) * prepares + FOR_TRIALS * trains


def for_job(job: Job) -> tuple[list[str], list[str]]:
    """Returns those to import before the job's worker is forked, and those that it is then time to import.

    The report's libraries come only once the trials have their workers, in whose memory they would count.
    """
    return (FOR_TRIALS, FOR_THE_END) if job.work in ("training", "evaluation") else ([], [])
