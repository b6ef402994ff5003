"""The modules that the nursery imports for its workers, since that takes longer than a small trial does."""

FOR_TRIALS = ["ortsweep.jobs.train_rule", "ortsweep.training.run", "ortsweep.jobs.evaluate", "ortsweep.jobs.prune"]
_FOR_PREPARING = [
    *("ortsweep.jobs.convert", "ortsweep.jobs.export", "ortsweep.jobs.compile", "ortsweep.compiler.compiling"),
    *("ortsweep.jobs.guard", "ortsweep.guard.judging"),
]
_FOR_PRETRAINED_MODELS = ["ortsweep.jobs.workers.pretrained"]


def ahead(prepares: bool, trains: bool, is_pretrained: bool) -> list[str]:
    """Returns those that a run will need, in that order."""
    return (_FOR_PRETRAINED_MODELS * is_pretrained + _FOR_PREPARING) * prepares + FOR_TRIALS * trains


def for_the_end(ranks_settings: bool) -> list[str]:
    """Returns those of the summary and the report, which says which settings mattered if several were swept."""
    return ["ortsweep.report.summary", "ortsweep.report.page", *["sklearn.ensemble"] * ranks_settings]
