"""A sweep's trials, and the frozen form in which its jobs read them."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ortsweep.config.identity import digest_of
from ortsweep.config.metrics import Metric
from ortsweep.config.values import show
from ortsweep.errors import Damaged, UserError
from ortsweep.files import check_writable, read_once, read_record, write_record, write_text
from ortsweep.memory.capacity import Capacity
from ortsweep.memory.remedies import memory_obstacle
from ortsweep.store import products, records
from ortsweep.store.paths import CONFIG
from ortsweep.store.receipts import Product
from ortsweep.sweep.study import Study
from ortsweep.sweep.trial import Trial

FORMAT_VERSION = 2
TRIES_VARIABLE = "ORTSWEEP_TRIES"  # the failures in a row after which a search goes on without a trial
PLAN_VARIABLE = "ORTSWEEP_PLAN"  # the frozen plan of the run that a job belongs to
_LATEST = "latest"
_WRITTEN_TO = ("output_dir", "checkpoints_dir", "log_dir")


@dataclass(frozen=True)
class Skipped:
    """A point whose settings do not go together, or a trial that the user left out."""

    name: str
    point: dict[str, Any]
    reason: str


@dataclass(frozen=True)
class Plan:
    """All trials of a sweep, what they share, and the stops of its search."""

    output_dir: Path
    trials: Mapping[str, Trial]
    sharing: dict[str, dict[str, str]]
    """For each kind of shared result, and each id of that kind, a trial that stands for all that share it."""
    swept_keys: list[str]
    skipped: list[Skipped]
    stops: list[float]  # of successive halving
    keep: float
    warnings: list[str] = field(default_factory=list)
    capacity: Capacity | None = None  # of the machine or the site. Without it, no trial is skipped for its memory
    studies: list[Study] = field(default_factory=list)  # of TPE
    best_layouts: int = 0
    is_asynchronous: bool = False  # of halving

    @property
    def points_to_come(self) -> int:
        """How many points TPE has yet to propose."""
        return sum(study.missing for study in self.studies)

    @property
    def seeds_of_a_point(self) -> int:
        """In a search by TPE."""
        return max((len(names) for study in self.studies for names in study.trials), default=1)

    @property
    def side_by_side(self) -> int:
        """How many trials can run at once. It does not change as TPE adds trials."""
        return self.seeds_of_a_point * sum(min(x.round_size, x.count) for x in self.studies) or len(self.trials)

    @cached_property
    def forecast_file(self) -> Path:
        """Says which trials `best_layouts` leaves out."""
        return self.output_dir / "forecasts" / f"{digest_of([sorted(self.trials), self.best_layouts])}.json"

    def forecast_product(self) -> Product:
        artifacts = [self.output_dir / "artifacts" / identifier for identifier in self.sharing["artifacts"]]
        return products.forecast(self.output_dir, self.forecast_file, artifacts)

    def _too_slow(self, trial: Trial) -> str | None:
        if not (self.best_layouts and self.forecast_file.exists()):
            return None
        return read_once(records.read_if_whole, self.forecast_file).get("left_out", {}).get(trial.name)

    @property
    def metric(self) -> Metric:
        return next(iter(self.trials.values())).settings.metric

    def obstacle_of(self, trial: Trial) -> str | None:
        """Says why the trial is skipped, once its model is compiled: it is impossible, too large or too slow.

        A trial that has results keeps them, on any machine.
        """
        if trial.obstacle:
            return trial.obstacle
        obstacle = (
            memory_obstacle(trial.settings_on(self.capacity), trial.footprint, self.capacity) if self.capacity else None
        )
        obstacle = obstacle or self._too_slow(trial)
        has_results = obstacle and (products.has_finished(trial.paths) or products.stops_reached(trial.paths))
        return None if has_results else obstacle

    def _record(self) -> dict[str, Any]:
        plain = ("sharing", "swept_keys", "stops", "keep", "warnings", "best_layouts", "is_asynchronous")
        record = {name: getattr(self, name) for name in plain} | {"studies": list(map(asdict, self.studies))}
        record["capacity"] = self.capacity and asdict(self.capacity)
        return record | {"trials": list(self.trials), "skipped": list(map(asdict, self.skipped))}

    @cached_property
    def file(self) -> Path:
        """The frozen plan. Its name changes with any setting of any trial, and not with the order of the config."""
        configs = {name: trial.config for name, trial in self.trials.items()}
        skipped = sorted(each.name for each in self.skipped)
        content = [configs, sorted(self.swept_keys), skipped, self.stops, self.keep]
        content += [[study.id, study.count, len(study.draws)] for study in self.studies]
        content += filter(None, [self.best_layouts, self.is_asynchronous])
        return self.output_dir / "plans" / f"{digest_of(content)}.json"

    @cached_property
    def search_folder(self) -> Path:
        """Holds who was promoted at each stop, which depends on all the rivals."""
        rivals = sorted(f"{study.id} {study.count}" for study in self.studies) or sorted(self.trials)
        rules = [rivals, self.stops, self.keep, asdict(self.metric), *["asynchronous"] * self.is_asynchronous]
        return self.output_dir / "search" / digest_of(rules)

    def product(self, rule: str) -> Product:
        """Returns what the rule `summary`, `report` or `prune_sweep` makes of this sweep."""
        return products.of_sweep(rule, self.file, set(self.trials))

    def check_folders(self) -> None:
        """Raises UserError if a folder to which the trials write is read-only."""
        for key, folder in {(key, getattr(x.settings, key)) for x in self.trials.values() for key in _WRITTEN_TO}:
            if folder:
                check_writable(Path(folder), show(key, folder))

    def freeze(self, is_whole_sweep: bool = True) -> None:
        """Writes the plan and each trial's config, which are all that jobs read.

        A run for other targets, such as an extension, does not take the place of the latest sweep.
        """
        self.check_folders()
        for trial in self.trials.values():
            trial.freeze()
        write_record(self.file, FORMAT_VERSION, self._record())
        if is_whole_sweep or not self.file.with_name(_LATEST).exists():
            write_text(self.file.with_name(_LATEST), self.file.name)

    @classmethod
    def load(cls, file: str | Path) -> "Plan":
        output_dir, record = Path(file).parents[1], read_record(Path(file), FORMAT_VERSION)
        record["trials"] = _Frozen(output_dir, record["trials"])
        record["skipped"] = [Skipped(**each) for each in record["skipped"]]
        record["studies"] = [Study(**each) for each in record.get("studies", [])]
        record["capacity"] = Capacity(**record["capacity"]) if record.get("capacity") else None
        plan = cls(output_dir, **record)
        vars(plan)["file"] = Path(file)  # another run may since have rewritten a config, on which the name depends
        return plan

    @classmethod
    def latest(cls, output_dir: Path) -> "Plan":
        if not (pointer := output_dir / "plans" / _LATEST).is_file():
            raise UserError(f"No sweep has run in {output_dir}. Name the `output_dir` of one.")
        if not (file := pointer.parent / pointer.read_text(errors="replace")).is_file():
            raise Damaged(f"{pointer} names no plan. Run the sweep again, which repairs it.")
        return cls.load(file)


class _Frozen(Mapping[str, Trial]):
    """Reads a trial's config when it is asked for, since a job needs one among thousands."""

    def __init__(self, output_dir: Path, names: list[str]) -> None:
        self._output_dir = output_dir
        self._trials: dict[str, Trial | None] = dict.fromkeys(names)

    def __getitem__(self, name: str) -> Trial:
        trial = self._trials[name] or Trial.load(self._output_dir / "trials" / name / CONFIG).moved(self._output_dir)
        self._trials[name] = trial
        return trial

    def __iter__(self) -> Iterator[str]:
        return iter(self._trials)

    def __len__(self) -> int:
        return len(self._trials)
