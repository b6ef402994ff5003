"""Makes the length of a text model's inputs symbolic, where the traced graph proves to hold at other lengths."""

import bisect
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, ValueInfoProto

from ortsweep.capture.draws import FixedDraws
from ortsweep.capture.huggingface import Logits
from ortsweep.capture.length_choices import SizeWatcher
from ortsweep.capture.lineage import Lineage, Rejected, left_unchanged, misled
from ortsweep.capture.probing import Findings
from ortsweep.capture.source import Source
from ortsweep.capture.tracing import run_in_tracer
from ortsweep.capture.watching import Visit
from ortsweep.compiler.frontend.dropout import with_neutral_draws
from ortsweep.data.readers.text import ATTENTION_MASK, POSITION_IDS
from ortsweep.errors import first_line
from ortsweep.ir import exported
from ortsweep.runtime.onnxruntime import sessions

logger = logging.getLogger(__name__)

_LONGEST_TRIED = 512  # tokens, or as many as train. Beyond, a run of a large model would cost too much

Run = tuple[dict[str, torch.Tensor], np.ndarray]  # a module's inputs, and its first output


def free_sequence_axis(
    source: Source, whole: Source, findings: Findings, model: ModelProto, evaluation: ModelProto
) -> None:
    """Names the second axis of the tokens, and of what goes with them, in the model's inputs and outputs.

    The model was traced on `source`, and trains on texts as long as those of `whole`.
    `evaluation` is the graph of that mode, with its weights as inputs. It is changed too.
    """
    tokens = next((x for x in whole.inputs.values() if x.ndim == 2 and x.dtype in (torch.int64, torch.int32)), None)
    if tokens is None or tokens.shape[1] < 3:
        return
    # Judged on whole texts, since a decoder's inputs may happen to be as long as the shortened ones.
    along = [name for name, x in whole.inputs.items() if x.ndim > 1 and x.shape[1] == tokens.shape[1]]
    length = source.inputs[along[0]].shape[1]
    for each in evaluation.graph.input:
        if each.name in along:
            each.type.tensor_type.shape.dim[1].dim_param = exported.SEQUENCE
    try:
        (proof := _Proof(source, whole, findings, evaluation, along)).check_neighbours()
        shapes, most = proof.shapes, proof.most_tokens()
    except Exception as error:  # the module or its graph may fail in any way at another length
        logger.info("The trace at a length of %d holds for no other: %s", length, first_line(error))
        return

    def relabel(value: ValueInfoProto, sizes: tuple[int, ...]) -> None:
        for axis, size in zip(value.type.tensor_type.shape.dim, sizes, strict=False):
            if axis.dim_value == length and size != length:
                axis.dim_param = exported.SEQUENCE

    for each in model.graph.input:
        relabel(each, (length, 0) if each.name in along else ())
    for each in [*model.graph.output, *(value for function in model.functions for value in function.value_info)]:
        relabel(each, shapes.get(each.name, ()))
    exported.write_metadata(model, exported.LENGTH_KEY, whole.inputs[along[0]].shape[1])
    exported.write_metadata(model, exported.LIMIT_KEY, most)


class _Proof:
    """Compares the graph with the module at other lengths than the traced one."""

    def __init__(
        self, source: Source, whole: Source, findings: Findings, evaluation: ModelProto, along: list[str]
    ) -> None:
        self._source, self._whole, self._findings, self._along = source, whole, findings, along
        self._traced, self._full = (each.inputs[along[0]].shape[1] for each in (source, whole))
        self._graph, declared = with_neutral_draws(evaluation), {each.name for each in evaluation.graph.input}
        self._weights = {name: x.detach().numpy() for name, x in source.tensors().items() if name in declared}
        self._errors: dict[int, float] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of the outputs, in the last comparison."""

    def check_neighbours(self) -> None:
        """Raises an exception unless the graph gives the module's results at a shorter length, and at a longer one."""
        for inputs, expected in self._runs_at_other_lengths():
            if not self._compare(inputs, expected) <= 1e-3:
                raise ValueError(f"the traced graph gives other results at {inputs[self._along[0]].shape[1]}")
            del expected  # before the next length takes its own memory

    def most_tokens(self) -> int | None:
        """Returns the last length before the module's code makes a choice that the graph lacks, if it ever does.

        Raises an exception if it does so for a text that is no longer than those that train.
        """
        if self._source.is_scripted:  # its choices are in the graph
            return None
        try:
            earlier = self._watched(max(2, self._traced // 2))
        except Exception:  # it needs longer texts
            earlier = self._watched(self._traced - 1)
        reads, changes = self._watched(self._traced, earlier).reads, []
        for formula in {each.text: each for each in reads.values()}.values():
            visits = [visit for visit, each in reads.items() if each.text == formula.text]
            for length in filter(None, (formula.nearest_change(self._traced, upwards) for upwards in (False, True))):
                if wrong := self._first_wrong(length, dict.fromkeys(visits, formula.at(length)), earlier):
                    changes.append((wrong, visits[0][0]))
        if not changes:
            return None
        length, place = min(changes)
        # A size that is rounded, as after pooling, may pass its bound a little earlier than was reckoned.
        while self._full < length - 1 <= _LONGEST_TRIED and self._differs(length - 1):
            length -= 1
        if length <= self._full:
            raise ValueError(f"{place} decides otherwise at {length}")
        logger.info("`model.onnx` takes at most %d tokens, since %s decides otherwise for more.", length - 1, place)
        return length - 1

    def _first_wrong(self, length: int, answers: dict[Visit, Any], earlier: SizeWatcher) -> int | None:
        """Returns where the graph stops holding, if it does because some reads get these answers from `length` on."""
        if length > max(_LONGEST_TRIED, self._full + 1):
            usual, found = (
                misled(self._source.module, partial(self._lineages, earlier, given)) for given in ({}, answers)
            )
            return None if isinstance(found, Rejected) or found == usual else length
        if self._differs(length):
            return length
        # The other way may start with a small change, or lead to further choices.
        for further in (min(2 * length, _LONGEST_TRIED), _LONGEST_TRIED) if length > self._traced else ():
            if further > length and self._differs(further):
                return bisect.bisect_left(range(further), True, length, key=self._differs)
        return None

    def _differs(self, length: int) -> bool:
        """By more than rounding, since training may magnify what the initial weights hardly show."""
        if length not in self._errors:
            try:
                self._compare(*self._run(self._whole, _places_of_a_text(self._whole, self._full, length)))
            except Exception:  # the module has no result there, or the graph refuses by itself
                self._errors[length] = 0
        return not self._errors[length] <= max(10 * self._errors[self._traced - 1], 3e-6)

    def _watched(self, length: int, earlier: SizeWatcher | None = None) -> SizeWatcher:
        inputs = {name: x[:, :length] if name in self._along else x for name, x in self._source.inputs.items()}
        sizes = SizeWatcher(inputs, self._source.module.parameters(), length, earlier)
        with left_unchanged(self._source.module):
            run_in_tracer(replace(self._source, inputs=inputs), self._findings, [sizes])
        return sizes

    def _lineages(self, earlier: SizeWatcher, answers: dict[Visit, Any]) -> list[str]:
        source, lineage = self._source, Lineage(self._source.tensors() | self._source.inputs)
        sizes = SizeWatcher(source.inputs, source.module.parameters(), self._traced, earlier, answers)
        return [*map(lineage.of, run_in_tracer(source, self._findings, [lineage, sizes]))]

    def _compare(self, inputs: dict[str, torch.Tensor], expected: np.ndarray) -> float:
        """Returns the error of the graph's first output, as a share of the norm."""
        values = self._weights | {name: x.numpy() for name, x in inputs.items()}
        found = sessions.run(sessions.open_session(self._graph, torch.get_num_threads(), optimize=False), values)
        first, self.shapes = next(iter(found.values())), {name: each.shape for name, each in found.items()}
        distance = float(np.linalg.norm(first - expected)) if first.shape == expected.shape else math.inf
        error = self._errors[inputs[self._along[0]].shape[1]] = distance / max(float(np.linalg.norm(expected)), 1e-30)
        return error

    def _runs_at_other_lengths(self) -> Iterator[Run]:
        yield self._run(self._source, torch.arange(self._traced - 1))
        try:
            yield self._run(self._whole, _places_of_a_text(self._whole, self._full, self._full + 1))
        except Exception:  # the samples already fill the model's positions
            if self._traced < self._full:
                yield self._run(self._whole, _places_of_a_text(self._whole, self._full, self._full))

    def _run(self, source: Source, places: torch.Tensor) -> Run:
        inputs = {name: x[:, places] if name in self._along else x for name, x in source.inputs.items()}
        if isinstance(source.module, Logits):  # a factory's model may not take a single sample
            inputs = {
                name: torch.arange(len(places))[None] if name == POSITION_IDS else x[:1] for name, x in inputs.items()
            }
        with torch.no_grad(), FixedDraws(), left_unchanged(source.module):
            return inputs, source.run(inputs, training=False)[0].numpy()


def _places_of_a_text(source: Source, length: int, wanted: int) -> torch.Tensor:
    """A Hugging Face model's first text is repeated, since padding would hide what only long texts meet."""
    if not isinstance(source.module, Logits):
        return torch.arange(wanted).clamp(max=length - 1)
    text = source.inputs.get(ATTENTION_MASK, torch.ones(1, length))[0].nonzero()[:, 0]
    return text[torch.arange(wanted) % len(text)]
