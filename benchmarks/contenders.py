"""The benchmarks' models, and one update of each in ortsweep and in PyTorch. A process imports only what it runs."""

import contextlib
import importlib
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = {"huggingface": "distilbert/distilgpt2", "task": "causal_lm"}
SMOLLM2 = {"huggingface": "HuggingFaceTB/SmolLM2-135M-Instruct", "task": "causal_lm"}
DISTILBERT = {"huggingface": "distilbert/distilbert-base-uncased", "task": "sequence_classification"}
BERT = {"huggingface": "google-bert/bert-base-uncased", "task": "masked_lm"}
# For each model: its settings, a sample's shape, the classes or tokens, and the batch size.
MODELS: dict[str, tuple[dict[str, Any], tuple[int, ...], int, int]] = {
    "mlp": ({"factory": "ortsweep.models.mlp:mlp", "args": {"hidden": [512, 512]}}, (784,), 10, 64),
    "cnn": ({"factory": "ortsweep.models.cnn:cnn", "args": {"channels": [32, 64]}}, (1, 28, 28), 10, 64),
    "gpt": ({"factory": "ortsweep.models.gpt:gpt"}, (64,), 65, 12),
    "minilm": ({"factory": f"{Path(__file__).resolve()}:minilm"}, (64,), 2, 16),
    "distilgpt2-2x512": (DISTILGPT2, (512,), 50257, 2),
    "smollm2-1x512": (SMOLLM2, (512,), 49152, 1),
    "smollm2-2x128": (SMOLLM2, (128,), 49152, 2),
    "distilbert-8x128": (DISTILBERT, (128,), 2, 8),
    "bert-mlm-8x128": (BERT, (128,), 30522, 8),
}
SAMPLES, RATE, DECAY = 1024, 1e-4, 0.1
WORDS = ["the", "a", "of", "and", "to", "in", "river", "stone", "market", "answer", "because", "small", "under"]


def quiet_transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def minilm(num_outputs: int, attention: str = "eager") -> Any:
    from ortsweep.capture.huggingface import Logits

    transformers = quiet_transformers()
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    return Logits(load(MINILM, num_labels=num_outputs, attn_implementation=attention), set())


def samples_for(name: str) -> dict[str, np.ndarray]:
    model, shape, choices, batch_size = MODELS[name]
    is_causal = name == "gpt" or model.get("task") == "causal_lm"
    random = np.random.default_rng(0)
    if model.get("task") == "masked_lm":  # packed, so without padding
        tokens, labels = random.integers(1, choices, (2, SAMPLES, *shape))
        labels = np.where(random.random(labels.shape) < 0.15, labels, -100)
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "labels": labels}
    labels = random.integers(0, choices, (SAMPLES, *shape) if is_causal else SAMPLES)
    if name in ("mlp", "cnn"):
        return {"input": random.standard_normal((SAMPLES, *shape), np.float32), "labels": labels}
    tokens = {"input_ids": random.integers(1, choices if is_causal else 30000, (SAMPLES, *shape))}
    # In this order, every batch has the same lengths: from half of a row to all of it.
    lengths = np.resize(np.linspace(shape[0] // 2, shape[0], batch_size).round(), (SAMPLES, 1))
    mask = np.arange(shape[0]) < lengths
    return tokens | ({} if is_causal else {"attention_mask": mask.astype(np.int64)}) | {"labels": labels}


def samples_in(folder: Path, is_causal: bool) -> list[dict[str, Any]]:
    """Without padding, and with a language model's labels unshifted, as transformers takes them."""
    from ortsweep.data.loader.feed import IGNORED_LABEL
    from ortsweep.data.shards.reader import Shards

    shards, samples = Shards(folder), []
    stored = shards.read(np.arange(len(shards)), shards.features)
    for sample in (dict(zip(stored, row, strict=True)) for row in zip(*stored.values(), strict=True)):
        if "attention_mask" not in sample:
            samples.append(sample | {"labels": int(sample["labels"])})
            continue
        tokens = sample["input_ids"][is_real := sample["attention_mask"] > 0].tolist()
        if is_causal:
            labels = sample["labels"][is_real].tolist()
            tokens += labels[-1:] * (labels[-1] != IGNORED_LABEL)
        labels = [IGNORED_LABEL, *labels][: len(tokens)] if is_causal else int(sample["labels"])
        samples.append({"input_ids": tokens, "labels": labels})
    return samples


def trial_for(name: str, **settings: Any) -> Any:
    from ortsweep.sweep.trial import Trial

    model, _, _, batch_size = MODELS[name]
    optimizer = {"training_optimizer_name": "Adam", "optimizer": {"lambda": DECAY}, "lr_params": {"initial_lr": RATE}}
    return Trial.from_config(
        {"model": model, "train_data_dir": name, "batch_size": batch_size, "num_updates": 10**6, "device": "cpu"}
        | optimizer
        | settings
    )


def prepare(name: str, threads: int, **settings: Any) -> None:
    prepare_trial(trial_for(name, **settings), samples_for(name), threads)


def prepare_trial(trial: Any, samples: dict[str, np.ndarray], threads: int) -> None:
    """Writes the shards, the model and the artifacts, unless they are there."""
    from ortsweep.data.hub import fetch
    from ortsweep.data.shards.pb import ShardWriter
    from ortsweep.jobs.compile import build_artifacts
    from ortsweep.jobs.export import export
    from ortsweep.store.pretrained import pretrained_model

    if (source := pretrained_model(trial.settings)) and not source.folder.exists():
        fetch(source)
    if not trial.inputs.data.train.exists():
        ShardWriter(trial.inputs.data.train).write(samples)
    if not (trial.inputs.artifacts / "program.json").exists():
        if not trial.inputs.model.exists():
            export(trial)
        build_artifacts(trial)


def learner_for(trial: Any, threads: int, portable: bool = False, mesh: Any = None) -> Any:
    importlib.import_module("ortsweep.runtime")  # before torch, as in a training job
    import torch

    from ortsweep.store.programs import load_program
    from ortsweep.training.learner import Learner

    torch.set_num_threads(threads)
    program = load_program(trial.inputs.artifacts)
    with mock.patch("ortsweep.training.stage_runner.native_library", list) if portable else contextlib.nullcontext():
        return Learner(trial.settings, trial.inputs, program, threads, mesh)


def update_of(learner: Any) -> Callable[[int], float]:
    def update(number: int) -> float:
        learner.compute_gradients(number)
        return learner.apply_gradients(number).loss

    return update


def update_of_trainer(trainer: Any, threads: int) -> Callable[[], None]:
    """The loop of transformers' Trainer runs in a thread, which waits for its turn after each update."""
    import torch
    import transformers

    may_start, has_ended = threading.Semaphore(0), queue.Queue()

    class TakingTurns(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            has_ended.put(None)
            may_start.acquire()

    def train() -> None:
        torch.set_num_threads(threads)
        may_start.acquire()
        try:
            trainer.train()
        except Exception as error:
            has_ended.put(error)

    def update() -> None:
        may_start.release()
        if error := has_ended.get():
            raise error

    trainer.add_callback(TakingTurns())
    threading.Thread(target=train, daemon=True).start()
    return update


def adamw_for(module: Any, rate: float = RATE) -> Any:
    import torch

    weights = [each for each in module.parameters() if each.requires_grad]
    groups = [
        {"params": [w for w in weights if (w.ndim > 1) == decays], "weight_decay": DECAY * decays} for decays in (0, 1)
    ]
    return torch.optim.AdamW(groups, lr=rate, fused=True)


def update_with(optimizer: Any, loss_at: Callable[[int], Any]) -> Callable[[int], float]:
    import torch

    weights = [each for group in optimizer.param_groups for each in group["params"]]

    def update(number: int) -> float:
        optimizer.zero_grad()
        (loss := loss_at(number)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        return loss.item()

    return update


def pretrained_module(name: str) -> Any:
    """As transformers loads it for a user, from the files that `prepare` fetched."""
    import torch

    from ortsweep.store.pretrained import pretrained_model
    from ortsweep.tasks import task_named

    class Logits(torch.nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> torch.Tensor:
            return self.model(input_ids=input_ids, attention_mask=attention_mask).logits

    transformers = quiet_transformers()
    kind = getattr(transformers, task_named(MODELS[name][0]["task"]).auto_class)
    folder = pretrained_model(trial_for(name).settings).folder
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    model.config.use_cache = False
    return Logits(model)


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
    if "huggingface" in model:
        return pretrained_module(name)
    if name == "minilm":
        return minilm(choices, "sdpa")
    return {"mlp": mlp.mlp, "cnn": cnn.cnn, "gpt": gpt.gpt}[name](shape, choices, **model.get("args", {}))


def pytorch_update(
    name: str, threads: int, compiled: bool = False, distributed: bool = False
) -> Callable[[int], object]:
    import torch

    torch.set_num_threads(threads)
    module = pytorch_module(name).train()
    if distributed:
        module = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    *inputs, labels = map(torch.from_numpy, samples_for(name).values())

    def loss_of(inputs: list[torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(module(*inputs).flatten(0, -2), labels.flatten())

    forward = torch.compile(loss_of) if compiled else loss_of

    def loss_at(_: int) -> torch.Tensor:
        rows = torch.randint(SAMPLES, (MODELS[name][3],))
        return forward([each[rows] for each in inputs], labels[rows])

    return update_with(adamw_for(module), loss_at)
