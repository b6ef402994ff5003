"""What the jobs ask of a task, with the answers that suit most models of text.

The jobs that convert, evaluate and predict do without torch. So a task imports it only within a method that needs it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ortsweep.data.convert import Conversion, read_by_format
from ortsweep.data.loader.transform import Transform
from ortsweep.data.readers.source import Source
from ortsweep.data.readers.text import ATTENTION_MASK, INPUT_IDS
from ortsweep.data.readers.tokenized import with_facts_of
from ortsweep.data.readers.unlabelled import NewSamples
from ortsweep.data.shards.pb import Batch
from ortsweep.data.shards.reader import Shards
from ortsweep.data.tokenizer import load_tokenizer
from ortsweep.errors import UserError
from ortsweep.store.paths import TOKENIZER
from ortsweep.store.pretrained import Pretrained

if TYPE_CHECKING:
    from torch import Tensor

Description = Mapping[str, Any]  # the data's dataset.json, which is empty for ready shards
Columns = dict[str, Sequence[Any] | np.ndarray]  # of `ortsweep predict`, each with a cell for each sample
Predictions = Iterator[tuple[NewSamples, Columns, Sequence[str]]]  # with the columns that are passed on


@dataclass(frozen=True)
class Prediction:
    """What `ortsweep predict` was asked for, and the means to do it."""

    folder: Path  # of the trained model
    description: Description
    source: Path
    sheet: str | None
    max_new_tokens: int | None
    scores: Callable[[Batch], np.ndarray]  # runs `model.onnx`, and returns [samples, places, classes]
    takes_any_length: bool  # of text. If not, samples must be padded as in training

    def refuse_generating(self) -> None:
        """For a model that writes no text."""
        if self.max_new_tokens is not None:
            raise UserError(
                f"--max-new-tokens has no effect: {self.folder} is no language model that writes text. Remove it."
            )

    def most_new_tokens(self, usual: int) -> int:
        """For a model that does."""
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise UserError(f"--max-new-tokens {self.max_new_tokens} leaves no room for an answer. Give at least 1.")
        return self.max_new_tokens or usual

    def likeliest(self, text: Batch, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the likeliest class at these places of one padded text, and its probability."""
        length = max(text[ATTENTION_MASK].sum(), 1) if self.takes_any_length else None
        scores = self.scores({name: x[np.newaxis, :length] for name, x in text.items()})[0, places]
        return scores.argmax(1), 1 / np.exp(scores - scores.max(1, keepdims=True)).sum(1)


class Score(Protocol):
    """A task's own metric, from sums that add up over batches and ranks."""

    size: int  # of the sums

    def add(self, sums: np.ndarray, predicted: np.ndarray, labels: np.ndarray, share: float) -> None:
        """Counts a batch with the factor `share`. `predicted` is the likeliest class for each label."""

    def figures(self, sums: np.ndarray) -> dict[str, float]: ...


class Answers(Protocol):
    """A task's own metrics, if it puts one answer together from several of the held-out samples."""

    def choices(self, samples: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Returns a short row for each sample of a batch, with all that `texts` needs of its output."""

    def texts(self, choices: np.ndarray) -> tuple[list[str], list[list[str]]]:
        """Takes the rows of all samples in their order. Returns the answers, and the true ones for each."""

    def figures(self, found: Sequence[str], true: Sequence[Sequence[str]]) -> dict[str, float]: ...


class Task:
    """A task's data, head, metric, prediction and export. A subclass sets the attributes and what else differs."""

    auto_class: str  # in transformers, such as AutoModelForCausalLM
    auto_mapping: str  # the table there of the architectures that this class builds
    peft_type: str | None  # PEFT's `task_type`
    classifies = False  # its head has an output for each class or label of the data, and is usually new
    inputs: tuple[str, ...] = (INPUT_IDS,)  # the arguments that the model cannot do without
    writes_targets = False  # then it has `generate`, and the user's metrics get texts

    @property
    def has_own_head(self) -> bool:
        """Whether its head is for this task alone, and so predicts no tokens. Under LoRA such a head trains in full."""
        return self.classifies

    def read(self, conversion: Conversion) -> Source:
        """Reads the data files. A task that has a reader of its own must say so in `shards_depend_on`."""
        return read_by_format(conversion)

    def transform(self, description: Description, seed: int) -> Transform | None:
        """Returns what changes the training samples at each visit, if anything does."""
        return None

    def for_model(self, source: Pretrained, config: Any, description: Description) -> "Task":
        """Returns the task as it is for this model, if the model's own files have a say in that."""
        return self

    def configure(self, config: Any, description: Description) -> None:
        """Changes transformers' config before the model is built. Raises UserError if the data cannot fit."""

    def arguments(self, config: Any, inputs: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
        """Turns the graph's inputs into the model's arguments. What it computes becomes part of the graph."""
        return inputs

    def output(self, result: Any, inputs: Mapping[str, "Tensor"]) -> Any:
        """Turns what the model returns into the graph's output, or a dict of several with the loss's first."""
        return result.logits

    def check(self, source: Pretrained, module: Any, inputs: Mapping[str, "Tensor"]) -> None:
        """Raises UserError if the model does not suit the task. `module(**inputs)` returns its logits."""

    def score(self, description: Description) -> Score | None:
        """Returns the metric that its rules name in `figures`, if any."""
        return None

    def answers(self, description: Description, shards: Shards) -> Answers | None:
        """Returns what measures its `figures` on these held-out shards, if no sum over samples does."""
        return None

    def write_files(self, source: Pretrained, description: Description, folder: Path) -> None:
        """Writes any further files that transformers needs beside the trained model."""

    def generate(self, batch: Batch, likeliest: Callable[[Batch], np.ndarray], description: Description) -> np.ndarray:
        """Returns the tokens that the model writes, padded as the labels are. `likeliest` runs it on a batch."""
        raise NotImplementedError

    def predict(self, prediction: Prediction) -> Predictions | None:
        """Returns the rows of `ortsweep predict`, or None if those of any other model will do."""
        return None


class TextTask(Task):
    """A task that makes its own samples with a tokenizer."""

    def read(self, conversion: Conversion) -> Source:
        assert conversion.tokenizer
        tokenizer = load_tokenizer(conversion.tokenizer)
        tokenizer.save_pretrained(conversion.folder / TOKENIZER)  # before use, which leaves its truncation switched on
        source = with_facts_of(tokenizer, self.read_with(tokenizer, conversion), conversion.data)
        return replace(source, facts=source.facts | {"task": type(self).__module__.rpartition(".")[2]})

    def read_with(self, tokenizer: Any, conversion: Conversion) -> Source:
        """Reads the data files."""
        raise NotImplementedError
