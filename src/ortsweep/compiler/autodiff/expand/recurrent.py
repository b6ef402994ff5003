"""LSTM, GRU and RNN, unrolled over the sequence, whose length is fixed."""

from collections.abc import Callable

import numpy as np

from ortsweep.ir.edit import Nodes
from ortsweep.ir.rewrite import Op, Rewrites

REWRITES = Rewrites()
_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}

# From a step's projected input and the states before it to the states after it, of which the first is the output.
Cell = Callable[[str, list[str]], list[str]]


@REWRITES.of("LSTM", "GRU", "RNN")
def _unrolled(op: Op, n: Nodes) -> list[str]:
    for name in ("clip", "input_forget", "layout", "activation_alpha", "activation_beta"):
        if op.get(name):
            raise op.unsupported(f"sets `{name}`")
    if op.input(7):
        raise op.unsupported("has peepholes")
    (steps,), (directions, _, width), hidden = op.fixed(op.shape()[:1]), op.fixed(op.shape(1)), op.get("hidden_size")
    rows = n.Reshape(op.x, [-1, width])
    zeros = n.Expand(np.float32(0), n.Concat(n.Shape(op.x, start=1, end=2), [hidden], axis=0))
    sequences, finals = [], []
    for direction in range(directions):

        def own(slot: int, direction: int = direction) -> str:
            return op.input(slot) and n.Gather(op.input(slot), direction)

        input_bias, recurrent_bias = n.several("Split", 2, own(3), num_outputs=2) if op.input(3) else ("", "")
        projected = n.Gemm(rows, own(1), *filter(None, [input_bias]), transB=1)
        inputs = n.several("Split", steps, projected, num_outputs=steps) if steps > 1 else [projected]
        cell = _cell(op, n, direction, own(2), recurrent_bias)
        states = [own(slot) or zeros for slot in ((5, 6) if op.type == "LSTM" else (5,))]
        outputs = {}
        for step in range(steps)[:: -1 if direction or op.get("direction") == "reverse" else 1]:
            following = cell(inputs[step], states)
            if op.input(4):  # past a sample's length its state stands still, and its output is zero
                running = n.Reshape(n.Greater(op.input(4), np.int32(step)), [-1, 1])
                outputs[step] = n.Where(running, following[0], np.float32(0))
                states = [n.Where(running, new, old) for new, old in zip(following, states, strict=True)]
            else:
                outputs[step], states = following[0], following
        sequences.append(n.Reshape(n.Concat(*map(outputs.get, range(steps)), axis=0), [steps, 1, -1, hidden]))
        finals.append([n.Unsqueeze(state, [0]) for state in states])
    return [n.Concat(*sequences, axis=1), *(n.Concat(*states, axis=0) for states in zip(*finals, strict=True))]


def _cell(op: Op, n: Nodes, direction: int, weight: str, bias: str) -> Cell:
    default, hidden = _ACTIVATIONS[op.type], op.get("hidden_size")
    named = [name.decode() for name in op.get("activations", [])][direction * len(default) :][: len(default)]
    gate, *others = (getattr(n, name) for name in named or default)

    def recurrent(state: str, weight: str = weight, bias: str = bias) -> str:
        return n.Gemm(state, weight, *filter(None, [bias]), transB=1)

    def lstm(x: str, states: list[str]) -> list[str]:
        enter, leave, keep, candidate = n.several("Split", 4, n.Add(x, recurrent(states[0])), [hidden] * 4, axis=1)
        memory = n.Add(n.Mul(gate(keep), states[1]), n.Mul(gate(enter), others[0](candidate)))
        return [n.Mul(gate(leave), others[1](memory)), memory]

    if op.type != "GRU":
        return lstm if op.type == "LSTM" else lambda x, states: [gate(n.Add(x, recurrent(states[0])))]

    parts = [2 * hidden, hidden]
    weights, biases = n.several("Split", 2, weight, parts), n.several("Split", 2, bias, parts) if bias else ["", ""]

    def gru(x: str, states: list[str]) -> list[str]:
        (state,), (x_gates, x_candidate) = states, n.several("Split", 2, x, parts, axis=1)
        gates = gate(n.Add(x_gates, recurrent(state, weights[0], biases[0])))
        keep, reset = n.several("Split", 2, gates, [hidden] * 2, axis=1)
        if op.get("linear_before_reset"):
            carried = n.Mul(reset, recurrent(state, weights[1], biases[1]))
        else:
            carried = recurrent(n.Mul(reset, state), weights[1], biases[1])
        candidate = others[0](n.Add(x_candidate, carried))
        return [n.Add(candidate, n.Mul(keep, n.Sub(state, candidate)))]

    return gru
