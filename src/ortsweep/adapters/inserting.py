"""LoRA: puts a pair of thin matrices beside each adapted layer, and draws their initial values."""

import math
import zlib
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from ortsweep.config.values import show
from ortsweep.data.loader.randomness import Stream, hashed
from ortsweep.errors import UserError
from ortsweep.ir.adapters import Adapters, adapter_of, rows_of
from ortsweep.ir.dims import RANK, symbol
from ortsweep.ir.edit import Nodes, declare, replace_all
from ortsweep.ir.linear_weights import linear_weight, uses_of_table, weight_behind
from ortsweep.ir.links import Links
from ortsweep.ir.mixtures import expert_weights
from ortsweep.ir.model_file import LARGEST_BYTES
from ortsweep.ir.program import ADAPTER_SCALE
from ortsweep.ir.rewrite import like

_BITS = 24  # of a draw, which float32 holds exactly


def initial_adapters(
    adapters: Adapters, weights: Mapping[str, np.ndarray], rank: int, seed: int
) -> dict[str, TensorProto]:
    """Returns each A, uniform within 1 / sqrt(inputs) as in PEFT, and each B, which is zero.

    The values depend only on the seed and the layer's name. A smaller rank gets the first rows of a larger one's A.
    """
    shapes = {name: weights[name].shape for name in adapters.layers}
    if 4 * rank * sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes.values()) > LARGEST_BYTES:
        raise UserError(f"With {show('lora.rank', rank)} the adapters take over 2 GB. Lower it, or name fewer targets.")
    values = dict[str, np.ndarray]()
    for weight, shape in shapes.items():
        (a, b), experts = adapter_of(weight), shape[:-2]
        outputs, inputs = shape[-2:][:: 1 if adapters.layers[weight] else -1]
        places = np.moveaxis(np.arange(rank * math.prod(experts) * inputs).reshape(rank, *experts, inputs), 0, -2)
        bits = hashed(Stream.ADAPTERS, seed, zlib.crc32(a.encode()), places.ravel()) >> np.uint64(64 - _BITS)
        uniform = (bits.astype(np.float32) * np.float32(2 ** (1 - _BITS)) - 1).reshape(places.shape)
        values |= {a: uniform * np.float32(1 / math.sqrt(inputs)), b: np.zeros((*experts, outputs, rank), np.float32)}
    for table in adapters.tables:
        values[rows_of(table)] = np.zeros((len(adapters.tokens), weights[table].shape[1]), np.float32)
    return {name: numpy_helper.from_array(each, name) for name, each in values.items()}


def insert_adapters(model: ModelProto, adapters: Adapters, weights: Mapping[str, np.ndarray]) -> None:
    """Makes each adapted layer's result `y + ((dropout(x) A^T) * scale) B^T`, under its old name. Changes the model.

    The graph takes `weights` as inputs, and from now on the adapters among them and their scale too.
    """
    links, additions = Links(model), dict[str, list[NodeProto]]()

    def add_term(node: NodeProto, term: Callable[[Nodes], str]) -> None:
        last = _bias_after(links, node, weights) or node
        result, n = last.output[0], Nodes(f"{last.output[0]}/adapter")
        last.output[0] = f"{result}/without_adapter"
        n.Add(last.output[0], term(n), output=result)
        additions[last.output[0]] = n.made

    for table in adapters.tables:
        model.graph.input.append(declare(rows_of(table), np.float32, weights[rows_of(table)].shape))
        for use in uses_of_table(links, table) or ():
            add_term(use, partial(_of_rows, use, table, len(weights[table]), adapters.tokens))
    stacks = expert_weights(model)
    for weight in adapters.layers:
        layer = stacks.get(weight) or linear_weight(links, weight)
        assert not isinstance(layer, str), f"'{weight}' is no linear layer any more, since {layer}"
        a, b = adapter_of(weight)
        *experts, _, inputs = weights[a].shape
        model.graph.input.append(declare(a, np.float32, [*experts, symbol(RANK), inputs]))
        model.graph.input.append(declare(b, np.float32, [*weights[b].shape[:-1], symbol(RANK)]))
        for product in layer.products:
            if experts:
                add_term(product, partial(_of_experts, product, weight))
            else:
                add_term(product, partial(_adapter, product, weight, inputs, adapters.dropout))
    model.graph.input.append(declare(ADAPTER_SCALE, np.float32, []))
    replace_all(model.graph.node, (x for node in model.graph.node for x in [node, *additions.get(node.output[0], ())]))


def _of_rows(use: NodeProto, table: str, size: int, tokens: list[int], n: Nodes) -> str:
    """What the change in the tokens' rows adds to a lookup, or to the scores of all `size` tokens."""
    if use.op_type == "Gather":
        is_token = n.Equal(n.Unsqueeze(n.Cast(use.input[1], to=TensorProto.INT64), [-1]), np.array(tokens, np.int64))
        return n.MatMul(n.Cast(is_token, to=TensorProto.FLOAT), rows_of(table))
    places = np.equal.outer(tokens, np.arange(size)).astype(np.float32)
    return n.MatMul(n.MatMul(use.input[0], n.Transpose(rows_of(table), perm=[1, 0])), places)


def _adapter(layer: NodeProto, weight: str, inputs: int, dropout: float, n: Nodes) -> str:
    """It works on rows, so that no node needs the rank as a number."""
    (a, b), x = adapter_of(weight), n.Dropout(layer.input[0], np.float32(dropout)) if dropout else layer.input[0]
    thin = n.Mul(n.Gemm(n.Reshape(x, [-1, inputs]), a, transB=1), ADAPTER_SCALE)
    return like(n, n.Gemm(thin, b, transB=1), layer.output[0])


def _of_experts(product: NodeProto, weight: str, n: Nodes) -> str:
    """In the dense form, as the product itself is. The compiler routes all three alike."""
    a, b = (n.Transpose(name, perm=[0, 2, 1]) for name in adapter_of(weight))
    return n.MatMul(n.Mul(n.MatMul(product.input[0], a), ADAPTER_SCALE), b)


def _bias_after(links: Links, product: NodeProto, weights: Mapping[str, np.ndarray]) -> NodeProto | None:
    """The adapter's term comes after the bias, so that the layer and its bias can still become one Gemm."""
    if product.op_type != "MatMul" or not (add := links.only_consumer(product.output[0], "Add")):
        return None
    operands = (weight_behind(links, name) for name in add.input)
    return add if any(name in weights and weights[name].ndim == 1 for name in operands) else None
