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
from ortsweep.files import check_writable, read_record, write_record, write_text
from ortsweep.memory.capacity import Capacity
from ortsweep.memory.remedies import memory_obstacle
from ortsweep.store import products
from ortsweep.store.paths import CONFIG
from ortsweep.store.receipts import Product
from ortsweep.sweep.trial import Trial

FORMAT_VERSION = 1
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

    @property
    def metric(self) -> Metric:
        return next(iter(self.trials.values())).settings.metric

    def obstacle_of(self, trial: Trial) -> str | None:
        """Says why the trial is skipped, once its model is compiled: its layout is impossible, or it cannot fit.

        A trial that has results keeps them, on any machine.
        """
        if trial.obstacle or not self.capacity:
            return trial.obstacle
        obstacle = memory_obstacle(trial.settings, trial.footprint, self.capacity)
        has_results = obstacle and (products.has_finished(trial.paths) or products.stops_reached(trial.paths))
        return None if has_results else obstacle

    def _record(self) -> dict[str, Any]:
        record = {name: getattr(self, name) for name in ("sharing", "swept_keys", "stops", "keep")}
        record["capacity"] = self.capacity and asdict(self.capacity)
        return record | {"trials": list(self.trials), "skipped": list(map(asdict, self.skipped))}

    @cached_property
    def file(self) -> Path:
        """The frozen plan. Its name changes with any setting of any trial, and not with the order of the config."""
        configs = {name: trial.config for name, trial in self.trials.items()}
        skipped = sorted(each.name for each in self.skipped)
        content = [configs, sorted(self.swept_keys), skipped, self.stops, self.keep]
        return self.output_dir / "plans" / f"{digest_of(content)}.json"

    @cached_property
    def search_folder(self) -> Path:
        """Holds who was promoted at each stop, which depends on all the rivals."""
        rules = [sorted(self.trials), self.stops, self.keep, asdict(self.metric)]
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
