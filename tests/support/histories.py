"""Plays random histories of edits, damage, failures and interruptions on the real workflow, beside a model of it.

After each, one more run must give what a fresh run gives, and no run may train a trial that was intact.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from ortsweep.files import remove, sha256_of
from support.editable import BROKEN, DIVERGING, Project, contents, extensions_in
from support.forked import Interrupt, run

RULES = ["convert", "export", "artifacts", "guard", "train", "train_to_stop", "evaluate", "prune", "summary", "report"]
_fresh_outcomes = {}


class History:
    """The model knows trials by rate and seed, since another test file changes a name and nothing that is learnt."""

    def __init__(self, seed, scratch):
        self.random, self.scratch, self.steps = random.Random(seed), scratch, []
        kinds = [("table", "factory"), ("table", "onnx"), ("images", "factory"), ("shards", "onnx")]
        options = {name: self.random.random() < 0.3 for name in ("halves", "prunes")}
        if options["halves"] and self.random.random() < 0.5:
            options |= {"stops": (0.25, 0.5), "rates": (0.1, 0.5, 2.0)}
        options |= {"proposes": self.random.random() < 0.2}
        # A stopped trial without a checkpoint would have to train again, to be measured by an edited metric.
        options |= {"measures": self.random.random() < 0.4 and not (options["halves"] and options["prunes"])}
        self.project = Project(scratch / "project", *self.random.choice(kinds), **options).write()
        self.points = {}  # by the trial's name
        self.intact = {}  # the versions of the inputs that each trial has its results for
        self.hits = Counter()  # the files of each that were damaged since
        self.own_files = {}  # the content of each that the user has put among the results
        self.extended_at = None  # the versions that an extension learnt from, while nothing else has happened to it

    def play(self):
        self.steps.append(repr(self.project))
        self.run_whole()
        actions = [self.edit, self.damage, self.interrupt] * 3 + [self.run_a_part, self.change_the_sweep] * 2
        actions += [self.restore, self.touch, self.move, self.run_whole]
        actions += [self.fail_all, self.fail_one, self.extend, self.add_own_file] * 2
        for _ in range(self.random.randint(3, 7)):
            action = self.random.choice(actions)
            self.steps.append(action.__name__)
            action()
        self.run_whole()
        ours, fresh = self.project.outcome(), self.fresh_outcome()
        assert not (names := [name for name in ours | fresh if ours.get(name) != fresh.get(name)]), names
        assert "Nothing to be done" in (output := run(self.project.folder, "--dry-run").output), output
        assert self.own_files.items() <= contents(self.project.results).items()
        self.check_extensions()

    def check_extensions(self):
        def held_out(folder):
            return json.loads((self.project.results / folder / "evaluation.json").read_text())["hashes"]

        shown = [row["trial"] for row in extensions_in(self.project.results) if row["test loss"]]
        assert all(held_out(f"trials/{name}") == held_out("best") for name in shown)
        assert shown or self.extended_at != self.learnt_from()

    def choose(self, choices):
        self.steps.append(f"  {(chosen := self.random.choice(choices))}")
        return chosen

    def edit(self):
        self.project.edit(self.choose(self.project.inputs), self.choose([0, 1, 2]), self.choose([None, 0, -1000]))

    def fail_all(self):
        before, retries = contents(self.project.results / "best"), self.choose([0, 1])
        if self.project.measures:
            if self.choose(["with new data", "without"]) != "without":
                self.project.edit("train", self.choose([1, 2]))
            self.project.edit("metric", BROKEN)
            self.run("--keep-going", "--retries", retries, succeeds=False)
            self.project.edit("metric", self.choose([0, 1]))
        else:
            self.run(*DIVERGING, succeeds=False)
        # Snakemake may put back best.json from a run that was killed.
        assert contents(self.project.results / "best") | {"best.json": 0} == before | {"best.json": 0}

    def fail_one(self):
        """For good, in a search. Under halving, the trial that went on in its place would count ever after."""
        trials = sorted(self.project.results.glob("trials/*/config.yaml"))
        if trials and not self.project.halves:
            self.hits[self.point_of((folder := self.choose(trials).parent).name)] += 2
            self.extended_at = None
            remove(folder)
            folder.mkdir()
            (obstacle := folder / "checkpoints").write_text("in the way of a folder")
            self.run("--keep-going", "--retries", 1, has_obstacle=True, succeeds=None)
            obstacle.unlink()

    def extend(self):
        self.run_whole()
        winner = self.project.summary()[0]["trial"]
        if (
            self.project.results / "trials" / winner / "checkpoints/checkpoint_4/index.json"
        ).exists() and not self.hits:
            self.run(*self.project.extension_of(winner))
            self.extended_at = self.learnt_from()
            self.project.edit("test", self.choose([0, 1, 2]))

    def add_own_file(self):
        name = self.choose(["best/README.md", "best/.git/HEAD", "best/huggingface/README.md", "notes.txt"])
        (path := self.project.results / name).parent.mkdir(parents=True, exist_ok=True)
        self.own_files[name] = str(self.steps).encode()
        path.write_bytes(self.own_files[name])

    def restore(self):
        self.project.versions = {}
        self.project.write(self.choose([None, -1000]))

    def touch(self):
        files = self.files_in(self.project.folder)
        for path in self.random.sample(files, self.choose([1, 10, len(files)])):
            os.utime(path)

    def move(self):
        former, self.project = self.project, self.project.copy(self.scratch / str(len(self.steps)), self.choose([0, 1]))
        remove(former.folder)
        if self.choose(["with .snakemake", "without"]) == "without":
            remove(self.project.folder / ".snakemake")

    def damage(self):
        results = self.project.results
        area = self.choose(["trials", "trials", "trials", "best", "data", "models", "artifacts", "receipts", "", "*"])
        files = [x for x in self.files_in(results / area.strip("*")) if area or x.parent == results]
        if not files:
            return
        path, how = self.choose(files), self.choose(["delete", "delete", "truncate", "truncate", "delete its folder"])
        if (parts := path.relative_to(results).parts)[0] == "trials":
            self.hits[self.point_of(parts[1])] += 2 if how == "delete its folder" or self.project.prunes else 1
        if how == "truncate":
            os.truncate(path, path.stat().st_size // 2)
        else:
            remove(path if how == "delete" or path.parent == results else path.parent)
        self.own_files, self.extended_at = dict(self.own_files.items() & contents(results).items()), None

    def interrupt(self):
        rule = self.choose(RULES)
        interrupt = Interrupt(
            rule, self.choose([0, 1, 2, 3, 5, 8, 13, 21, 34]), self.choose([signal.SIGINT, signal.SIGKILL])
        )
        was_whole, is_used = self.is_best_whole(), rule != "train_to_stop" or self.project.halves
        self.run("--forcerun", rule if is_used else "train", interrupt=interrupt, succeeds=None)
        # Only a kill between two renames can leave no folder at all.
        assert not was_whole or self.is_best_whole() or not (self.project.results / "best").exists()
        remove(self.project.folder / ".snakemake/locks")

    def run_a_part(self):
        parts = [["--", "shards"], ["--until", "artifacts"], ["--omit-from", "summary"], ["--config", "seed=1"]]
        self.run(*self.choose(parts))

    def change_the_sweep(self):
        # A finished trial counts in a later search, promoted or not. So there the rivals matter to the outcome.
        key = "test_name" if self.project.halves else self.choose(["rates", "seeds", "test_name"])
        choices = {
            "rates": [(0.1,), (0.1, 0.5), (0.3, 0.5)],
            "seeds": [(0,), (0, 1)],
            "test_name": ["test", "other_test"],
        }
        self.extended_at = self.extended_at if key == "test_name" else None
        setattr(self.project, key, self.choose(choices[key]))
        self.project.write()

    def run_whole(self):
        self.run()
        for row in self.project.summary():
            self.intact[self.point_of(row["trial"])] = self.learnt_from()

    def run(self, *arguments, has_obstacle=False, **options):
        done = run(self.project.folder, *arguments, **options)
        assert "unexpectedly" not in done.output or has_obstacle, done.output
        self.extended_at = self.extended_at if self.extended_at == self.learnt_from() else None
        for name in sorted(done.started):
            point = self.point_of(name)
            if self.intact.get(point) != self.learnt_from():
                self.intact.pop(point, None)
            elif self.hits[point] < 2:  # a checkpoint or a second copy makes up for any one file
                assert name not in done.trained, f"{name} was trained again:\n{done.output}"

    def learnt_from(self):
        return [self.project.versions.get(what, 0) for what in self.project.inputs if what not in ("test", "metric")]

    def point_of(self, name):
        if name not in self.points:
            config = yaml.safe_load((self.project.results / "trials" / name / "config.yaml").read_text())
            self.points[name] = config["lr_params"]["initial_lr"], config["seed"], config["num_updates"]
        return self.points[name]

    def files_in(self, folder):
        return sorted(path for path in folder.rglob("*") if path.is_file() and ".snakemake" not in path.parts)

    def is_best_whole(self):
        best = self.project.results / "best"
        with contextlib.suppress(OSError, ValueError):
            provenance, record = (json.loads((best / name).read_text()) for name in ("provenance.json", "best.json"))
            is_one_trial = provenance["trial"] == record["trial"]
            return is_one_trial and provenance["hashes"]["model.onnx"] == sha256_of(best / "model.onnx")
        return False

    def fresh_outcome(self):
        fresh = Project(**vars(self.project) | {"folder": self.scratch / "fresh"})
        if (key := repr(vars(fresh) | {"folder": None})) not in _fresh_outcomes:
            run(fresh.write().folder)
            _fresh_outcomes[key] = fresh.outcome()
        return _fresh_outcomes[key]


def play(seed):
    with tempfile.TemporaryDirectory() as scratch:
        history = History(seed, Path(scratch))
        try:
            history.play()
        except Exception as error:
            error.add_note("\n".join([f"History {seed}:", *history.steps]))
            raise


def _passes(seed):
    try:
        play(seed)
    except Exception:
        print(f"{traceback.format_exc()}History {seed} FAILED.", flush=True)
        return False
    print(f"History {seed} passed.", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 200], metavar=("FIRST", "END"))
    parser.add_argument("--at-once", type=int, default=os.cpu_count())
    options = parser.parse_args()
    with ThreadPoolExecutor(options.at_once) as pool:
        passed = list(pool.map(_passes, range(*options.seeds)))
    print(f"{sum(passed)} of {len(passed)} histories passed.")
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
