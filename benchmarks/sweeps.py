"""Times whole sweeps, from the command to the winner's folder, beside Optuna with the usual trainer.

Both have the same batches. Each starts with the model's files and ortsweep's native kernels on the disk, and with all
other caches empty. The rival is spared the tokenizing and the report.
"""

import argparse
import contextlib
import csv
import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import yaml
from contenders import samples_in
from sweep_jobs import SWEEPS, Sweep
from watching import empty_cache, gpu_mb, proportional_mb

from ortsweep import SNAKEFILE
from ortsweep.store.pretrained import pretrained_model
from ortsweep.sweep.trial import Trial

AVX2_ALONE = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
_SECONDS_BETWEEN_LOOKS = 1.5  # each look takes processor time from both sides


def cost_of(name: str, on_gpu: bool, *arguments: object) -> tuple[float, float]:
    """Returns the seconds and the peak MB of a run of Python with empty caches. Ends the benchmark if it fails."""
    with tempfile.TemporaryDirectory() as caches, empty_cache(), Path(f"{name}.log").open("w+") as log:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": caches, "TRITON_CACHE_DIR": f"{caches}/triton"}
        start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
        process, peak = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment), 0.0
        while process.poll() is None:
            peak = max(peak, gpu_mb() if on_gpu else proportional_mb(process))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(_SECONDS_BETWEEN_LOOKS)
        if process.returncode:
            sys.exit(Path(log.name).read_text()[-4000:])
        return time.perf_counter() - start, peak


def ours(config: dict[str, Any]) -> tuple[float, float, float, list[float]]:
    """Returns the seconds to the winner's folder and those of the report after it, the peak MB, and the losses."""
    shutil.rmtree("results", ignore_errors=True)
    seconds, peak = cost_of(
        "ours",
        config["device"] == "cuda",
        "-m",
        "snakemake",
        "-s",
        SNAKEFILE,
        "--configfile",
        "my.yaml",
        "--cores",
        "all",
    )
    afterwards = time.time() - Path("results/best").stat().st_ctime
    with Path("results/summary.csv").open() as stream:
        rows = sorted(csv.DictReader(stream), key=lambda row: [float(row[key]) for key in config["sweep"]["grid"]])
    return seconds - afterwards, afterwards, peak, [float(row["test_loss"]) for row in rows]


def theirs(config: dict[str, Any]) -> tuple[float, float, list[float]]:
    trial = Trial.from_config(config | {"sweep": {}})
    is_causal, data = config["model"]["task"] == "causal_lm", trial.inputs.data
    samples = {"train": samples_in(data.train, is_causal), "test": samples_in(data.test, is_causal)}
    given = {"config": config, "model": str(pretrained_model(trial.settings).folder), "samples": samples}
    Path("given.pickle").write_bytes(pickle.dumps(given))
    cost = cost_of("rival", config["device"] == "cuda", Path(__file__).with_name("sweep_rival.py"), "given.pickle")
    return *cost, json.loads(Path("losses.json").read_text())


def compare(sweep: Sweep, rounds: int, has_rival: bool) -> None:
    Path("my.yaml").write_text(yaml.safe_dump(config := sweep.config()))
    print(f"{sweep.name}: {sweep.trials} trials of {sweep.updates} updates, with batches of {sweep.batch_size}")
    ratios = []
    for _ in range(rounds):
        seconds, afterwards, peak, losses = ours(config)
        print(f"  ortsweep {seconds:6.1f} s {peak:6.0f} MB, held-out losses {np.round(losses, 3).tolist()}")
        print(f"  {afterwards:15.1f} s more for the report")
        if has_rival:
            rivals_seconds, peak, losses = theirs(config)
            print(f"  Optuna   {rivals_seconds:6.1f} s {peak:6.0f} MB, held-out losses {np.round(losses, 3).tolist()}")
            ratios.append(rivals_seconds / seconds)
    if ratios:
        print(f"  ortsweep is {statistics.median(ratios):.2f} times as fast ({min(ratios):.2f}-{max(ratios):.2f}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", nargs="+", choices=SWEEPS, help="by default those that are made for the device")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--small", action="store_true", help="tiny sweeps, which show only that it runs")
    parser.add_argument("--alone", action="store_true", help="without the rival")
    parser.add_argument("--all-instructions", action="store_true", help="do not hold the processor to AVX2")
    parser.add_argument("--keep", type=Path, help="an empty folder in which to leave the projects")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.update({} if arguments.all_instructions or arguments.device == "cuda" else AVX2_ALONE)
    build = f"from ortsweep.optim.native import kernels_for; kernels_for('{arguments.device}')"
    build += "; from ortsweep.runtime.onnxruntime.native_library import native_library; native_library()"
    subprocess.run([sys.executable, "-c", build], check=True)
    for name in arguments.sweeps or [name for name, each in SWEEPS.items() if each.device == arguments.device]:
        sweep = replace(SWEEPS[name].shrunk() if arguments.small else SWEEPS[name], device=arguments.device)
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(arguments.keep or scratch, name)).mkdir(parents=True)
            with contextlib.chdir(folder):
                compare(sweep, arguments.rounds, not arguments.alone)


if __name__ == "__main__":
    main()
