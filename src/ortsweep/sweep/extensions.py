"""The trials that continue others. `ortsweep extend` makes them, and they belong to no sweep."""

import re
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ortsweep.config.parse import read_yaml
from ortsweep.errors import UserError
from ortsweep.store import hashes, products
from ortsweep.store.paths import CONFIG
from ortsweep.store.reuse import whole_results
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial

_KEY = "checkpoint_to_load_path"
_OF_EVALUATION = ("data", "validation_data_dir", "test_data_dir", "metrics", "device")


@dataclass(frozen=True)
class Extension:
    """A trial that continues `parent`, which is `root` or another extension of that trial of the sweep."""

    stored: Trial
    trial: Trial  # the same, with the held-out data and the metrics that the root has now. That may rename it
    parent: str
    root: Trial

    @property
    def is_like_its_root(self) -> bool:
        """Whether the root's shards, compiled model and resources serve it too."""
        own, other = self.trial.inputs, self.root.inputs
        return (own.data, own.artifacts) == (other.data, other.artifacts)

    @property
    def lacks_only_figures(self) -> bool:
        """Whether its weights stand, and its evaluation does not. Its shards and model must be up to date."""
        if not products.evaluation(self.trial).fault():
            return False
        current = hashes.of_weights(self.trial.inputs)
        return any(whole_results(each, None, current) for each in (self.trial, self.stored))


def starting_checkpoints(output_dir: Path, apart_from: Container[str] = ()) -> dict[str, Path]:
    """The checkpoint from which each trial on disk starts, for those that have one."""
    configs = (path for path in sorted(output_dir.glob(f"trials/*/{CONFIG}")) if path.parent.name not in apart_from)
    # Parsing every config would take minutes in a large sweep.
    configs = (path for path in configs if re.search(f"{_KEY}: (?!null\\n)", path.read_text("utf-8", "replace")))
    found = {}
    for path in configs:
        with suppress(UserError):  # a damaged config of no trial of this sweep
            if start := read_yaml(path).get(_KEY):
                found[path.parent.name] = Path(start)
    return found


def extensions_of(plan: Plan) -> list[Extension]:
    """Each trial that continues one of the plan's, or another such trial, also under that one's former name."""
    starts = starting_checkpoints(plan.output_dir, plan.trials.keys())
    pairs = list(_with_parents(plan.output_dir, starts))
    roots = dict(plan.trials.items()) if pairs else {}
    examples = [plan.trials[name] for name in plan.sharing["data"].values()] if pairs else []
    found: dict[str, Extension] = {}
    for stored, parent in sorted(pairs, key=lambda pair: int(pair[0].settings.num_updates or 0)):
        renamed = (_with(parent, example, "data").name for example in examples)
        if name := next((each for each in (parent.name, *renamed) if each in roots), None):
            root, shares_data = roots[name], _training_data(stored) == _training_data(parent)
            trial = _with(stored, root, *_OF_EVALUATION) if shares_data else stored
            trial = trial if trial.name == _with(stored, trial, "data").name else stored  # they would steer it
            if trial.name not in plan.trials and (trial.name not in found or trial.name == stored.name):
                roots[trial.name], found[trial.name] = root, Extension(stored, trial, name, root)
    return list(found.values())


def _with_parents(output_dir: Path, starts: dict[str, Path]) -> Iterator[tuple[Trial, Trial]]:
    def load(name: str) -> Trial:
        return Trial.load(output_dir / "trials" / name / CONFIG).moved(output_dir)

    for name, start in starts.items():
        with suppress(UserError):
            yield load(name), load(start.parent.parent.name)


def _training_data(trial: Trial) -> object:
    return trial.settings.data, trial.settings.train_data_dir


def _with(trial: Trial, other: Trial, *keys: str) -> Trial:
    return Trial(trial.settings.model_copy(update={key: getattr(other.settings, key) for key in keys}))
