"""What eight times the experts cost on a CPU, when each token still picks as many, of the same size.

The model is Qwen3-30B-A3B at a quarter of its width, with two layers, random weights and a small vocabulary, so that
most of its work is in the experts. An update is in float32, with Adam. The two sizes take turns.
"""

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from contenders import learner_for, quiet_transformers, update_of
from turns import Contender, Turn, run_rounds
from watching import status_mb

FEW, MANY, PICKS, LENGTH, VOCABULARY = 16, 128, 8, 512, 1024
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SETTINGS: dict[str, dict[str, Any]] = {
    "lora": {"lora": {"rank": 16, "targets": ATTENTION}},
    "lora-experts": {"lora": {"rank": 16, "targets": [*ATTENTION, "experts"]}},
    "full": {},
}


def trial_for(experts: int, setting: str, executor: str, texts: int) -> Any:
    from ortsweep.sweep.trial import Trial

    config = {"model": {"huggingface": f"experts{experts}", "task": "causal_lm"}, "train_data_dir": "train"}
    config |= {"batch_size": texts, "num_updates": 10**6, "device": "cpu", "executor": executor}
    config |= {"training_optimizer_name": "Adam", "lr_params": {"initial_lr": 1e-5}}
    return Trial.from_config(config | SETTINGS[setting])


def write_models_and_data() -> None:
    import torch

    from ortsweep.data.shards.pb import ShardWriter

    transformers = quiet_transformers()
    sizes = {"hidden_size": 512, "moe_intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128, "num_experts_per_tok": PICKS}
    for experts in (FEW, MANY):
        torch.manual_seed(0)
        config = transformers.Qwen3MoeConfig(**sizes, num_experts=experts, norm_topk_prob=True)
        transformers.Qwen3MoeForCausalLM(config).save_pretrained(f"experts{experts}")
    tokens, labels = np.random.default_rng(0).integers(0, VOCABULARY, (2, 256, LENGTH))
    ShardWriter(Path("train")).write({"input_ids": tokens, "labels": labels})


def prepare(trial: Any) -> None:
    from ortsweep.ir.program import EVAL_MODEL
    from ortsweep.jobs.compile import build_artifacts
    from ortsweep.jobs.export import export

    if not trial.inputs.model.exists():
        export(trial)
    if not (trial.inputs.artifacts / EVAL_MODEL).exists():
        build_artifacts(trial)


def contender(threads: int, *case: Any) -> Callable[[], Turn]:
    update, numbers = update_of(learner_for(trial_for(*case), threads)), itertools.count(1)

    def turn() -> Turn:
        start = time.perf_counter()
        update(next(numbers))
        seconds = time.perf_counter() - start
        time.sleep(0.05)  # lets this process's threads stop spinning
        return seconds, status_mb("VmHWM")

    turn()
    return turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=[*SETTINGS])
    parser.add_argument("--executors", nargs="+", default=["onnxruntime", "torch"])
    parser.add_argument("--texts", type=int, default=8, help=f"of {LENGTH} tokens, in an update")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the project, or to find it")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(arguments.keep or scratch):
        if not Path("train").exists():
            write_models_and_data()
        print(f"{FEW} and {MANY} experts, {PICKS} for each of {arguments.texts * LENGTH:,} tokens")
        for setting, executor in itertools.product(arguments.settings, arguments.executors):
            cases = [(experts, setting, executor, arguments.texts) for experts in (FEW, MANY)]
            for case in cases:
                prepare(trial_for(*case))
            few, many = both = [Contender(contender, arguments.threads, *case) for case in cases]
            for each in both:
                each.await_start()
            run_rounds(both, arguments.rounds)
            if arguments.rounds > 1:
                figures = [f"{1000 * each.seconds:5,.0f} ms in {each.turns[-1][1]:5,.0f} MB" for each in both]
                print(f"  {setting:12} {executor:11} {' and '.join(figures)}: {few.speed_beside(many)} the time")


if __name__ == "__main__":
    main()
