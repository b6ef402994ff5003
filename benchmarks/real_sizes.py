"""Memory at real sizes: the whole workflow beside PyTorch, and each rank's peak beside its prediction.

Each case runs Snakemake on a Hugging Face model, from its export to the report, in an empty folder. PyTorch then trains
the same model on the same batches, in one process, with fused attention and fused AdamW. All is in float32.
"""

import argparse
import contextlib
import csv
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from contenders import DECAY, RATE, adamw_for, quiet_transformers, update_with
from turns import PROCESSES
from watching import Watch, empty_cache, status_mb, watched

from ortsweep import SNAKEFILE
from ortsweep.checkpoint.format import Checkpoint
from ortsweep.data.shards.pb import ShardWriter
from ortsweep.machine import total_memory
from ortsweep.memory.prediction import MB, predict
from ortsweep.store.pretrained import pretrained_model
from ortsweep.sweep.trial import Trial

UPDATES = 2  # the second has the optimizer's moments, and memory that has been touched before
TOKENS = 30_000  # that all these models know


@dataclass(frozen=True)
class Case:
    model: str | dict[str, Any]  # a name on the Hub, or the config of a model with random weights
    batch_size: int
    context: int
    task: str = "causal_lm"
    settings: dict[str, Any] = field(default_factory=dict)


GPT2 = {"model_type": "gpt2", "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
LLAMA = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 4, "dtype": "bfloat16"}
ZERO3 = {"deepspeed_zero": {"stage": 3}, "sharding": {"communication_backend": "gloo"}}
EIGHT_RANKS = dict.fromkeys(("data_parallel_size", "horizontal_parallel_size", "pipeline_parallel_size"), 2)
EIGHT_RANKS |= {"recompute_activations": True, "global_batch_size": 4, "training_optimizer_name": "Lamb"}
CASES = {
    "distilgpt2-2x512": Case("distilbert/distilgpt2", 2, 512),
    "smollm2-1x512": Case("HuggingFaceTB/SmolLM2-135M-Instruct", 1, 512),
    "smollm2-2x128": Case("HuggingFaceTB/SmolLM2-135M-Instruct", 2, 128),
    "distilbert-8x128": Case("distilbert/distilbert-base-uncased", 8, 128, "sequence_classification"),
    "gpt2-8x1024": Case(GPT2, 8, 1024, settings={"recompute_activations": True}),
    "llama-1b": Case(LLAMA, 1, 128, settings={"weights_to_train": ["model.layers.18.*", "model.layers.19.*"]}),
    "llama-1b-lora": Case(LLAMA, 1, 128, settings={"lora": {"rank": 8}}),
    "zero3": Case("distilbert/distilgpt2", 1, 128, settings=ZERO3 | {"data_parallel_size": 4}),
    "zero3-dp2-tp2-pp2": Case("distilbert/distilgpt2", 1, 128, settings=ZERO3 | EIGHT_RANKS),
}


class Training(NamedTuple):
    peak_mb: float
    seconds: float  # of the last update
    first_loss: float


def in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with PROCESSES.Pool(1) as pool:
        return pool.apply(function, arguments)


def samples_of(case: Case, count: int) -> dict[str, np.ndarray]:
    tokens = np.random.default_rng(0).integers(1, TOKENS, (count, case.context + 1))
    if case.task == "causal_lm":
        return {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]}
    mask = np.arange(case.context) < case.context - 5 * (np.arange(count)[:, None] % 8)
    return {"input_ids": tokens[:, 1:], "attention_mask": mask.astype(np.int64), "labels": np.arange(count) % 2}


def save_random_model(config: dict[str, Any], folder: str) -> None:
    transformers = quiet_transformers()
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    model.save_pretrained(folder, max_shard_size="600MB")


def write_project(case: Case) -> Trial:
    if isinstance(case.model, dict):
        in_a_process(save_random_model, case.model, "random")
    ShardWriter(Path("train")).write(samples_of(case, 32))
    ShardWriter(Path("test")).write(samples_of(case, case.batch_size))
    config = {
        "model": {"huggingface": case.model if isinstance(case.model, str) else "./random", "task": case.task},
        "train_data_dir": "train",
        "test_data_dir": "test",
        "shuffle_data": False,
        "device": "cpu",
        "batch_size": case.batch_size,
        "num_updates": UPDATES,
        "training_optimizer_name": "Adam",
        "optimizer": {"lambda": DECAY},
        "lr_params": {"initial_lr": RATE},
    } | case.settings
    Path("my.yaml").write_text(yaml.safe_dump(config))
    return Trial.from_config(config)


def train_in_pytorch(case: Case, folder: Path, threads: int, batch_sizes: list[int], checkpoints: bool) -> Training:
    """Makes an update at each of the batch sizes."""
    import torch

    torch.set_num_threads(threads)
    transformers = quiet_transformers()
    is_causal = case.task == "causal_lm"
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa").train()
    model.config.use_cache = False
    if checkpoints:
        model.activation_checkpointing_enable({"use_reentrant": False})
    prefixes = tuple(glob.rstrip("*") for glob in case.settings.get("weights_to_train", [""]))
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.startswith(prefixes))
    if lora := case.settings.get("lora"):
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=lora["rank"], lora_alpha=16, target_modules="all-linear"))
    samples = samples_of(case, 32)

    def loss_at(number: int) -> torch.Tensor:
        first, size = sum(batch_sizes[:number]), batch_sizes[number]
        batch = {name: torch.tensor(values[first : first + size]) for name, values in samples.items()}
        labels = batch.pop("labels").flatten()
        return torch.nn.functional.cross_entropy(model(**batch).logits.flatten(0, -2), labels)

    update, losses = update_with(adamw_for(model), loss_at), []
    for number in range(len(batch_sizes)):
        start = time.perf_counter()
        losses.append(update(number))
    return Training(status_mb("VmHWM"), time.perf_counter() - start, losses[0])


def print_workflow(watch: Watch, trial: Trial) -> Training:
    watch.print()
    ranks, stages = json.loads((trial.folder / "perf.json").read_text())["ranks"], trial.settings.pipeline_parallel_size
    for number, memory in enumerate(predict(trial.settings, trial.footprint, on_gpu=False)):
        own = ranks[number * len(ranks) // stages : (number + 1) * len(ranks) // stages]
        measured, predicted = max(each["peak_memory_mb"] for each in own), memory.host / MB
        print(
            f"  A rank{f' of stage {number}' * (stages > 1)}: predicted {predicted:.0f} MB "
            f"(state {memory.state / MB:.0f}, activations {memory.activations / MB:.0f}), "
            f"measured {measured:.0f} MB, {predicted / measured - 1:+.1%}"
        )
    with (trial.folder / "metrics.csv").open() as stream:
        first, *_, last = csv.DictReader(stream)
    return Training(watch.whole.peak_mb, float(last["seconds"]), float(first["loss"]))


def peak_without_checkpointing(case: Case, train: Callable[..., Training], most_mb: float) -> tuple[float, str]:
    """Two small batches say whether the whole one can be tried. A small first update makes the optimizer's moments."""
    two, three = (train([1, size], False).peak_mb for size in (2, 3))
    if (extrapolated := two + (case.batch_size - 2) * (three - two)) > most_mb:
        return extrapolated, f"extrapolated from {two:.0f} and {three:.0f} MB for 2 and 3 samples"
    return train([1, case.batch_size], False).peak_mb, "measured"


def compare(case: Case, arguments: argparse.Namespace) -> None:
    trial = write_project(case)
    command = [sys.executable, "-m", "snakemake", "-s", str(SNAKEFILE), "--configfile", "my.yaml"]
    watch = watched([*command, "--cores", str(arguments.threads)], Path("snakemake.log"))
    ours = print_workflow(watch, trial)
    (checkpoint,) = Checkpoint.all_in(trial.paths.checkpoints)
    print(f"  The checkpoint: {checkpoint.size() / MB:.1f} MB.")
    if trial.settings.weights_to_train or trial.settings.lora:
        size_mb = 4 * trial.footprint.weights / MB
        print(
            f"  The largest process: {watch.whole.largest_process_mb:.0f} MB. {trial.footprint.weights:,} weights take "
            f"{size_mb:.0f} MB in float32, and 1.3 times that plus 1 GB is {1.3 * size_mb + 1024:.0f} MB."
        )
    if trial.settings.ranks > 1 or arguments.without_pytorch:
        return

    def train(batch_sizes: list[int], checkpoints: bool) -> Training:
        folder = pretrained_model(trial.settings).folder
        return in_a_process(train_in_pytorch, case, folder, arguments.threads, batch_sizes, checkpoints)

    recomputes = trial.settings.recompute_activations
    theirs = train(UPDATES * [case.batch_size], recomputes)
    print(
        f"  PyTorch{' with gradient checkpointing' * recomputes}: {theirs.peak_mb:.0f} MB, of which the whole workflow "
        f"takes {ours.peak_mb / theirs.peak_mb:.0%}.\n"
        f"  Update {UPDATES}: {theirs.seconds:.2f} s in PyTorch, ours {ours.seconds:.2f} s."
    )
    if isinstance(case.model, dict):  # the others have dropout, or a new head
        print(f"  The first loss: {theirs.first_loss:.6f} in transformers, ours {ours.first_loss:.6f}.")
    if recomputes:
        peak_mb, how = peak_without_checkpointing(case, train, 1024 * arguments.most_gb)
        print(f"  PyTorch without: {peak_mb:.0f} MB, {how}. The whole workflow takes {ours.peak_mb / peak_mb:.0%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    most_gb = 0.7 * total_memory() / 2**30
    parser.add_argument("--most-gb", type=float, default=most_gb, help="above it, PyTorch's peak is extrapolated")
    parser.add_argument("--without-pytorch", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave each case's project")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in arguments.cases:
        print(name)
        with tempfile.TemporaryDirectory() as scratch:
            (folder := (arguments.keep or Path(scratch)) / name).mkdir(parents=True)
            with contextlib.chdir(folder), empty_cache():
                compare(CASES[name], arguments)


if __name__ == "__main__":
    main()
