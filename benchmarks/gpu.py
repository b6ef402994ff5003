"""Times whole updates of GPT-2 small and BERT-base in bfloat16, in ortsweep and in PyTorch. It needs no network.

The weights are random. An update is the batch, both passes, clipping, the optimizer, and reading the loss. PyTorch has
autocast, SDPA and fused AdamW. Contenders take turns, and a ratio is the median of the ratios within a round.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from contenders import DECAY, RATE, adamw_update, learner_for, prepare_trial, update_of
from filelock import FileLock
from turns import PROCESSES, Contender, Turn, run_rounds

OURS = {
    "ortsweep": {"deterministic": False},
    "ortsweep, torch_compile": {"deterministic": False, "torch_compile": True},
    "ortsweep, deterministic": {},
}
# The third has its vocabulary rounded up to a multiple of 64, as those who know of cuBLAS's slow kernels do by hand.
THEIRS = ("PyTorch", "PyTorch, compiled", "PyTorch, padded")
MODELS = {"gpt2": (1024, 16, "Adam"), "bert": (128, 128, "Lamb")}  # tokens in a sample, samples in a batch, optimizer
SMALL = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 99}
# Dense bfloat16, from NVIDIA's data sheets.
PEAK_TFLOPS = {"H100 80GB HBM3": 989, "H200": 989, "H100 PCIe": 756, "A100": 312}
BATCHES = 8


def sizes(name: str, small: bool) -> tuple[int, int]:
    return (16, 2) if small else MODELS[name][:2]


def config_of(name: str, small: bool) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    common = {"use_cache": False, **(SMALL if small else {})}
    if name == "bert":
        return transformers.BertConfig(**common)
    # No dropout, as in pretraining, and the GELU that PyTorch has one kernel for.
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return transformers.GPT2Config(activation_function="gelu_pytorch_tanh", **no_dropout, **common)


def transformer(name: str, small: bool, attention: str, padded: bool = False) -> Any:
    import transformers

    head = transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    config = config_of(name, small)
    config.vocab_size += -config.vocab_size % 64 * padded
    return head.from_config(config, attn_implementation=attention)


def factory(name: str, small: bool) -> Any:
    from ortsweep.capture.huggingface import Logits

    return Logits(transformer(name, small, "eager"), set())


def samples_for(name: str, small: bool) -> dict[str, np.ndarray]:
    length, batch_size = sizes(name, small)
    random, shape = np.random.default_rng(0), (BATCHES * batch_size, length)
    tokens, labels = random.integers(1, config_of(name, small).vocab_size, (2, *shape))
    if name == "gpt2":
        return {"input_ids": tokens, "labels": labels}
    mask = np.arange(length) < random.integers(length // 2, length + 1, (shape[0], 1))
    is_predicted = mask & (random.random(shape) < 0.15)
    is_predicted[:, 0] |= ~is_predicted.any(1)  # a batch without labels has no loss
    return {
        "input_ids": tokens,
        "attention_mask": mask.astype(np.int64),
        "labels": np.where(is_predicted, labels, -100),
    }


def flops_for_a_token(name: str, small: bool) -> float:
    """Of both passes' matrix products, with all of attention's scores, as PaLM's utilization counts them."""
    config, length = config_of(name, small), sizes(name, small)[0]
    width, hidden = config.hidden_size, getattr(config, "intermediate_size", 4 * config.hidden_size)
    layer = 4 * width**2 + 2 * width * hidden + 2 * length * width
    return 6.0 * (config.num_hidden_layers * layer + width * config.vocab_size + (name == "bert") * width**2)


def trial_for(name: str, arguments: argparse.Namespace, **settings: Any) -> Any:
    from ortsweep.sweep.trial import Trial

    model = {"factory": f"{Path(__file__).resolve()}:factory", "args": {"name": name, "small": arguments.small}}
    config = {
        "model": model,
        "train_data_dir": name,
        "batch_size": sizes(name, arguments.small)[1],
        "num_updates": 10**6,
    }
    config |= {
        "training_optimizer_name": MODELS[name][2],
        "optimizer": {"lambda": DECAY},
        "lr_params": {"initial_lr": RATE},
    }
    config |= {"use_mixed_precision": True, "use_bfloat16": True, "executor": "torch", "device": arguments.device}
    return Trial.from_config(config | settings)


def prepare(name: str, arguments: argparse.Namespace) -> None:
    prepare_trial(trial_for(name, arguments), samples_for(name, arguments.small), arguments.threads)


def pytorch_update(name: str, arguments: argparse.Namespace, contender: str) -> Callable[[int], object]:
    import torch

    device = torch.device(arguments.device)
    module = transformer(name, arguments.small, "sdpa", "padded" in contender).to(device).train()
    samples = {key: torch.from_numpy(values) for key, values in samples_for(name, arguments.small).items()}
    samples = {
        key: (each.pin_memory() if device.type == "cuda" else each).chunk(BATCHES) for key, each in samples.items()
    }

    def loss_of(labels: torch.Tensor, **inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            return torch.nn.functional.cross_entropy(module(**inputs).logits.flatten(0, 1), labels.flatten())

    forward = torch.compile(loss_of) if "compiled" in contender else loss_of
    return adamw_update(
        module,
        lambda number: forward(
            **{key: each[number % BATCHES].to(device, non_blocking=True) for key, each in samples.items()}
        ),
    )


def make(name: str, contender: str, arguments: argparse.Namespace) -> Callable[[], Turn]:
    import torch

    torch.set_num_threads(1 if arguments.device == "cuda" else arguments.threads)
    if contender in THEIRS:
        update, release = pytorch_update(name, arguments, contender), lambda: None
    else:
        learner = learner_for(trial_for(name, arguments, **OURS[contender]), torch.get_num_threads())
        update, release = update_of(learner), learner.runner.executor.release_memory
    numbers = itertools.count(1)

    def turn() -> Turn:
        times = []
        for number in itertools.islice(numbers, 2 + arguments.updates):
            start = time.perf_counter()
            loss = update(number)
            times.append(time.perf_counter() - start)
            assert np.isfinite(loss), f"{contender} diverged"
        peak = torch.cuda.max_memory_reserved() / 2**20
        release()  # so that the next contender has the GPU to itself
        if arguments.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        return statistics.median(times[2:]), peak

    # All at once would not fit in the GPU. Those that compile take minutes, and use it for little of that.
    is_alone = "compile" not in contender or not arguments.has_room
    with FileLock("warm-up.lock") if is_alone else contextlib.nullcontext():
        update(next(numbers))
        turn()
    return turn


def report(name: str, contenders: dict[str, Contender], arguments: argparse.Namespace) -> None:
    length, batch_size = sizes(name, arguments.small)
    print(f"\n{name}, {batch_size} x {length} tokens\n")
    rivals = [rival for rival in THEIRS if rival in contenders]
    print("| | ms | Tokens a second | Model FLOP utilization | Peak MB |", *(f"Beside {rival} |" for rival in rivals))
    print("|---" * (5 + len(rivals)) + "|")
    for label, each in contenders.items():
        rate = length * batch_size / each.seconds
        tflops = rate * flops_for_a_token(name, arguments.small) / 1e12
        utilization = f"{tflops / arguments.peak_tflops:.1%}" if arguments.peak_tflops else f"{tflops:.3g} TFLOP/s"
        memory = f"{each.turns[-1][1]:,.0f}" if arguments.device == "cuda" else ""
        ratios = (f"{each.speed_beside(contenders[rival])} |" for rival in rivals)
        print(f"| {label} | {1e3 * each.seconds:.1f} | {rate:,.0f} | {utilization} | {memory} |", *ratios, flush=True)


def start_preparing(models: list[str], arguments: argparse.Namespace) -> dict[str, Any]:
    preparations = {name: PROCESSES.Process(target=prepare, args=(name, arguments)) for name in models}
    for preparation in preparations.values():
        preparation.start()
    return preparations


def prepare_all(models: list[str], arguments: argparse.Namespace) -> list[str]:
    """Returns the models whose artifacts could not be built."""
    preparations = start_preparing(models, arguments)
    for preparation in preparations.values():
        preparation.join()
    return [name for name, preparation in preparations.items() if preparation.exitcode]


def compare(models: list[str], arguments: argparse.Namespace) -> list[str]:
    """All contenders get ready side by side, which takes minutes, and then run alone. Returns those that failed."""
    preparations = start_preparing(models, arguments)
    theirs = [each for each in arguments.contenders if each in THEIRS]
    started = {name: {each: Contender(make, name, each, arguments) for each in theirs} for name in models}
    for name, preparation in reversed(preparations.items()):
        preparation.join()
        started[name] |= {each: Contender(make, name, each, arguments) for each in arguments.contenders if each in OURS}
    failed = []
    for name, contenders in started.items():
        for label in list(contenders):
            try:
                contenders[label].await_start()
            except EOFError:
                failed.append(f"{label} on {name}")
                del contenders[label]
    for name, contenders in started.items():
        run_rounds(list(contenders.values()), arguments.rounds)
        report(name, contenders, arguments)
    return failed


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=[*OURS, *THEIRS], default=[*OURS, *THEIRS])
    parser.add_argument("--small", action="store_true", help="tiny models, which show only that it runs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--updates", type=int, default=5, help="that are timed in one turn")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--peak-tflops", type=float, help="of the GPU in dense bfloat16; known for A100, H100 and H200")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the artifacts for the next run")
    parser.add_argument("--only-prepare", action="store_true", help="build the artifacts in --keep, and time nothing")
    arguments = parser.parse_args()
    if arguments.only_prepare and not arguments.keep:
        parser.error("--only-prepare needs --keep.")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device.")
    card = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    arguments.peak_tflops = arguments.peak_tflops or next(
        (peak for key, peak in PEAK_TFLOPS.items() if key in card), None
    )
    arguments.has_room = arguments.device == "cpu" or torch.cuda.get_device_properties().total_memory > 75 * 2**30
    print(f"{card}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(arguments.keep or scratch):
        groups = [arguments.models] if arguments.has_room else [[name] for name in arguments.models]
        task = prepare_all if arguments.only_prepare else compare
        if failed := [each for models in groups for each in task(models, arguments)]:
            sys.exit(f"These failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
