"""The lines in which `ortsweep check` gives the predicted memory."""

from collections.abc import Iterator, Mapping, Sequence

from ortsweep.config.values import show
from ortsweep.errors import list_some
from ortsweep.memory.capacity import Capacity
from ortsweep.memory.footprint import Footprint
from ortsweep.memory.prediction import RankMemory, in_words, predict
from ortsweep.sweep.trial import Trial


def describe_memory(
    trials: Sequence[Trial], footprint: Footprint, capacity: Capacity, obstacles: Mapping[str, str]
) -> Iterator[str]:
    """Yields each stage's memory, once for all trials that need the same. `obstacles` are by the trials' names."""
    alike: dict[tuple[int, tuple[RankMemory, ...], str | None, str], list[str]] = {}
    for trial in trials:
        stages = tuple(predict(trial.settings_on(capacity), footprint, capacity.uses_gpus(trial.settings)))
        changes = " and ".join(show(*each) for each in trial.changes_to_fit(capacity).items())
        alike.setdefault((trial.settings.ranks, stages, obstacles.get(trial.name), changes), []).append(trial.name)
    for (ranks, stages, obstacle, changes), names in alike.items():
        lines = [f"for {list_some(names, 3)}"] * (len(alike) > 1) + [f"to fit, it runs with {changes}"] * bool(changes)
        for number, memory in enumerate(stages):
            count = ranks // len(stages)
            whose = f" on each of {count} ranks" * (count > 1) + f" in stage {number}" * (len(stages) > 1)
            lines.append(_parts(memory, whose))
        yield from (f"{'' if number else 'Memory':<8} {line}" for number, line in enumerate(lines))
        if obstacle:
            yield f"Skipped  {obstacle}"


def _parts(memory: RankMemory, whose: str) -> str:
    parts = f"{in_words(memory.state)} of model state, {in_words(memory.activations)} of activations"
    if memory.on_gpu:
        return f"{in_words(memory.gpu)} of the GPU predicted{whose}: {parts}. On the host, {in_words(memory.host)}"
    return f"{in_words(memory.host)} predicted{whose}: {parts}, {in_words(memory.process)} for the process"
