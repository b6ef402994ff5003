"""The sweeps that are timed from the command to the winner: their files and their configs.

Those for a CPU have pretrained models and texts. Those for a GPU have random weights and ready shards, so that they
need no network.
"""

import csv
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gpu_jobs
import numpy as np
from contenders import DECAY, MINILM, SMOLLM2, WORDS, quiet_transformers

from ortsweep.data.shards.pb import ShardWriter

HELD_OUT_BATCHES = 4
_MEDIAN_WORDS, _SPREAD = 24, 0.9  # of a text, whose length is log-normal
_ON_A_GPU = {"device": "cuda", "use_mixed_precision": True, "use_bfloat16": True}


@dataclass(frozen=True)
class Sweep:
    name: str
    write: Callable[["Sweep"], dict[str, Any]]  # writes its files into the current folder, and returns their keys
    trials: int
    rates: tuple[float, float]
    batch_size: int
    device: str = "cpu"
    updates: int = 40
    is_small: bool = False
    betas: tuple[float, ...] = ()  # of DPO. The trials are divided among them

    def config(self) -> dict[str, Any]:
        rates = [float(f"{rate:.3g}") for rate in np.geomspace(*self.rates, self.trials // max(1, len(self.betas)))]
        grid = {"lr_params.initial_lr": rates} | ({"loss_args.beta": list(self.betas)} if self.betas else {})
        config = {"global_batch_size": self.batch_size, "num_updates": self.updates, "shuffle_data": False}
        config |= {"training_optimizer_name": "Adam", "optimizer": {"lambda": DECAY}}
        config |= _ON_A_GPU if self.device == "cuda" else {"device": "cpu"}
        return self.write(self) | config | {"sweep": {"grid": grid}}

    @property
    def counts(self) -> dict[str, int]:
        """Each sample is read once."""
        return {"train": self.updates * self.batch_size, "test": HELD_OUT_BATCHES * self.batch_size}

    def shrunk(self) -> "Sweep":
        """Returns a tiny sweep of the same kind, which shows only that it runs."""
        return replace(self, trials=2, updates=5, batch_size=2, is_small=True)


def _lengths(random: np.random.Generator, count: int) -> np.ndarray:
    return random.lognormal(np.log(_MEDIAN_WORDS), _SPREAD, count).clip(3, 400).astype(int)


def _conversations(sweep: Sweep) -> dict[str, Any]:
    """Two thirds of the words are answers."""
    random = np.random.default_rng(0)
    for part, count in sweep.counts.items():
        with Path(f"{part}.jsonl").open("w") as stream:
            for words in _lengths(random, count):
                sizes = {"user": words // 3, "assistant": words - words // 3}
                turns = [{"role": role, "content": " ".join(random.choice(WORDS, n))} for role, n in sizes.items()]
                print(json.dumps({"messages": turns}), file=stream)
    data = {"train": "train.jsonl", "test": "test.jsonl", "context": 512}
    return {"model": SMOLLM2, "data": data, "lora": gpu_jobs.LORA}


def _preferences(sweep: Sweep) -> dict[str, Any]:
    """The prompt and each answer have lengths of their own. Only rejected answers have the first word."""
    random = np.random.default_rng(0)
    for part, count in sweep.counts.items():
        with Path(f"{part}.jsonl").open("w") as stream:
            for prompt, chosen, rejected in _lengths(random, 3 * count).reshape(-1, 3):
                turns = {"prompt": ("user", WORDS, prompt // 2), "chosen": ("assistant", WORDS[1:], chosen)}
                turns["rejected"] = "assistant", WORDS, rejected
                row = {
                    name: [{"role": role, "content": " ".join(random.choice(words, length))}]
                    for name, (role, words, length) in turns.items()
                }
                print(json.dumps(row), file=stream)
    data = {"train": "train.jsonl", "test": "test.jsonl", "context": 1024}
    return {"model": SMOLLM2, "data": data, "lora": gpu_jobs.LORA, "loss": "dpo"}


def _labelled_texts(sweep: Sweep) -> dict[str, Any]:
    """Each class lacks one of the words."""
    random = np.random.default_rng(0)
    for part, count in sweep.counts.items():
        with Path(f"{part}.csv").open("w", newline="") as stream:
            (writer := csv.writer(stream)).writerow(["text", "label"])
            for number, words in enumerate(_lengths(random, count)):
                label = ("river", "stone")[number % 2]
                writer.writerow([" ".join(random.choice([x for x in WORDS if x != label], words)), label])
    data = {"train": "train.csv", "test": "test.csv", "context": 512}
    return {"model": {"huggingface": MINILM, "task": "sequence_classification"}, "data": data}


def _shards(sweep: Sweep, samples: Callable[[np.random.Generator, int], dict[str, np.ndarray]]) -> dict[str, Any]:
    random = np.random.default_rng(0)
    for part, count in sweep.counts.items():
        ShardWriter(Path(part)).write(samples(random, count))
    return {"train_data_dir": "train", "test_data_dir": "test"}


def _pairs(job: gpu_jobs.Job, random: np.random.Generator, count: int) -> list[gpu_jobs.Text]:
    """The first third of the shorter of two texts is their prompt."""
    texts, pairs = job.texts(job, random, 2 * count), []
    for (chosen, _), (rejected, _) in zip(texts[::2], texts[1::2], strict=True):
        prompt = chosen[: min(len(chosen), len(rejected)) // 3]
        for answer in (chosen[len(prompt) :], rejected[len(prompt) :]):
            labels = [*[gpu_jobs.IGNORED] * (len(prompt) - 1), *answer, gpu_jobs.IGNORED]
            pairs.append(gpu_jobs.Text(np.append(prompt, answer), np.array(labels)))
    return pairs


def _llama(sweep: Sweep) -> dict[str, Any]:
    job = gpu_jobs.JOBS["1b-lora"].shrunk() if sweep.is_small else gpu_jobs.JOBS["1b-lora"]
    model = {"huggingface": f"./{gpu_jobs.model_folder(job)}", "task": job.task}
    texts, loss = (_pairs, "dpo") if sweep.betas else (job.texts, "cross_entropy")
    shards = _shards(sweep, lambda random, count: gpu_jobs.padded(job, texts(job, random, count)))
    return {"model": model, "lora": job.lora, "loss": loss} | shards


def _random_model(auto_class: str, task: str, architecture: dict[str, Any]) -> dict[str, Any]:
    transformers = quiet_transformers()
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(**architecture)
    getattr(transformers, auto_class).from_config(config).save_pretrained("model")
    return {"model": {"huggingface": "./model", "task": task}}


def _bert(sweep: Sweep) -> dict[str, Any]:
    job = gpu_jobs.JOBS["bert"].shrunk() if sweep.is_small else replace(gpu_jobs.JOBS["bert"], context=512)

    def samples(random: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        is_real = np.arange(job.context) < _lengths(random, count)[:, None]
        labels, half = np.arange(count) % 2, job.architecture["vocab_size"] // 2
        ids = random.integers(1, half, is_real.shape) + half * labels[:, None]
        return {"input_ids": ids * is_real, "attention_mask": is_real.astype(np.int64), "labels": labels}

    model = _random_model("AutoModelForSequenceClassification", "sequence_classification", job.architecture)
    return model | _shards(sweep, samples)


def _vit(sweep: Sweep) -> dict[str, Any]:
    width, layers = (48, 1) if sweep.is_small else (192, 6)
    architecture = {"model_type": "vit", "image_size": 32, "patch_size": 4, "num_labels": 10}
    architecture |= {"hidden_size": width, "intermediate_size": 4 * width}
    architecture |= {"num_hidden_layers": layers, "num_attention_heads": 3}

    def samples(random: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        labels, noise = np.arange(count) % 10, random.standard_normal((count, 3, 32, 32), np.float32)
        return {
            "pixel_values": noise + np.float32(0.1) * labels.astype(np.float32).reshape(-1, 1, 1, 1),
            "labels": labels,
        }

    model = _random_model("AutoModelForImageClassification", "image_classification", architecture)
    return model | _shards(sweep, samples)


_on_a_gpu = partial(Sweep, device="cuda")
SWEEPS = {
    sweep.name: sweep
    for sweep in (
        Sweep("smollm2", _conversations, 8, (3e-5, 2e-3), 4),
        Sweep("dpo", _preferences, 4, (2e-5, 2e-4), 4, updates=16, betas=(0.1, 0.3)),
        Sweep("minilm", _labelled_texts, 16, (5e-6, 3e-4), 8),
        _on_a_gpu("llama", _llama, 8, (3e-5, 2e-3), 8),
        _on_a_gpu("llama-dpo", _llama, 4, (2e-5, 2e-4), 4, betas=(0.1, 0.3)),
        _on_a_gpu("bert", _bert, 16, (5e-6, 1e-4), 16, updates=200),
        _on_a_gpu("vit", _vit, 32, (1e-5, 1e-3), 64, updates=200),
    )
}
