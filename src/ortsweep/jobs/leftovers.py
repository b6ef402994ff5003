"""Removes the files in `plans/` and `shared_jobs/` that nothing needs. The Snakefile imports this: nothing heavy."""

import getpass
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from ortsweep.errors import Damaged, UserError
from ortsweep.files import read_record
from ortsweep.jobs.attempts import is_running
from ortsweep.slurm import commands
from ortsweep.store import records
from ortsweep.store.attempts import attempts_of
from ortsweep.store.paths import CONFIG, TrialPaths
from ortsweep.sweep.plan import FORMAT_VERSION, Plan

_EARLIER = "plans/earlier"  # all that is still needed of the plans that have gone


def remove_leftovers(plan: Plan, started_in: Path) -> None:
    """For the end of a whole sweep's run, whose command was given in `started_in`. What cannot go now goes later."""
    output_dir = plan.output_dir
    with suppress(OSError, UserError):
        needed = {plan.file.name, (output_dir / "plans/latest").read_text(errors="replace")}
        plans = [each for each in output_dir.glob("plans/*.json") if each.name not in needed]
        # A rerun takes TPE's points from `search/`, and forms shared jobs of its own.
        patterns = ("plans/*.proposed", "shared_jobs/*.json", "shared_jobs/*.done")
        others = [each for pattern in patterns for each in output_dir.glob(pattern)]
        markers = list(output_dir.glob("plans/extensions/*/*"))
        others += [x for x in markers if not (_exists(output_dir, x.name) and _exists(output_dir, x.parent.name))]
        if not (plans or others) or _may_have_jobs(output_dir, started_in):
            return
        if plans:
            found = {
                key: [x for x in names if _exists(output_dir, x)] for key, names in trials_by_data(output_dir).items()
            }
            records.write(output_dir / _EARLIER, {"data": {key: names for key, names in found.items() if names}})
        names = {path: set(_record_of(path).get("trials", [])) for path in plans}
        busy = {name for name in set().union(*names.values()) - set(plan.trials) if _is_training(output_dir, name)}
        for path in [*(each for each in plans if not names[each] & busy), *others]:
            path.unlink(missing_ok=True)
        for folder in [*{each.parent for each in markers}, output_dir / "plans/extensions", output_dir / "shared_jobs"]:
            with suppress(OSError):  # unless it is empty
                folder.rmdir()


def trials_by_data(output_dir: Path) -> dict[str, list[str]]:
    """For the id of each section `data` that a sweep has had, the trials of those sweeps. The first ones have it."""
    found: dict[str, list[str]] = records.read_if_whole(output_dir / _EARLIER).get("data", {})
    for plan in filter(None, map(_record_of, sorted(output_dir.glob("plans/*.json")))):
        for data_id, name in plan["sharing"]["data"].items():
            found[data_id] = list(dict.fromkeys([name, *found.get(data_id, []), *plan["trials"]]))
    return found


def _record_of(plan_file: Path) -> dict[str, Any]:
    with suppress(Damaged, FileNotFoundError):
        return read_record(plan_file, FORMAT_VERSION)
    return {}


def _exists(output_dir: Path, trial_name: str) -> bool:
    return (output_dir / "trials" / trial_name / CONFIG).exists()


def _is_training(output_dir: Path, trial_name: str) -> bool:
    """As an extension beside the sweep may be, whose next job reads its plan."""
    paths = TrialPaths(trial_name, output_dir / "trials" / trial_name, None, has_adapters=False)
    return any(map(is_running, attempts_of(paths)[-1:]))


def _may_have_jobs(output_dir: Path, started_in: Path) -> bool:
    """A job that a lost Snakemake left in the queue reads its plan when it starts. It raises if SLURM is silent."""
    if not ((output_dir / "preflight.json").exists() and shutil.which("squeue")):  # every cluster's run has made one
        return False
    listing = commands.squeue("-u", getpass.getuser(), "-t", "PENDING,RUNNING,SUSPENDED", "-o", "%k|%Z")
    jobs = (line.partition("|") for line in listing.splitlines())
    # Snakemake's plugin names the rule in a job's comment.
    return any(comment.startswith("rule_") and Path(origin) in (started_in, Path.cwd()) for comment, _, origin in jobs)
