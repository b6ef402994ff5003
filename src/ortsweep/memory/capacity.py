"""The memory that trials can have, on this machine or on a cluster, and whether a trial's prediction exceeds it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ortsweep.config.settings import Settings
from ortsweep.machine import gpus, gpus_have_bfloat16, has_gpu_driver, usable_memory
from ortsweep.memory.footprint import Footprint
from ortsweep.memory.prediction import GB, GPU_CONTEXT, SNAKEMAKE, RankMemory, in_words, possible_targets, predict

TOLERANCE = 0.15  # of the prediction. A trial is refused only if it would not fit with that much less


class Demand(NamedTuple):
    """What a trial needs of one kind of memory, and how much of that there is."""

    needed: int
    least: float  # that it may turn out to need
    available: int
    where: str
    limit: str  # the words before the size that is available

    def __str__(self) -> str:
        return f"{in_words(self.needed)} {self.where}, and {self.limit} {in_words(self.available)}"


@dataclass(frozen=True)
class Capacity:
    """The memory of one machine, or of each of a cluster's nodes, in bytes."""

    host: int  # for a trial on CPUs
    host_beside_gpus: int
    has_gpus: bool
    gpu: int | None = None  # of one card, if that is known
    is_cluster: bool = False
    gpus_have_bfloat16: bool = False

    @classmethod
    def of_this_machine(cls, limit: int | None = None) -> "Capacity":
        """`limit` takes the place of the memory that the machine has."""
        memory = limit or usable_memory()
        return cls(memory, memory, has_gpu_driver(), gpus_have_bfloat16=gpus_have_bfloat16()).with_gpus_here()

    def with_gpus_here(self) -> "Capacity":
        """Looks up the size of this machine's smallest GPU, unless one is known."""
        return self if self.gpu or not has_gpu_driver() else replace(self, gpu=min(gpus().values(), default=None))

    def uses_gpus(self, settings: Settings) -> bool:
        return settings.device == "cuda" or (settings.device == "auto" and self.has_gpus)

    def shortfall(self, settings: Settings, footprint: Footprint) -> Demand | None:
        """Returns what is lacking, unless the trial may fit on any device and executor that it may get."""
        devices = [self.uses_gpus(settings)]
        if devices[0] and settings.device == "auto" and not self.is_cluster:
            devices.append(False)  # torch may be unable to use this machine's GPU
        lacking = [
            next((each for each in self._demands(settings, ranks) if each.least > each.available), None)
            for on_gpu in devices
            for ranks in (predict(settings, footprint, on_gpu, each) for each in possible_targets(settings, on_gpu))
        ]
        return lacking[0] if all(lacking) else None

    def holds(self, settings: Settings, footprint: Footprint) -> bool:
        """Whether the trial fits as it is predicted, without the benefit of any doubt."""
        ranks = predict(settings, footprint, self.uses_gpus(settings))
        return all(each.needed <= each.available for each in self._demands(settings, ranks))

    def host_bytes_of(self, settings: Settings, footprint: Footprint) -> int:
        """Returns what all of a trial's ranks together need of the host's memory."""
        of_each_stage = sum(each.host for each in predict(settings, footprint, self.uses_gpus(settings)))
        return settings.data_parallel_size * settings.horizontal_parallel_size * of_each_stage

    def _demands(self, settings: Settings, stages: list[RankMemory]) -> Iterator[Demand]:
        if not stages:
            return
        on_gpu, sure = stages[0].on_gpu, 1 - TOLERANCE
        if on_gpu:
            needed, limit = max(each.gpu for each in stages), settings.gpu_mem_limit_in_gb
            if limit > 0:
                words = "`gpu_mem_limit_in_gb` allows"
                yield Demand(needed, sure * needed, round(limit * GB), "on a GPU", words)
            if self.gpu:
                words = "the site's have" if self.is_cluster else "this machine's has"
                yield Demand(needed + GPU_CONTEXT, sure * needed, self.gpu, "on a GPU", words)
        available, height = self.host_beside_gpus if on_gpu else self.host, settings.horizontal_parallel_size
        if self.is_cluster:  # tensor-parallel ranks share a node, and all others can have their own
            ranks, place = height * [max(stages, key=lambda each: each.host)], ("on one node", "the site's have")
        else:
            ranks, place = height * settings.data_parallel_size * stages, ("of memory", "this machine has")
        # Ranks that are forked, or threads, share much of what a process takes.
        least = sum(each.host - each.process for each in ranks)
        yield Demand(sum(each.host for each in ranks) + SNAKEMAKE * self.is_cluster, sure * least, available, *place)


def expected_targets(trials: Iterable[Settings], capacity: Capacity) -> list[str]:
    """Returns the graphs that these trials will probably run there."""
    return sorted({target for each in trials for target in possible_targets(each, capacity.uses_gpus(each))})
