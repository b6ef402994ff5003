"""Finds the first submodule whose result the exported graph does not have."""

import math
import re
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch.utils._pytree import tree_leaves

from ortsweep.guard.case import Case
from ortsweep.guard.compiled import delivered_graph
from ortsweep.guard.module_judge import ModuleJudge
from ortsweep.ir.edit import Nodes
from ortsweep.ir.facts import element_types
from ortsweep.runtime.onnxruntime import sessions


def first_differing_module(judge: ModuleJudge, case: Case) -> str | None:
    """Returns its name and class, in evaluation mode. Tensors are matched by their norms, and not by their names."""
    results: list[tuple[str, str, float]] = []

    def note(name: str, module: torch.nn.Module, _: Any, output: Any) -> None:
        first = next((x for x in tree_leaves(output) if isinstance(x, torch.Tensor) and x.is_floating_point()), None)
        if first is not None:
            results.append((name, type(module).__name__, first.detach().double().norm().item()))

    with judge.loaded(case, training=False) as (source, inputs, _):
        for name, module in source.module.named_modules():
            module.register_forward_hook(partial(note, name))
        source.run(inputs, training=False)
    del source

    norms, scopes = _norms_in_graph(case)
    for name, kind, norm in results:
        is_in_graph = not name or re.sub(r"^.*\.(?=\D)", "", name) in scopes
        if is_in_graph and math.isfinite(norm) and not np.isclose(norms, norm, rtol=1e-4, atol=0).any():
            return f"the module '{name}' ({kind})" if name else f"the code of {kind}.forward itself"
    return None


def _norms_in_graph(case: Case) -> tuple[np.ndarray, set[str]]:
    """Also returns the scopes in the nodes' names. A module whose result nothing reads is in none."""
    model, weights = delivered_graph(case), dict(case.delivered_weights())
    types, nodes, watched = element_types(model), Nodes("ortsweep/norms"), []
    scopes = {scope for node in model.graph.node for scope in node.name.split("/")}
    for node in model.graph.node:
        nodes.made.append(node)
        for name in (name for name in node.output if types.get(name) == TensorProto.FLOAT):
            wide = nodes.Cast(name, to=TensorProto.DOUBLE)
            watched.append(nodes.ReduceSum(nodes.Mul(wide, wide), keepdims=0))
    del model.graph.node[:]
    model.graph.node.extend(nodes.made)
    squares = sessions.run(sessions.watching(model, watched, 1), case.batch | weights)
    return np.sqrt([each.item() for each in squares.values()]), scopes
