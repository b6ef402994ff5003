"""Captures and compiles a 7B and a 70B Llama whose files are holes, and predicts their GPU memory. Nothing trains."""

import argparse
import contextlib
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from random_llamas import write_llama
from real_sizes import in_a_process
from watching import status_mb

from ortsweep.data.shards.pb import ShardWriter
from ortsweep.jobs.compile import build_artifacts
from ortsweep.jobs.export import export
from ortsweep.memory.prediction import GB, GPU_CONTEXT, predict
from ortsweep.sweep.trial import Trial

CONTEXT, GLOBAL_BATCH_SIZE, GPU_GB = 4096, 512, 80
# For each tensor-parallel and pipeline size: the replicas, the ZeRO stage, and whether activations are recomputed.
LAYOUTS = {
    "7B": {(1, 1): [(1, 0, False), (8, 1, False), (8, 1, True), (8, 3, False), (8, 3, True)]},
    "70B": {(8, 4): [(2, 1, False), (2, 1, True)], (1, 1): [(16, 3, True), (32, 3, True), (64, 3, True)]},
}
CONFIG = {
    "model": {"huggingface": "./llama", "task": "causal_lm"},
    "train_data_dir": "train",
    "batch_size": 1,
    "global_batch_size": GLOBAL_BATCH_SIZE,
    "num_updates": 1,
    "training_optimizer_name": "Adam",
    "use_mixed_precision": True,
    "use_bfloat16": True,
    "use_nccl": True,
    "executor": "torch",
}


def print_rows(name: str) -> str:
    """Returns what the first layout has cost, with the capture."""
    start, costs = time.perf_counter(), []
    export(Trial.from_config(CONFIG))
    for (tensor, pipeline), variants in LAYOUTS[name].items():
        split: dict[str, Any] = {"horizontal_parallel_size": tensor, "pipeline_parallel_size": pipeline}
        build_artifacts(compiled := Trial.from_config(CONFIG | split))
        for replicas, zero, recomputes in variants:
            sizes = {"DP": replicas, "TP": tensor, "PP": pipeline}
            words = [" x ".join(f"{word}{size}" for word, size in sizes.items() if size > 1) or "One GPU"]
            words += [f"ZeRO-{zero}"] * bool(zero) + ["recomputing"] * recomputes
            changes = split | {"data_parallel_size": replicas, "deepspeed_zero": {"stage": zero}}
            settings = Trial.from_config(CONFIG | changes | {"recompute_activations": recomputes}).settings
            rank = max(predict(settings, compiled.footprint, on_gpu=True), key=lambda each: each.gpu)
            total = rank.gpu + GPU_CONTEXT
            cells = [f"{compiled.footprint.weights / 1e9:.1f}B", settings.ranks, ", ".join(words)]
            cells += [f"{size / GB:.1f}" for size in (rank.state, rank.activations, total)]
            print("|", " | ".join(map(str, [*cells, "yes" if total <= GPU_GB * GB else "no"])), "|", flush=True)
        seconds = time.perf_counter() - start
        costs.append(f"{name}, TP{tensor} x PP{pipeline}: {seconds:.0f} s and {status_mb('VmHWM'):.0f} MB")
    return costs[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    names, costs = parser.parse_args().models, []
    print(f"| Weights | GPUs | Layout | Model state | Activations | With CUDA's own | Fits in {GPU_GB} GB |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for name in names:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            os.environ["ORTSWEEP_CACHE_DIR"] = str(Path(scratch, "cache"))
            in_a_process(write_llama, name, Path("llama"), True)
            tokens = np.random.default_rng(0).integers(0, 32000, (4, CONTEXT + 1))
            ShardWriter(Path("train")).write({"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]})
            costs.append(in_a_process(print_rows, name))
    print("\nCapturing, compiling and predicting took:", *costs, sep="\n")


if __name__ == "__main__":
    main()
