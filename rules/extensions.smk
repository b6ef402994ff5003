# Which extensions a run evaluates again.
from ortsweep.sweep.extensions import extensions_of

EXTENSION_EVALUATED = str(OUTPUT / "plans/extensions/{trial}/{extension}")


@functools.cache
def extensions_evaluated_in(plan_file):
    """While the shards or the model are still to be made, only the job can tell whether it has work."""
    markers = []
    for each in (each for each in extensions_of(PLAN) if each.is_like_its_root):
        markers.append(marker := EXTENSION_EVALUATED.format(trial=each.root.name, extension=each.trial.name))
        is_due = lambda: FAULTS.first_of(products.shared_by(each.root)) or each.lacks_only_figures
        run_if(lambda: (is_due() and NOT_MADE, marker))
    return markers


def extensions_evaluated(wildcards):
    return extensions_evaluated_in(PLAN.file)
