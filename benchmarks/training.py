"""Times a whole update (batch, forward, backward, clip, Adam) in ortsweep and in PyTorch, on the same model.

Each contender has a process of its own, for its memory and its thread pools. They take turns, so that all meet the
same noise, and each ratio is the median of the ratios within a round.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# For each model: its settings, a sample's shape, the classes or tokens, and the batch size.
MODELS: dict[str, tuple[dict[str, Any], tuple[int, ...], int, int]] = {
    "mlp": ({"factory": "ortsweep.models.mlp:mlp", "args": {"hidden": [512, 512]}}, (784,), 10, 64),
    "cnn": ({"factory": "ortsweep.models.cnn:cnn", "args": {"channels": [32, 64]}}, (1, 28, 28), 10, 64),
    "gpt": ({"factory": "ortsweep.models.gpt:gpt"}, (64,), 65, 12),
    "minilm": ({"factory": f"{Path(__file__).resolve()}:minilm"}, (64,), 2, 16),
}
CONTENDERS = ("ortsweep", "portable", "eager", "compiled")
SAMPLES, RATE, DECAY = 1024, 1e-4, 0.1


def minilm(num_outputs: int, attention: str = "eager") -> Any:
    import transformers

    from ortsweep.graph.huggingface import Logits

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    return Logits(load(MINILM, num_labels=num_outputs, attn_implementation=attention), set())


def samples_for(name: str) -> dict[str, np.ndarray]:
    _, shape, choices, _ = MODELS[name]
    random = np.random.default_rng(0)
    labels = random.integers(0, choices, (SAMPLES, *shape) if name == "gpt" else SAMPLES)
    if name in ("mlp", "cnn"):
        return {"input": random.standard_normal((SAMPLES, *shape), np.float32), "labels": labels}
    tokens = {"input_ids": random.integers(1, choices if name == "gpt" else 30000, (SAMPLES, *shape))}
    mask = np.arange(shape[0]) < random.integers(shape[0] // 2, shape[0] + 1, (SAMPLES, 1))
    return tokens | ({"attention_mask": mask.astype(np.int64)} if name == "minilm" else {}) | {"labels": labels}


def trial_for(name: str) -> Any:
    from ortsweep.config.trial import Trial

    model, _, _, batch_size = MODELS[name]
    optimizer = {"training_optimizer_name": "Adam", "optimizer": {"lambda": DECAY}, "lr_params": {"initial_lr": RATE}}
    return Trial.from_config(
        {"model": model, "train_data_dir": name, "batch_size": batch_size, "num_updates": 10**6, "device": "cpu"}
        | optimizer
    )


def prepare(name: str, threads: int) -> None:
    from ortsweep.data.pb import ShardWriter
    from ortsweep.graph.artifacts import build_artifacts
    from ortsweep.graph.export import export

    if not Path(name).exists():
        ShardWriter(Path(name)).write(samples_for(name))
    export(trial_for(name))
    build_artifacts(trial_for(name), threads)


def ortsweep_update(name: str, contender: str, threads: int) -> Callable[[int], object]:
    from ortsweep.graph.program import Program
    from ortsweep.training.learner import Learner
    from ortsweep.training.performance import Performance

    trial = trial_for(name)
    program = Program.load(trial.artifacts_folder)
    if contender == "portable":
        program.stages[0].graphs.pop("native")
    learner = Learner(trial, program, threads, Performance())
    return lambda update: (learner.compute_gradients(update), learner.apply_gradients(update))


def pytorch_module(name: str) -> Any:
    """With PyTorch's fused attention, which its users would not do without."""
    import torch

    from ortsweep.models import cnn, gpt, mlp, transformer

    def attention(self: Any, x: torch.Tensor, mask: object) -> torch.Tensor:
        heads = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.output(mixed.transpose(1, 2).flatten(2))

    transformer.Attention.forward = attention
    model, shape, choices, _ = MODELS[name]
    if name == "minilm":
        return minilm(choices, "sdpa")
    return {"mlp": mlp.mlp, "cnn": cnn.cnn, "gpt": gpt.gpt}[name](shape, choices, **model.get("args", {}))


def pytorch_update(name: str, contender: str, threads: int) -> Callable[[int], object]:
    import torch

    module = pytorch_module(name).train()
    weights = list(module.parameters())
    groups = [
        {"params": [w for w in weights if (w.ndim > 1) == decays], "weight_decay": DECAY * decays} for decays in (0, 1)
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE, fused=True)
    *inputs, labels = map(torch.from_numpy, samples_for(name).values())

    def loss_of(inputs: list[torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(module(*inputs).flatten(0, -2), labels.flatten())

    forward = torch.compile(loss_of) if contender == "compiled" else loss_of

    def update(_: int) -> float:
        rows = torch.randint(SAMPLES, (MODELS[name][3],))
        loss = forward([each[rows] for each in inputs], labels[rows])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        return loss.item()

    return update


def peak_memory_mb() -> float:
    # Unlike getrusage's figure, this one does not count the parent's memory.
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024


def work(name: str, contender: str, threads: int, seconds: float, parent: Connection) -> None:
    import torch

    torch.set_num_threads(threads)
    update = (pytorch_update if contender in ("eager", "compiled") else ortsweep_update)(name, contender, threads)
    for number in range(1, 4):
        update(number)
    parent.send(None)
    while parent.recv():
        times: list[float] = []
        while len(times) < 3 or sum(times) < seconds:
            number, start = number + 1, time.perf_counter()
            update(number)
            times.append(time.perf_counter() - start)
        time.sleep(0.05)  # lets this process's threads stop spinning
        parent.send((statistics.median(times), peak_memory_mb()))


def compare(name: str, arguments: argparse.Namespace) -> None:
    processes = multiprocessing.get_context("spawn")
    if not (trial_for(name).artifacts_folder / "program.json").exists():
        with processes.Pool(1) as pool:
            pool.apply(prepare, (name, arguments.threads))
    workers = {}
    for contender in arguments.contenders:
        workers[contender], theirs = processes.Pipe()
        processes.Process(target=work, args=(name, contender, arguments.threads, arguments.seconds, theirs)).start()
        theirs.close()
        workers[contender].recv()

    def turn(worker: Connection) -> tuple[float, float]:
        worker.send(True)
        return worker.recv()

    rounds = [{contender: turn(worker) for contender, worker in workers.items()} for _ in range(arguments.rounds)]
    for worker in workers.values():
        worker.send(False)
    medians = {contender: statistics.median(each[contender][0] for each in rounds) for contender in workers}
    baseline = min((each for each in ("eager", "compiled") if each in medians), key=medians.__getitem__)
    for contender in workers:
        low, middle, high = statistics.quantiles([each[baseline][0] / each[contender][0] for each in rounds])
        print(
            f"{name:7} {contender:9} {1e3 * medians[contender]:8.2f} ms  {rounds[-1][contender][1]:5.0f} MB  "
            f"{middle:.2f}x {baseline} (quartiles {low:.2f} to {high:.2f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.3, help="of one turn")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the artifacts for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(arguments.keep or scratch):
        for name in arguments.models:
            compare(name, arguments)


if __name__ == "__main__":
    main()
