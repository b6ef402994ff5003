"""From a forward graph with its loss to the graph that computes the gradients."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from onnx import ModelProto, helper

from ortsweep.graph.differentiate import differentiate
from ortsweep.graph.edit import copy_of, remove_unused
from ortsweep.graph.expand import EXPANSIONS
from ortsweep.graph.expand.elementwise import DERIVATIVES, STOPS
from ortsweep.graph.expand.movement import split_with_unused_part
from ortsweep.graph.facts import Facts, declare_facts, observe
from ortsweep.graph.gradient_path import BUILT_IN, influences, nodes_between, refuse_unknown_gradients
from ortsweep.graph.linear_layers import fuse_linear_layers
from ortsweep.graph.program import OBJECTIVE
from ortsweep.graph.rules import apply_rules
from ortsweep.graph.specialize import specialize
from ortsweep.graph.tidy import tidy


def gradient_graph(
    forward: ModelProto,
    trainable: Collection[str],
    weights: Mapping[str, np.ndarray],
    batches: Sequence[Mapping[str, np.ndarray]],
    folder: Path,
    threads: int,
) -> ModelProto:
    """The weights are inputs of `forward`, and `batches` hold all its other inputs."""
    model = copy_of(forward)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))

    def settled() -> Facts:
        while specialize(model, facts := observe(model, [{**batch, **weights} for batch in batches], threads)):
            pass
        return facts

    while True:
        facts = settled()
        on_path = {name for node in nodes_between(model, trainable, OBJECTIVE) for name in node.output if name}
        rules = EXPANSIONS | {"Split": partial(split_with_unused_part, influences(model, OBJECTIVE))}
        if not apply_rules(model, rules, facts, only=on_path):
            break
        remove_unused(model)
    refuse_unknown_gradients(model, trainable, OBJECTIVE, BUILT_IN | DERIVATIVES.keys())
    apply_rules(model, STOPS, facts)
    fuse_linear_layers(model, facts)
    declare_facts(model, settled())
    gradients = differentiate(model, trainable, weights, folder)
    tidy(gradients)
    return gradients
