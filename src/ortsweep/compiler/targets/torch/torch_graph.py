"""The graph that the torch executor runs. What torch has a fused kernel for stays whole, or is put together again."""

from collections.abc import Collection, Sequence
from functools import partial

from onnx import ModelProto, NodeProto, helper

from ortsweep.compiler.autodiff.expand import EXPANSIONS
from ortsweep.compiler.fusions.fusion import fused
from ortsweep.compiler.targets.standard import PORTABLE
from ortsweep.compiler.targets.torch import precision
from ortsweep.compiler.targets.torch.coverage import untranslatable
from ortsweep.compiler.tidy import remove_identities, shapes_from_symbols, silence_empty_rows
from ortsweep.errors import UserError
from ortsweep.ir.dims import LENGTH, symbol
from ortsweep.ir.edit import Nodes, remove_unused
from ortsweep.ir.facts import Facts, declared_facts
from ortsweep.ir.links import Links
from ortsweep.ir.places import spreading
from ortsweep.ir.program import TORCH_DOMAIN
from ortsweep.ir.rewrite import Op, Rewrite, apply_rewrites
from ortsweep.ir.sizes import sizes_tensor
from ortsweep.runtime.torch.operators import OPERATORS


def finish_for_torch(model: ModelProto, facts: Facts, narrow_type: str | None, trainable: Collection[str]) -> None:
    """Makes a fused graph the one that the torch executor runs, narrowed if `narrow_type` is given."""
    silence_empty_rows(model)
    links = Links(model)
    own: dict[str, Rewrite] = {"MaskedDropout": partial(_dropout, {}), "GatherGrad": _embedding}
    own |= {"MaxPool": partial(_pool, links), "MaxPoolGrad": partial(_pool_gradient, links)}
    own["ScatterND"] = partial(_spread, links, {})
    apply_rewrites(model, own, facts)
    apply_rewrites(model, {name: rewrite for name, rewrite in PORTABLE.items() if name not in OPERATORS}, facts)
    shapes_from_symbols(model, facts)
    remove_identities(model)
    remove_unused(model)
    if narrow_type:
        precision.narrow(model, narrow_type, trainable)
    model.opset_import.append(helper.make_opsetid(TORCH_DOMAIN, 1))


def expand_what_torch_lacks(model: ModelProto) -> bool:
    """Rewrites the operators that torch has no translation of, and returns whether there were any.

    Between a weight and the loss that has been done. This reaches frozen parts, and the graphs without a gradient.
    """

    def if_possible(op: Op, n: Nodes) -> str | Sequence[str | None] | None:
        try:
            return EXPANSIONS[op.type](op, n)
        except UserError:  # the node stays, and is listed as untranslatable
            return None

    facts = declared_facts(model)
    lacking = [node.output[0] or node.output[1] for node in untranslatable(model)]
    return apply_rewrites(model, dict.fromkeys(EXPANSIONS, if_possible), facts, only=facts.keys() & lacking)


def _dropout(masks: dict[tuple[str, ...], str], op: Op, n: Nodes) -> list[str]:
    """The backward pass reads the mask that the forward pass made."""
    x, elements, keys, threshold, factor, *places = op.inputs
    if (key := (elements, keys, threshold, *places)) not in masks:
        (masks[key],) = fused(n, "DropoutMask", 1, *key, *[sizes_tensor([symbol(LENGTH)])] * len(places))
    return fused(n, "Masked", 1, x, masks[key], factor)


def _spread(links: Links, sources: dict[tuple[str, str], str], op: Op, n: Nodes) -> list[str] | None:
    """Each row fetches its values, which fuses with its neighbours and needs no sorting to be deterministic."""
    if (found := spreading(links, op.node)) is None:
        return None
    if found not in sources:
        (sources[found],) = fused(n, "Sources", 1, *found)
    return fused(n, "Spread", 1, op.inputs[2], sources[found])


def _embedding(op: Op, n: Nodes) -> list[str]:
    return fused(n, "EmbeddingGrad", 1, *op.inputs, "", axis=op.get("axis", 0))


def _image_pool(links: Links, node: NodeProto) -> dict[str, list[int]] | None:
    """ImagePool's attributes, if it can stand for this MaxPool."""
    op = Op(node, {})
    window, pads = op.get("kernel_shape"), op.get("pads", [0] * 4)
    is_plain = (
        not op.get("ceil_mode") and op.get("auto_pad", "NOTSET") == "NOTSET" and op.get("dilations", [1, 1]) == [1, 1]
    )
    fits = len(window) == 2 and pads[:2] == pads[2:] and all(2 * pads[axis] <= window[axis] for axis in (0, 1))
    are_own = all(each.op_type == "MaxPoolGrad" for name in node.output[1:] if name for each in links.consumers(name))
    return (
        {"window": window, "strides": op.get("strides", [1, 1]), "pads": pads[:2]}
        if is_plain and fits and are_own
        else None
    )


def _pool(links: Links, op: Op, n: Nodes) -> list[str] | None:
    attributes = _image_pool(links, op.node)
    return fused(n, "ImagePool", 2, op.x, **attributes) if attributes else None


def _pool_gradient(links: Links, op: Op, n: Nodes) -> list[str] | None:
    pool = links.producer(op.inputs[1])
    attributes = pool and _image_pool(links, pool)
    return fused(n, "ImagePoolGrad", 1, *op.inputs, **attributes) if attributes else None
