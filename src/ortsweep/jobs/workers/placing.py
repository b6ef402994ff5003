"""Chooses the worker for a job, and the idle ones that must give up their memory for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from ortsweep.jobs.workers.needs import RECORDS, Needs
from ortsweep.jobs.workers.seating import Seat


@dataclass(eq=False)
class Place:
    """A worker, as far as that choice goes."""

    family: str | None  # None once it is to take no more jobs
    gpu: str | None = None
    seats: list[Seat] = field(default_factory=list)
    warm_lanes: int = 0  # the most trials that it has had at once, whose memory it keeps
    is_ending: bool = False


Worker = TypeVar("Worker", bound=Place)


class Choice(NamedTuple, Generic[Worker]):
    """With neither `worker` nor `starts_one`, the job must wait."""

    worker: Worker | None = None
    starts_one: bool = False
    free_gpus: Sequence[str] = ()  # of which the new one takes one
    to_end: Sequence[Worker] = ()


def on_the_cpu(needs: Needs, workers: Sequence[Worker], waiting: int) -> Choice[Worker]:
    """`waiting` trials of this family have no worker yet.

    Snakemake counts a trial's memory only while it trains. So no more workers may keep that memory than trials run.
    """
    own = [x for x in workers if needs.family and x.family == needs.family and x.gpu is None]
    idle = min((x for x in own if not x.seats), key=lambda x: bool(x.warm_lanes) != needs.trains, default=None)
    if needs == RECORDS or (idle and (idle.warm_lanes or not needs.trains)):
        return Choice(idle, starts_one=not idle)
    evaluating = [x for x in own if x.warm_lanes and not any(seat.needs.trains for seat in x.seats)]
    if needs.trains and len(evaluating) >= waiting:
        return Choice()
    others = [x for x in workers if not (x.seats or x.is_ending or x.family == RECORDS.family or x in own)]
    others.sort(key=lambda x: not x.warm_lanes)
    return Choice(idle, starts_one=not idle, to_end=others[:1] if needs.family else others)


def on_a_gpu(
    needs: Needs, workers: Sequence[Worker], gpus: Sequence[str], admits: Callable[[Worker], bool]
) -> Choice[Worker]:
    """An empty GPU comes before one that is shared. Each has one worker at most, so an idle one may have to end."""
    on_gpus = [x for x in workers if x.gpu is not None]
    own = [x for x in on_gpus if needs.family and x.family == needs.family]
    if idle := next((x for x in own if not x.seats), None):
        return Choice(idle)
    if free := [gpu for gpu in gpus if all(x.gpu != gpu for x in on_gpus)]:
        return Choice(starts_one=True, free_gpus=free)
    if others := [x for x in on_gpus if not x.seats]:
        return Choice(to_end=[max(others, key=lambda x: x.is_ending)])
    return Choice(min(filter(admits, own), key=lambda x: len(x.seats), default=None))
