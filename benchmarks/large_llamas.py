"""Predicts the GPU memory of a 7B and a 70B Llama, from graphs that are compiled without weights. Nothing is trained.

A Llama's graph does not mention its width. So a narrow one with all the layers and heads is exported, and its weights
are then given their real shapes, in a file that is one hole.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from ortsweep.compiler.options import CompileOptions, CompilePaths
from ortsweep.compiler.pipeline import compile_model
from ortsweep.data.shards.pb import ShardWriter
from ortsweep.ir.hollow import bytes_of, set_place
from ortsweep.ir.reading import read_model
from ortsweep.jobs.export import export
from ortsweep.memory.footprint import Footprint, read_footprint
from ortsweep.memory.prediction import GB, GPU_CONTEXT, predict
from ortsweep.sweep.trial import Trial

CONTEXT, GLOBAL_BATCH_SIZE, GPU_GB = 4096, 512, 80
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {"7B": (4096, 11008, 32, 32, 32), "70B": (8192, 28672, 80, 64, 8)}  # Llama 2's
# For each tensor-parallel and pipeline size: the replicas, the ZeRO stage, and whether activations are recomputed.
LAYOUTS = {
    "7B": {(1, 1): [(1, 0, False), (8, 1, False), (8, 1, True), (8, 3, False), (8, 3, True)]},
    "70B": {(1, 1): [(16, 3, True), (32, 3, True), (64, 3, True)], (8, 4): [(2, 1, False), (2, 1, True)]},
}
CONFIG = {
    "model": {"huggingface": "./narrow", "task": "causal_lm"},
    "train_data_dir": "short",
    "batch_size": 1,
    "global_batch_size": GLOBAL_BATCH_SIZE,
    "num_updates": 1,
    "training_optimizer_name": "Adam",
    "use_mixed_precision": True,
    "use_bfloat16": True,
    "use_nccl": True,
}


def llama(sizes: dict[str, int]) -> Any:
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, head_dim=128, max_position_embeddings=CONTEXT)
    )


def write_without_weights(sizes: dict[str, int], path: Path) -> None:
    for folder, length in [("short", 16), ("train", CONTEXT)]:  # the export takes any length
        tokens = np.random.default_rng(0).integers(0, 32000, (4, length + 1))
        ShardWriter(Path(folder)).write({"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]})
    llama(sizes | {"hidden_size": sizes["num_attention_heads"], "intermediate_size": 8}).save_pretrained("narrow")
    export(trial := Trial.from_config(CONFIG))
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in llama(sizes).named_parameters()}
    model, offset = read_model(trial.inputs.model), 0
    for weight in (each for each in model.graph.initializer if each.name in shapes):
        weight.dims[:] = shapes[weight.name]
        set_place(weight, "hole", offset)
        offset += bytes_of(weight)
    with Path("hole").open("wb") as hole:
        hole.truncate(offset)
    path.write_bytes(model.SerializeToString())


def footprint_of(model: Path, tensor: int, pipeline: int) -> Footprint:
    options = CompileOptions(
        is_exported=True,
        narrow_type="bfloat16",
        tensor_parallel_size=tensor,
        pipeline_parallel_size=pipeline,
        targets=["torch"],
    )
    paths = CompilePaths(model, Path("train"), Path(f"tp{tensor}-pp{pipeline}"))
    with mock.patch("ortsweep.compiler.identity.hash_of_tensor", repr):  # which would read the whole hole
        if obstacle := compile_model(options, paths).obstacle:
            raise SystemExit(obstacle)
    return read_footprint(paths.artifacts)


def print_rows(name: str, model: Path) -> None:
    for (tensor, pipeline), variants in LAYOUTS[name].items():
        footprint = footprint_of(model, tensor, pipeline)
        for replicas, zero, recomputes in variants:
            sizes = {"DP": replicas, "TP": tensor, "PP": pipeline}
            words = [" x ".join(f"{word}{size}" for word, size in sizes.items() if size > 1) or "One GPU"]
            words += [f"ZeRO-{zero}"] * bool(zero) + ["recomputing"] * recomputes
            changes = {"data_parallel_size": replicas, "horizontal_parallel_size": tensor}
            changes |= {"pipeline_parallel_size": pipeline, "deepspeed_zero": {"stage": zero}}
            settings = Trial.from_config(CONFIG | changes | {"recompute_activations": recomputes}).settings
            rank = max(predict(settings, footprint, on_gpu=True), key=lambda each: each.gpu)
            total = rank.gpu + GPU_CONTEXT
            cells = [f"{footprint.weights / 1e9:.1f}B", settings.ranks, ", ".join(words)]
            cells += [f"{size / GB:.1f}" for size in (rank.state, rank.activations, total)]
            print("|", " | ".join(map(str, [*cells, "yes" if total <= GPU_GB * GB else "no"])), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    transformers.logging.disable_progress_bar()
    names = parser.parse_args().models
    print(f"| Weights | GPUs | Layout | Model state | Activations | With CUDA's own | Fits in {GPU_GB} GB |")
    print("|---|---|---|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            write_without_weights(dict(zip(SIZES, MODELS[name], strict=True)), model := Path("model.onnx"))
            print_rows(name, model)


if __name__ == "__main__":
    main()
