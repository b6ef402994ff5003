"""Counts what an update of each of the GPU's jobs asks of the device, with default settings. It needs no GPU.

The updates run on fake CUDA tensors. Each figure is the mean over the job's batches, once all their shapes are known.
"""

import argparse
import contextlib
import importlib
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from contenders import learner_for, update_of
from gpu_jobs import IGNORED, JOBS, Job, batches_of, prepare

MOST_REGIONS, MOST_OTHER_CALLS = 16, 20
PRODUCTS_OVER_NEEDED, BYTES_OVER_NEEDED = 1.1, 1.5
NARROW, WIDE = 2, 4  # bytes


class Needed(NamedTuple):
    """What an update cannot do without, by arithmetic on the model's sizes. docs/benchmarks.md explains it."""

    operations: float
    bytes: float


def needed(job: Job, tokens: float, counted: float) -> Needed:
    config = job.config
    width, layers, words = config.hidden_size, config.num_hidden_layers, config.vocab_size
    is_gated = config.model_type not in ("gpt2", "bert")
    head = getattr(config, "head_dim", None) or width // config.num_attention_heads
    queries = head * config.num_attention_heads
    keys = head * getattr(config, "num_key_value_heads", config.num_attention_heads)
    picks, experts = getattr(config, "num_experts_per_tok", 1), getattr(config, "num_experts", 1)
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", 4 * width)

    of_attention = [(width, queries), (width, keys), (width, keys), (queries, width)]
    of_mlp = [(width, inner)] * (1 + is_gated) + [(inner, width)]
    for_a_token = of_attention + of_mlp * picks + [(width, experts)] * (experts > 1)
    in_all = of_attention + of_mlp * experts
    used, stored = (layers * sum(a * b for a, b in each) for each in (for_a_token, in_all))
    rank = job.lora["rank"] if job.lora else 0
    adapters, all_adapters = (layers * rank * sum(map(sum, each)) for each in (for_a_token, in_all))
    last = words * width + width**2 * (job.task == "masked_lm")
    # Two operations for each weight forwards, two backwards, and two for its own gradient if it trains.
    operations = (4 if rank else 6) * (tokens * used + counted * last) + 6 * tokens * adapters

    # The sums along the residual connections are float32, and a norm has one forwards and one backwards.
    norms = 2 * width * ((2 * WIDE + 2 * NARROW) + (3 * WIDE + 2 * NARROW))
    attention = NARROW * (6 * queries + 6 * keys)
    rotation = NARROW * 4 * (queries + keys) * is_gated
    activation = NARROW * picks * inner * (8 if is_gated else 5)
    routing = NARROW * width * (5 * picks + 4) * (experts > 1)
    moved = tokens * layers * (norms + attention + rotation + activation + routing) + counted * words * 2 * NARROW
    trained = all_adapters or stored + words * width * (1 if config.tie_word_embeddings else 2)
    moved += trained * (WIDE * (11 if job.optimizer == "Lamb" else 8) + NARROW)
    moved += 2 * stored * {None: 0, "nf4": 9 / 16 + NARROW, "fp8": 1}[job.quantization]
    return Needed(operations, moved)


def count(job: Job, settings: dict[str, Any], details: bool) -> list[str]:
    """Prints the job's table, and returns the targets that it misses."""
    from support.fake_gpu import PRODUCTS, FakeGpu

    trial, texts = prepare(job, hollow=True, **settings), [text for batch in batches_of(job) for text in batch]
    with FakeGpu().present() as gpu:
        update = update_of(learner_for(trial, 1))
        for number in range(1, 2 * job.batches + 2):  # a larger batch has all smaller ones recorded again
            update(number)
        recorded = gpu.recorded
        gpu.start_counting()
        for number in range(2, job.batches + 2):
            update(number)
    tokens = job.batch_size * statistics.mean(len(each.ids) for each in texts)
    counted = job.batch_size * statistics.mean(int((each.labels != IGNORED).sum()) for each in texts)
    work, least, each = gpu.work, needed(job, tokens, counted), 1 / job.batches
    operations, thin = each * work.operations.total(), each * sum(work.bytes[name] for name in PRODUCTS)
    moved = each * work.bytes.total() - thin
    graphs = each * work.from_host["graph"]
    others = each * work.from_host.total() - graphs
    kernels = sorted(name.strip("_") for name in work.kernels if "attention" in name and "backward" not in name)

    print(f"\n{job.name}: {tokens:,.0f} tokens in an update, of which {counted:,.0f} count\n")
    print("| | Counted | Needed | Ratio |\n|---|---|---|---|")
    for label, found, bound in [
        ("Matrix products, TFLOP", operations / 1e12, least.operations / 1e12),
        ("Moved by all other operators, GB", moved / 1e9, least.bytes / 1e9),
    ]:
        print(f"| {label} | {found:.1f} | {bound:.1f} | {found / bound:.2f} |")
    print(f"| Moved by thin products, GB | {thin / 1e9:.1f} | | |")
    print(f"| Calls from the host | {graphs:.0f} graph, {others:.0f} others | 1 graph | |")
    print(f"| Kernels, if each of torch's operators has one | {each * work.kernels.total():,.0f} | | |")
    print(f"| Attention | {', '.join(kernels) or 'in chunks'} | | |")
    print(f"| Regions compiled | {len(gpu.regions)} | | |")
    print(f"| Graphs recorded in {2 * job.batches} updates | {recorded} | | |", flush=True)
    for name, total in work.bytes.most_common() if details else ():
        print(f"{each * total / 1e9:8.2f} GB {each * work.kernels[name]:6.0f} x {name}")
    holds = {
        "products": operations <= PRODUCTS_OVER_NEEDED * least.operations,
        "bytes": moved <= BYTES_OVER_NEEDED * least.bytes,
        "calls": graphs == 1 and others <= MOST_OTHER_CALLS,
        "attention": kernels
        in (["flash_attention_forward"], ["scaled_dot_product_flash_attention"], ["attention_forward"]),
        "regions": 0 < len(gpu.regions) <= MOST_REGIONS and not any(x.unfused_runs for x in gpu.regions.values()),
    }
    return [f"{job.name} ({name})" for name, is_met in holds.items() if not is_met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--settings", type=yaml.safe_load, default={}, help="further keys of the config, as YAML")
    parser.add_argument("--details", action="store_true", help="list the bytes and the calls of each operator")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the artifacts for the next run")
    arguments = parser.parse_args()
    importlib.import_module("ortsweep.runtime")  # before torch, as in a training job
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(arguments.keep or scratch):
        missed = [each for name in arguments.jobs for each in count(JOBS[name], arguments.settings, arguments.details)]
    if missed:
        sys.exit(f"\nThese miss their targets: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
