"""LoRA on conversations of very uneven length, beside TRL's SFTTrainer with PEFT and dynamic padding.

Both train SmolLM2-135M-Instruct in float32, on the same batches of 8 and the same counted tokens, and neither
recomputes activations. First the whole workflow runs, for its memory. Then the two take turns, an update at a time.
"""

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from contenders import WORDS, learner_for, quiet_transformers, samples_in, update_of, update_of_trainer
from turns import Contender, Turn, run_rounds, timed
from watching import empty_cache, watched

from ortsweep import SNAKEFILE
from ortsweep.store.pretrained import pretrained_model
from ortsweep.sweep.trial import Trial

BATCH, RANK, ALPHA, RATE = 8, 16, 16, 1e-4


def config_for(updates: int) -> dict[str, Any]:
    return {
        "model": {"huggingface": "HuggingFaceTB/SmolLM2-135M-Instruct", "task": "causal_lm"},
        "data": {"train": "chats.jsonl", "context": 1024, "test_fraction": 0.02},
        "lora": {"rank": RANK, "alpha": ALPHA},
        "shuffle_data": False,
        "device": "cpu",
        "batch_size": BATCH,
        "num_updates": updates,
        "training_optimizer_name": "Adam",
        "lr_params": {"initial_lr": RATE},
    }


def write_conversations(count: int = 400) -> None:
    """Their lengths are log-normal, and two thirds of the words are answers."""
    random, lines = np.random.default_rng(0), []
    for words in random.lognormal(np.log(100), 0.9, count).clip(6, 900):
        turns = 1 + int(words // 200)
        sizes = turns * [("user", words / 3 / turns), ("assistant", 2 * words / 3 / turns)]
        messages = [{"role": role, "content": " ".join(random.choice(WORDS, int(size)))} for role, size in sizes]
        lines.append(json.dumps({"messages": messages}))
    Path("chats.jsonl").write_text("\n".join(lines))


def first_samples(trial: Trial) -> list[dict[str, list[int]]]:
    """Those that training reads."""
    return samples_in(trial.inputs.data.train, is_causal=True)[: BATCH * trial.settings.num_updates]


def ours(updates: int, threads: int) -> Callable[[], Turn]:
    update, numbers = update_of(learner_for(Trial.from_config(config_for(updates)), threads)), itertools.count(1)
    return timed(lambda: update(next(numbers)))


def theirs(updates: int, threads: int) -> Callable[[], Turn]:
    import datasets
    import peft
    import trl

    quiet_transformers()
    trial = Trial.from_config(config_for(updates))
    datasets.disable_progress_bars()
    options = {"bf16": False, "gradient_checkpointing": False, "model_init_kwargs": {"dtype": "float32"}}
    options |= {"per_device_train_batch_size": BATCH, "train_sampling_strategy": "sequential", "learning_rate": RATE}
    options |= {"max_steps": updates, "logging_strategy": "no", "save_strategy": "no", "disable_tqdm": True}
    trainer = trl.SFTTrainer(
        str(pretrained_model(trial.settings).folder),
        trl.SFTConfig("trl", use_cpu=True, **options),
        train_dataset=datasets.Dataset.from_list(first_samples(trial)),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    return timed(update_of_trainer(trainer, threads))


def run_workflow(rounds: int, threads: int) -> float:
    """Returns its peak memory in MB."""
    write_conversations()
    Path("my.yaml").write_text(yaml.safe_dump(config_for(rounds + 1)))
    command = [sys.executable, "-m", "snakemake", "-s", str(SNAKEFILE), "--configfile", "my.yaml"]
    (watch := watched([*command, "--cores", str(threads)], Path("snakemake.log"))).print()
    return watch.whole.peak_mb


def take_turns(rounds: int, threads: int) -> float:
    """Returns TRL's peak memory in MB."""
    samples = first_samples(Trial.from_config(config_for(rounds + 1)))[BATCH:]  # the first update warms up
    sizes = np.array([len(each["input_ids"]) for each in samples]).reshape(rounds, BATCH)
    counted = sum(label != -100 for each in samples for label in each["labels"])
    print(
        f"  Conversations of {sizes.min()} to {sizes.max()} tokens, {np.median(sizes):.0f} in the median: "
        f"{sizes.sum():,} tokens, of which {counted:,} count. Dynamic padding makes {BATCH * sizes.max(1).sum():,}."
    )
    contenders = {}
    for label, make in [("ortsweep", ours), ("TRL", theirs)]:
        contenders[label] = Contender(make, rounds + 1, threads)
        contenders[label].await_start()
    run_rounds(list(contenders.values()), rounds)
    for label, each in contenders.items():
        speed, ratio = counted / sum(seconds for seconds, _ in each.turns), each.speed_beside(contenders["TRL"])
        print(f"  {label:8} {speed:5.0f} counted tokens a second, {ratio} TRL, {each.turns[-1][1]:.0f} MB")
    return contenders["TRL"].turns[-1][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="in a fifth, the two need over 20 GB")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--keep", type=Path, help="an empty folder in which to leave the project")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(arguments.keep or scratch), empty_cache():
        peak_mb = run_workflow(arguments.rounds, arguments.threads)
        share = peak_mb / take_turns(arguments.rounds, arguments.threads)
        print(f"  The whole workflow takes {share:.0%} of TRL's memory.")


if __name__ == "__main__":
    main()
