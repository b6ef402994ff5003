"""Times the updates of a language model's distillation, in ortsweep or in a plain loop of transformers and torch.

Run it in the folder of a finished sweep whose trial has Adam, no accumulation and `shuffle_data: false`.
"""

import argparse
import os
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from contenders import learner_for, quiet_transformers, update_of, update_with

from ortsweep.sweep.trial import Trial


def plain_update(trial: Trial, threads: int) -> Callable[[int], float]:
    """Each batch is cut after its longest text, and only the logits of counted labels go into the loss."""
    import torch
    from torch.nn import functional

    from ortsweep.data.shards.reader import Shards
    from ortsweep.store.pretrained import pretrained_model, pretrained_teacher

    torch.set_num_threads(threads)
    settings, load = trial.settings, quiet_transformers().AutoModelForCausalLM.from_pretrained
    student = load(pretrained_model(settings).folder, dtype=torch.float32, **settings.model.args).train()
    teacher = load(pretrained_teacher(settings).folder, dtype=torch.float32)
    shards, size = Shards(trial.inputs.data.train), settings.batch_size
    temperature, weight = (settings.loss_args.get(name, 1) for name in ("temperature", "weight"))

    def loss_at(number: int) -> Any:
        stored = shards.read(np.arange((number - 1) * size, number * size) % len(shards), shards.features)
        length = stored["attention_mask"].sum(1).max()
        batch = {name: torch.tensor(x[:, :length]).long() for name, x in stored.items()}
        counted = (labels := batch.pop("labels")) != -100
        with torch.no_grad():
            targets = (teacher(**batch, use_cache=False).logits[counted] / temperature).softmax(1)
        logits = student(**batch, use_cache=False).logits[counted]
        divergence = functional.kl_div((logits / temperature).log_softmax(1), targets, reduction="batchmean")
        return weight * temperature**2 * divergence + (1 - weight) * functional.cross_entropy(logits, labels[counted])

    return update_with(torch.optim.Adam(student.parameters(), settings.lr_params.initial_lr, fused=True), loss_at)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a trial's config.yaml")
    parser.add_argument("side", choices=["ortsweep", "pytorch"])
    parser.add_argument("--updates", type=int, default=6)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="with 1, CPU time counts")
    arguments = parser.parse_args()
    given = Trial.load(arguments.config), arguments.threads
    update = plain_update(*given) if arguments.side == "pytorch" else update_of(learner_for(*given))
    seconds, clock = [], time.process_time if arguments.threads == 1 else time.perf_counter
    for number in range(1, arguments.updates + 1):
        start = clock()
        loss = update(number)
        seconds.append(clock() - start)
        print(f"{number}: loss {loss:.5f}, {seconds[-1]:.2f} s")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{statistics.mean(seconds[1:]):.2f} s for an update after the first, and {peak:.2f} GB at most")


if __name__ == "__main__":
    main()
