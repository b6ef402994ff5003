"""The time from the command to the first update of LoRA, and the memory and disk of the whole workflow.

Each first project starts with the download and the native kernels in the caches, and nothing else. The second project
has the same model and other data. Memory is what is not a mapped file, summed over all processes.
"""

import argparse
import contextlib
import csv
import os
import re
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from random_llamas import write_llama
from real_sizes import in_a_process
from watching import empty_cache, watched

from ortsweep import SNAKEFILE
from ortsweep.sweep.trial import Trial

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES: dict[str, dict[str, Any]] = {
    "smollm2": {"huggingface": SMOL},
    "1.2B": {"huggingface": "../1.2B"},
    "8B": {"huggingface": "../8B", "quantization": "nf4"},
}
CONVERSATIONS = (Path(__file__).parents[1] / "config/examples/orders.jsonl").read_text().splitlines(keepends=True)
DELIVERED = ("best/huggingface", "best/adapter")


def run_project(model: dict[str, Any], first_row: int, folder: Path) -> None:
    config = {
        "model": model | {"task": "causal_lm"},
        "data": {"train": "chats.jsonl", "tokenizer": SMOL, "context": 2048},
        "lora": {"rank": 16},
        "device": "cpu",
        "batch_size": 1,
        "num_updates": 1,
        "training_optimizer_name": "Adam",
    }
    folder.mkdir()
    with contextlib.chdir(folder):
        Path("chats.jsonl").write_text("".join(CONVERSATIONS[first_row : first_row + 20]))
        Path("my.yaml").write_text(yaml.safe_dump(config))
        command, start = (
            [sys.executable, "-m", "snakemake", "-s", str(SNAKEFILE), "--configfile", "my.yaml"],
            time.time(),
        )
        watch = watched([*command, "--cores", str(len(os.sched_getaffinity(0)))], Path("snakemake.log"))
        begins, ends = (moment - start for moment in first_update(Trial.from_config(config)))
        print(
            f"  {folder.name}: the first update begins after {begins:.1f} s and ends after {ends:.1f} s. The workflow "
            f"takes {watch.whole.seconds:.0f} s and {watch.own_mb:.0f} MB, and leaves {megabytes_left():.0f} MB."
        )


def first_update(trial: Trial) -> tuple[float, float]:
    logged = re.search(r"^(\S+ \S+) .* update 1/1", Path(f"results/logs/train/{trial.name}.log").read_text(), re.M)
    with (trial.folder / "metrics.csv").open() as stream:
        seconds = float(next(csv.DictReader(stream))["seconds"])
    end = datetime.fromisoformat(logged[1]).timestamp()
    return end - seconds, end


def megabytes_left() -> float:
    """Apart from the two delivered folders. A file with several names counts once."""
    kept = (each for each in Path("results").rglob("*") if not any(name in str(each) for name in DELIVERED))
    return sum({(state := each.lstat()).st_ino: state.st_size for each in kept}.values()) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--folder", type=Path, help="where the models and projects are kept; the 8B needs 40 GB")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in arguments.cases:
        print(name)
        with tempfile.TemporaryDirectory() as scratch, empty_cache():
            folder = (arguments.folder or Path(scratch)).absolute()
            if CASES[name]["huggingface"] != SMOL and not (folder / name).exists():
                in_a_process(write_llama, name, folder / name)
            for number, project in enumerate(["first"] if name == "8B" else ["first", "second"]):
                run_project(CASES[name], 20 * number, folder / f"{name}-{project}")


if __name__ == "__main__":
    main()
