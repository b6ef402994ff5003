"""The jobs that are timed on a GPU, or counted without one: their models, their texts, and their trials.

The weights are random and the texts are token ids, so nothing needs a network.
"""

import contextlib
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from contenders import DECAY, RATE, prepare_trial, quiet_transformers
from filelock import FileLock
from random_llamas import llama_settings, quantizing_to_holes, write_model

if TYPE_CHECKING:
    from ortsweep.sweep.trial import Trial

IGNORED = -100  # the label of a token that does not count
# A conversation's length is log-normal. At a context of 2,048 its mean is 525 tokens, and the answers are 62% of them.
_MEDIAN_SHARE_OF_CONTEXT, _SPREAD, _ANSWERED, _TOKENS_OF_AN_EXCHANGE = 0.1805, 0.9, 0.62, 400


class Text(NamedTuple):
    """A sample without padding. A label is the target of the token in its place, so nothing is left to shift."""

    ids: np.ndarray
    labels: np.ndarray


def _words(job: "Job", random: np.random.Generator, count: int) -> np.ndarray:
    """By Zipf's law, as in a language. That gives even LoRA on random weights something to learn."""
    return (job.architecture["vocab_size"] ** random.random(count)).astype(np.int64)


def documents(job: "Job", random: np.random.Generator, count: int) -> list[Text]:
    return [Text(each[:-1], each[1:]) for each in np.split(_words(job, random, count * (job.context + 1)), count)]


def masked_texts(job: "Job", random: np.random.Generator, count: int) -> list[Text]:
    def text(length: int) -> Text:
        words, is_masked = _words(job, random, length), random.random(length) < 0.15
        is_masked[0] |= not is_masked.any()  # a batch without labels has no loss
        return Text(np.where(is_masked, job.architecture["vocab_size"] - 1, words), np.where(is_masked, words, IGNORED))

    return [text(length) for length in random.integers(job.context // 2, job.context + 1, count)]


def conversations(job: "Job", random: np.random.Generator, count: int) -> list[Text]:
    def text(length: int) -> Text:
        words, exchanges = _words(job, random, length), 1 + length // _TOKENS_OF_AN_EXCHANGE
        is_answer = (np.arange(length) + 0.5) * exchanges / length % 1 > 1 - _ANSWERED
        return Text(words, np.append(np.where(is_answer, words, IGNORED)[1:], IGNORED))

    # The distribution's quantiles, so that a few batches have its mean.
    normal = np.array([statistics.NormalDist(0, _SPREAD).inv_cdf((each + 0.5) / count) for each in range(count)])
    lengths = (_MEDIAN_SHARE_OF_CONTEXT * job.context * np.exp(normal)).clip(6, job.context).astype(int)
    return [text(length) for length in random.permutation(lengths)]


@dataclass(frozen=True)
class Job:
    name: str
    model: str  # jobs with the same share its folder
    architecture: dict[str, Any] = field(repr=False)  # the arguments of its transformers config
    texts: Callable[["Job", np.random.Generator, int], list[Text]]
    batch_size: int
    context: int
    batches: int = 8  # after which the data begins again
    optimizer: str = "Adam"
    rate: float = RATE
    lora: dict[str, Any] | None = None
    quantization: str | None = None
    is_main: bool = True

    @property
    def task(self) -> str:
        return "masked_lm" if self.texts is masked_texts else "causal_lm"

    @property
    def auto_class(self) -> str:
        return "AutoModelForMaskedLM" if self.task == "masked_lm" else "AutoModelForCausalLM"

    @property
    def config(self) -> Any:
        return quiet_transformers().AutoConfig.for_model(**self.architecture)

    def shrunk(self) -> "Job":
        """Returns a tiny job of the same kind, which shows only that something runs."""
        sizes = {key: size for key, size in _SMALL.items() if key in self.architecture}
        names = {"name": f"small-{self.name}", "model": f"small-{self.model}"}
        return replace(
            self, **names, architecture=self.architecture | sizes, batch_size=2, context=48, batches=3, rate=30 * RATE
        )

    def shallow(self) -> "Job":
        """Returns the job with two layers, which need the same kernels as any more."""
        names = {"name": f"shallow-{self.name}", "model": f"shallow-{self.model}"}
        return replace(self, **names, architecture=self.architecture | {"num_hidden_layers": 2})


_SMALL = {"vocab_size": 125, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 16}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_SMALL |= {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "dtype": "float32"}
# No dropout, as in pretraining, and the GELU that PyTorch has one kernel for.
_GPT2 = _BASE | {"model_type": "gpt2", "vocab_size": 50257, "activation_function": "gelu_pytorch_tanh"}
_GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_BERT = _BASE | {"model_type": "bert", "vocab_size": 30522, "intermediate_size": 3072}  # with dropout of 0.1
# 8 of Qwen3-30B-A3B's 48 layers.
_MIXTURE = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 8}
_MIXTURE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "dtype": "bfloat16"}
_MIXTURE |= {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}

LORA = {"rank": 16, "alpha": 16}
# Attention's matrices, and the experts' two stacks.
LORA_OF_THE_MIXTURE = LORA | {"targets": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj"]}

_1B_LORA = Job("1b-lora", "1b", llama_settings("1.2B"), conversations, 8, 2048, lora=LORA)
_8B_LORA = replace(_1B_LORA, name="8b-lora", model="8b", architecture=llama_settings("8B"), batch_size=4)
JOBS: dict[str, Job] = {
    job.name: job
    for job in (
        Job("gpt2", "gpt2", _GPT2, documents, 16, 1024),
        Job("bert", "bert", _BERT, masked_texts, 128, 128, optimizer="Lamb"),
        _1B_LORA,
        _8B_LORA,
        replace(_8B_LORA, name="8b-qlora", quantization="nf4"),
        Job("1b-full", "1b", llama_settings("1.2B"), documents, 4, 2048),
        replace(_1B_LORA, name="mixture", model="mixture", architecture=_MIXTURE, lora=LORA_OF_THE_MIXTURE),
        replace(_1B_LORA, name="1b-lora-fp8", quantization="fp8", is_main=False),
    )
}


def batches_of(job: Job, small: bool = False) -> list[list[Text]]:
    """Update number n, counted from 1, has the batch `(n - 1) % job.batches`."""
    job = job.shrunk() if small else job
    texts = job.texts(job, np.random.default_rng(0), job.batches * job.batch_size)
    return [texts[first : first + job.batch_size] for first in range(0, len(texts), job.batch_size)]


def padded(job: Job, texts: Sequence[Text]) -> dict[str, np.ndarray]:
    def rows(values: Sequence[np.ndarray], filler: int) -> np.ndarray:
        return np.stack([np.pad(each, (0, job.context - len(each)), constant_values=filler) for each in values])

    ids, labels = zip(*texts, strict=True)
    mask = {} if job.texts is documents else {"attention_mask": rows([np.ones_like(each) for each in ids], 0)}
    return {"input_ids": rows(ids, 0), **mask, "labels": rows(labels, IGNORED)}


def model_folder(job: Job, hollow: bool = False) -> Path:
    """Writes the model below the current folder, unless it is there or another process does so."""
    folder = Path("models", f"{job.model}{'-hollow' * hollow}")
    folder.parent.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "model.safetensors.index.json").exists():
            write_model(job.config, job.auto_class, folder, hollow)
    return folder


def trial_for(job: Job, hollow: bool = False, **settings: Any) -> "Trial":
    """Writes only the model."""
    from ortsweep.sweep.trial import Trial

    own = Path(f"{job.name}{'-hollow' * hollow}")
    model = {"huggingface": f"./{model_folder(job, hollow)}", "task": job.task, "quantization": job.quantization}
    config = {"model": model, "train_data_dir": str(own / "train"), "output_dir": str(own / "results")}
    config |= {"shuffle_data": False, "batch_size": job.batch_size, "global_batch_size": job.batch_size}
    config |= {"num_updates": 10**6, "training_optimizer_name": job.optimizer, "optimizer": {"lambda": DECAY}}
    config |= {"lr_params": {"initial_lr": job.rate}, **({"lora": job.lora} if job.lora else {})}
    config |= {"use_mixed_precision": True, "use_bfloat16": True, "executor": "torch", "device": "cuda"}
    return Trial.from_config(config | settings)


def build(job: Job, hollow: bool = False, **settings: Any) -> "Trial":
    """Writes the model, the shards and the artifacts, for which it needs no GPU."""
    samples = padded(job, [text for batch in batches_of(job) for text in batch])
    with quantizing_to_holes() if hollow else contextlib.nullcontext():
        prepare_trial(trial := trial_for(job, hollow, **settings), samples, threads=1)
    return trial


def prepare(job: Job, small: bool = False, hollow: bool = False, threads: int = 1, **settings: Any) -> "Trial":
    """Does in the current folder what the workflow does before it trains, unless that is done.

    A `hollow` model's weights are zeros that take no room. The guard cannot judge it, and is taken to have agreed.
    """
    from ortsweep.guard.findings import Verdict
    from ortsweep.jobs.guard import guard
    from ortsweep.store import records
    from ortsweep.store.programs import load_program

    trial = build(job.shrunk() if small else job, hollow, **settings)
    if hollow:
        has_padding = bool((lengths := load_program(trial.inputs.artifacts).lengths) and lengths.padding)
        verdict = Verdict("nothing", 0.0, ignores_padding=has_padding, runs_unpadded=has_padding)
        records.write(trial.inputs.verdict, verdict._asdict())
    elif not trial.inputs.verdict.exists():
        guard(trial, threads)
    return trial
