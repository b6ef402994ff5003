"""Updates of an embedding model on searches and passages of uneven length, beside sentence-transformers' trainer.

Both have the same batches and dropout of 0.1, and take turns. On a CPU the model is all-MiniLM-L6-v2, in float32. On a
GPU it has that shape and random weights, so that it needs no network, and trains in bfloat16.
"""

import argparse
import contextlib
import itertools
import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from contenders import MINILM, WORDS, learner_for, prepare_trial, quiet_transformers, update_of, update_of_trainer
from turns import PROCESSES, Contender, Turn, run_rounds, timed
from watching import empty_cache

from ortsweep.data.shards.reader import Shards
from ortsweep.store.pretrained import pretrained_model, pretrained_of
from ortsweep.sweep.trial import Trial

CONTEXT, RATE, BATCHES = 256, 2e-5, 8
_LENGTHS = {"anchor": (8, 0.5), "positive": (48, 0.6)}  # the median of the words, and the spread of their logarithm
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
_SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


class Job(NamedTuple):
    pairs: int  # of an update
    at_once: int  # with fewer than all, the rival has CachedMultipleNegativesRankingLoss
    rounds: int


JOBS = {
    "cpu": {"whole": Job(16, 16, 8), "cached": Job(96, 16, 4)},
    "cuda": {"whole": Job(256, 256, 5), "cached": Job(2048, 256, 3)},
    "small": {"whole": Job(4, 4, 2), "cached": Job(8, 4, 2)},
}


def trial_for(job: Job, arguments: argparse.Namespace) -> Trial:
    is_on_gpu = arguments.device == "cuda"
    config = {"model": {"huggingface": "./model" if is_on_gpu or arguments.small else MINILM, "task": "embedding"}}
    config |= {"data": {"train": "pairs.jsonl", "context": CONTEXT, "test_fraction": 0}, "shuffle_data": False}
    config |= {"global_batch_size": job.pairs, "batch_size": job.at_once, "num_updates": 10**6}
    config |= {"training_optimizer_name": "Adam", "lr_params": {"initial_lr": RATE}, "device": arguments.device}
    return Trial.from_config(config | {"use_mixed_precision": is_on_gpu, "use_bfloat16": is_on_gpu})


def write_pairs(count: int) -> None:
    random = np.random.default_rng(0)

    def text(median: int, spread: float) -> str:
        return " ".join(random.choice(WORDS, int(np.clip(random.lognormal(np.log(median), spread), 2, CONTEXT - 2))))

    rows = ({name: text(*lengths) for name, lengths in _LENGTHS.items()} for _ in range(count))
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))


def write_random_model(sizes: dict[str, int]) -> None:
    transformers, tokens = quiet_transformers(), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.set_seed(0)
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained("model")
    transformers.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)}).save_pretrained("model")


def prepare(job: Job, arguments: argparse.Namespace) -> None:
    """Writes the files, and does what the workflow does before it trains."""
    from ortsweep.data.hub import fetch
    from ortsweep.jobs.convert import convert
    from ortsweep.jobs.guard import guard

    logging.getLogger("ortsweep.data").setLevel(logging.ERROR)  # a few searches repeat
    write_pairs(BATCHES * job.pairs)
    if arguments.small or arguments.device == "cuda":
        write_random_model(_SMALL if arguments.small else _MINILM)
    trial, threads = trial_for(job, arguments), arguments.threads
    for source in (each for each in pretrained_of(trial.settings) if not each.folder.exists()):
        fetch(source)
    if not trial.inputs.data.train.exists():
        convert(trial)
    prepare_trial(trial, {}, threads)
    if not trial.inputs.verdict.exists():
        guard(trial, threads)


def turns_of(update: Callable[[], object], arguments: argparse.Namespace) -> Callable[[], Turn]:
    """On a GPU a turn is a pass over all batches, and two passes meet every shape before any is timed."""
    if arguments.device == "cpu":
        return timed(update)
    import torch

    def all_batches() -> None:
        for _ in range(BATCHES):
            update()
        torch.cuda.synchronize()

    all_batches()
    turn = timed(all_batches)
    return lambda: (turn()[0] / BATCHES, torch.cuda.max_memory_reserved() / 2**20)


def ours(job: Job, arguments: argparse.Namespace) -> Callable[[], Turn]:
    update, numbers = update_of(learner_for(trial_for(job, arguments), arguments.threads)), itertools.count(1)
    return turns_of(lambda: update(next(numbers)), arguments)


def theirs(job: Job, arguments: argparse.Namespace) -> Callable[[], Turn]:
    import datasets
    import sentence_transformers as st
    from sentence_transformers.base.sampler import DefaultBatchSampler
    from sentence_transformers.sentence_transformer import losses

    def in_order(dataset: Any, **options: Any) -> Any:
        return DefaultBatchSampler(range(len(dataset)), **options)

    quiet_transformers()
    datasets.disable_progress_bars()
    folder = pretrained_model(trial_for(job, arguments).settings).folder
    model = st.SentenceTransformer(str(folder), device=arguments.device, model_kwargs={"use_kernels": False})
    loss = losses.MultipleNegativesRankingLoss(model)
    if job.at_once < job.pairs:
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=job.at_once)
    rows = list(map(json.loads, Path("pairs.jsonl").read_text().splitlines()))
    options = {"per_device_train_batch_size": job.pairs, "batch_sampler": in_order, "learning_rate": RATE}
    options |= {"use_cpu": True} if arguments.device == "cpu" else {"bf16": True, "dataloader_num_workers": 4}
    options |= {"dataloader_persistent_workers": arguments.device == "cuda"}
    options |= {"max_steps": 10**6, "logging_strategy": "no", "save_strategy": "no", "disable_tqdm": True}
    settings = st.SentenceTransformerTrainingArguments("rival", **options)
    trainer = st.SentenceTransformerTrainer(model, settings, datasets.Dataset.from_list(rows), loss=loss)
    return turns_of(update_of_trainer(trainer, arguments.threads), arguments)


def compare(name: str, job: Job, arguments: argparse.Namespace) -> None:
    with ProcessPoolExecutor(1, PROCESSES) as apart:  # which returns its memory
        apart.submit(prepare, job, arguments).result()
    shards = Shards(trial_for(job, arguments).inputs.data.train)
    lengths = shards.read(np.arange(len(shards)), ["attention_mask"])["attention_mask"].sum(1)
    padded = job.at_once * lengths.reshape(-1, job.at_once, 2).max(1).sum()
    print(
        f"{name}: {job.pairs} pairs an update, {job.at_once} at once. Texts of {lengths.min()} to {lengths.max()} "
        f"tokens, {lengths.sum() // BATCHES:,} an update. Dynamic padding makes {padded // BATCHES:,}."
    )
    contenders = {"ortsweep": Contender(ours, job, arguments)}
    contenders["sentence-transformers"] = rival = Contender(theirs, job, arguments)
    for each in contenders.values():
        each.await_start()
    run_rounds(list(contenders.values()), job.rounds)
    for label, each in contenders.items():
        print(f"  {label:21} {1e3 * each.seconds:7.0f} ms, {each.speed_beside(rival)}, {each.turns[-1][1]:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", nargs="+", choices=JOBS["cpu"], default=[*JOBS["cpu"]])
    parser.add_argument("--small", action="store_true", help="a tiny model, which shows only that it runs")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--keep", type=Path, help="an empty folder in which to leave the projects")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch, empty_cache():
        for name in arguments.jobs:
            (folder := Path(arguments.keep or scratch, name)).mkdir(parents=True, exist_ok=True)
            with contextlib.chdir(folder):
                compare(name, JOBS["small" if arguments.small else arguments.device][name], arguments)


if __name__ == "__main__":
    main()
