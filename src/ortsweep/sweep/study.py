"""A search by TPE, as far as its stored proposals go. The Snakefile imports this, so it must stay light."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ortsweep.config import keys
from ortsweep.config.identity import digest_of
from ortsweep.config.search import Halving, Sample, Sweep
from ortsweep.config.values import typed
from ortsweep.errors import UserError
from ortsweep.store import records
from ortsweep.sweep.points import points_of
from ortsweep.sweep.space import Draw, Point, Space, blind_draws, point_at, space_of
from ortsweep.sweep.trial import Trial

_LEAST_START = 4  # points that are drawn blindly


@dataclass(frozen=True)
class Study:
    """The sampled points of one combination from the rest of the sweep. Each has a search of its own."""

    id: str
    space: Space
    seed: int
    count: int
    round_size: int
    draws: list[Draw] = field(default_factory=list)
    trials: list[list[str]] = field(default_factory=list)  # for each draw, its seeds' names. An impossible one has none

    @property
    def missing(self) -> int:
        """How many points are still to be proposed."""
        return self.count - len(self.draws)

    def file_after(self, count: int, output_dir: Path) -> Path:
        """The record of the round that follows so many draws."""
        return output_dir / "search/tpe" / self.id / f"after_{count}.json"


def starting_count(sample: Sample) -> int:
    """The number of points that come before the first proposal: whole rounds."""
    return sample.round_size * math.ceil(_LEAST_START / sample.round_size)


def studies_of(
    sweep: Sweep,
    base: Mapping[str, Any],
    pinned: Mapping[str, Any],
    with_stage_3: bool,
    output_dir: Path,
    most_draws: Mapping[str, int],
    gpus_have_bfloat16: bool,
) -> list[tuple[Study, list[list[Point]]]]:
    """Reads each study's stored proposals, up to its number in `most_draws`.

    Beside a study are, for each of its draws, the points of all seeds.
    """
    sample = sweep.sample
    space = {key: each for key, each in space_of(sample).items() if key not in pinned}
    start = [{key: each[key] for key in space} for each in blind_draws(sample, starting_count(sample))]
    seeds: list[Point] = [{"seed": seed} for seed in sweep.seeds if "seed" not in pinned] or [{}]
    ranking = [sweep.metric, sweep.direction, min(sweep.halving.stops, default=None)]
    rest = sweep.model_copy(update={"sample": Sample(), "seeds": [], "halving": Halving()})
    found = {}
    for cell in points_of(rest, pinned, with_stage_3) if space else ():

        def point(draw: Draw, cell: Point = cell) -> Point:
            return cell | {key: value for key, value in point_at(space, draw).items() if key not in pinned}

        ranges = {key: [kind, typed(values)] for key, (kind, values) in space.items()}
        trained = [_point_id(base, point(draw), gpus_have_bfloat16) for draw in start]
        identifier = digest_of([trained, typed(cell), ranges, sample.seed, sample.round_size, ranking])
        study = Study(identifier, space, sample.seed, sample.count, sample.round_size, list(start))
        while (count := len(study.draws)) < most_draws.get(identifier, study.count):
            if not (stored := records.read_if_whole(study.file_after(count, output_dir)).get("draws")):
                break
            study.draws.extend(stored)
        del study.draws[study.count :]  # a round is stored whole, so that a higher count repeats it
        found[identifier] = study, [[point(draw) | seed for seed in seeds] for draw in study.draws]
    return list(found.values())


def _point_id(base: Mapping[str, Any], point: Point, gpus_have_bfloat16: bool) -> str | None:
    """Stands for all that a point's score depends on. The expansion of the sweep reports its mistakes."""
    try:
        return Trial.from_config(keys.overridden(base, point), gpus_have_bfloat16).identity.point
    except UserError:
        return None
