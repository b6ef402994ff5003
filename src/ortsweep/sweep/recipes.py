"""Which trials are one recipe: those whose results differ only by rounding, whatever their layouts."""

from collections.abc import Hashable

from ortsweep.store import records
from ortsweep.store.compiled import read_program
from ortsweep.sweep.trial import Trial


def mixes_samples(trial: Trial) -> bool:
    """Whether the guard has found that the size of the trial's micro-batches changes what it learns."""
    return bool(records.read_if_whole(trial.inputs.verdict).get("mixes_samples"))


def recipe_of(trial: Trial, mixes: bool | None = None) -> Hashable:
    """Returns the trial's `Identity.recipe`, with all of its layout that changes this model's results too.

    Before the guard has run, `mixes` stands for its finding.
    """
    settings, program = trial.settings, read_program(trial.inputs.artifacts)
    sizes = {}
    if mixes_samples(trial) if mixes is None else mixes:
        micro, fixed = int(settings.batch_size or 0), program.get("fixed_batch_size")
        sizes["micro-batch"] = fixed if fixed and not micro % fixed else micro
    # Each replica moves its own buffers, or takes its own steps, or drops a part of its own gradient.
    is_compressed = settings.sharding.enable_gradient_compression
    if program.get("state") or is_compressed or not settings.sharding.auto_sync_gradients:
        sizes["replicas"] = settings.data_parallel_size
    if is_compressed:
        sizes["slices"] = settings.horizontal_parallel_size
    return trial.identity.recipe, *sizes.items()


def rivals_for_speed(trial: Trial, mixes: bool | None = None) -> Hashable:
    """Returns what the trials share that can stand in for each other. A speed test's weights do not matter."""
    return trial.identity.recipe if trial.settings.is_perf_test else recipe_of(trial, mixes)
