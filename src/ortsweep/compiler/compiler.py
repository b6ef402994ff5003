"""From a forward graph with its loss to the graphs that compute the gradients: one for each pipeline stage."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, helper

from ortsweep.compiler.autodiff.differentiate import differentiate
from ortsweep.compiler.autodiff.expand import EXPANSIONS
from ortsweep.compiler.autodiff.expand.elementwise import DERIVATIVES, STOPS
from ortsweep.compiler.autodiff.expand.movement import split_with_unused_part
from ortsweep.compiler.autodiff.gradient_path import BUILT_IN, influences, nodes_between, refuse_unknown_gradients
from ortsweep.compiler.autodiff.linear_layers import fuse_linear_layers
from ortsweep.compiler.frontend.specialize import specialize
from ortsweep.compiler.observe import observe
from ortsweep.compiler.partition.cuts import Activations
from ortsweep.compiler.partition.markers import OF_BLOCKS, declare_markers, resolve_markers
from ortsweep.compiler.partition.pipeline import Pipeline
from ortsweep.compiler.partition.tensor import split_blocks
from ortsweep.ir.edit import copy_of, remove_unused
from ortsweep.ir.facts import Facts, declare_facts
from ortsweep.ir.program import OBJECTIVE, RANKS_DOMAIN, TENSOR_RANK
from ortsweep.ir.rules import apply_rules
from ortsweep.ir.split import Split
from ortsweep.ir.tidy import remove_identities, shapes_from_batch_size, tidy


class Partition(NamedTuple):
    stages: list[ModelProto]
    splits: dict[str, Split]


class Compiler:
    """The weights are inputs of `forward`, and `batches` hold all its other inputs."""

    def __init__(
        self,
        forward: ModelProto,
        trainable: Collection[str],
        weights: Mapping[str, np.ndarray],
        batches: Sequence[Mapping[str, np.ndarray]],
        threads: int,
    ) -> None:
        self._trainable, self._weights, self._batches, self._threads = trainable, weights, batches, threads
        self._model = model = copy_of(forward)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        while True:
            facts = self._settled(model, weights)
            on_path = {name for node in nodes_between(model, trainable, OBJECTIVE) for name in node.output if name}
            rules = EXPANSIONS | {"Split": partial(split_with_unused_part, influences(model, OBJECTIVE))}
            if not apply_rules(model, rules, facts, only=on_path):
                break
            remove_unused(model)
        refuse_unknown_gradients(model, trainable, OBJECTIVE, BUILT_IN | DERIVATIVES.keys())
        apply_rules(model, STOPS, facts)
        fuse_linear_layers(model, facts)

    def _settled(self, model: ModelProto, values: Mapping[str, np.ndarray]) -> Facts:
        runs = [{**batch, **values} for batch in self._batches]
        while specialize(model, facts := observe(model, runs, self._threads)):
            pass
        return facts

    def with_facts(self, other: ModelProto) -> ModelProto:
        """Another graph of the same inputs, with its constants folded and every shape declared."""
        model = copy_of(other)
        declare_facts(model, self._settled(model, self._weights))
        return model

    def whole(self, folder: Path) -> ModelProto:
        """Also writes ONNX Runtime's artifacts."""
        model = copy_of(self._model)
        declare_facts(model, self._settled(model, self._weights))
        gradients = differentiate(model, self._trainable, self._weights, folder)
        tidy(gradients)
        return gradients

    def partitioned(self, tensor_ranks: int, stages: int, cuts: Sequence[Sequence[str]]) -> Partition:
        model, weights, trainable = copy_of(self._model), dict(self._weights), list(self._trainable)
        shapes_from_batch_size(model, self._settled(model, weights))
        facts = self._settled(model, weights)
        splits, pipeline, others = {}, None, {TENSOR_RANK: np.zeros((), np.int64)}
        if tensor_ranks > 1:
            splits = split_blocks(model, facts, weights, trainable, tensor_ranks)
            weights |= {name: split.share(weights[name], 0, tensor_ranks) for name, split in splits.items()}
            others |= declare_markers(model)
            facts = self._settled(model, weights | others)
        if stages > 1:
            activations = Activations(model, facts, weights, self._batches[0])
            assigned = activations.cut_at(cuts) if cuts else activations.balanced(stages)
            pipeline = Pipeline(model, facts, weights, activations, assigned)
            copies = {copy: name for stage in pipeline.copies for copy, name in stage.items()}
            weights = {copy: weights[name] for copy, name in copies.items()}
            # A stage may read a trained weight in a way that has no gradient.
            reaching = influences(model, OBJECTIVE)
            trainable = [copy for copy, name in copies.items() if name in trainable and copy in reaching]
            others |= declare_markers(model)

        declare_facts(model, self._settled(model, weights | others))
        with tempfile.TemporaryDirectory() as scratch:
            gradients = differentiate(model, trainable, weights, Path(scratch))
        tidy(gradients)
        forward_tensors = {name for node in model.graph.node for name in node.output}
        resolve_markers(gradients, forward_tensors, OF_BLOCKS | (pipeline.meanings if pipeline else {}))
        gradients.opset_import.append(helper.make_opsetid(RANKS_DOMAIN, 1))
        graphs = (
            [pipeline.stage(gradients, number, self._trainable) for number in range(stages)]
            if pipeline
            else [gradients]
        )
        for graph in graphs:
            remove_identities(graph)
        return Partition(graphs, splits)
