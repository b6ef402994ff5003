"""Puts FusedAttention and its gradient in the place of attention, or TextAttention where that needs no padding."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from onnx import ModelProto, TensorProto

from ortsweep.compiler.fusions.attention.masks import Masks
from ortsweep.compiler.fusions.attention.pattern import Attention, Mask, View, before_repeating, replace_attention
from ortsweep.compiler.fusions.attention.positions import holds_everywhere, number
from ortsweep.compiler.fusions.fusion import fused
from ortsweep.data.readers.text import ATTENTION_MASK
from ortsweep.ir.attention import ABSORBING, EVENLY, SAMPLES, UNEVENLY, WIDEST_HEAD, WITHIN_TEXTS_KEY
from ortsweep.ir.dims import BATCH, LENGTH, symbol
from ortsweep.ir.edit import Nodes
from ortsweep.ir.exported import read_metadata
from ortsweep.ir.facts import Fact, Facts
from ortsweep.ir.links import Links
from ortsweep.ir.places import TEXT_STARTS
from ortsweep.ir.rewrite import Op
from ortsweep.ir.sizes import are_at_hand, sizes_tensor

_BROADCASTING = ("Expand", "Identity", "Cast", "Where", "And", "Or", "Not", "Equal", "Add", "Sub", "Mul")
_MOVING = ("Expand", "Reshape", "Flatten", "Unsqueeze", "Squeeze", "Transpose", "Slice", "Gather", "GatherND")


def fuse_attention(model: ModelProto, facts: Facts) -> None:
    """Replaces each attention that is recognized by FusedAttention and its gradient. Changes the model."""
    replace_attention(model, facts, _Fusion(model, facts))


class _Fusion:
    def __init__(self, model: ModelProto, facts: Facts) -> None:
        self._facts, self._within_texts, self._starts = facts, read_metadata(model, WITHIN_TEXTS_KEY), ""
        self._masks: dict[object, list[str]] = {}  # all layers usually have the same

    def __call__(self, found: Attention, links: Links, n: Nodes) -> list[str]:
        views = found.query, found.key, found.value
        if any(each.tensor not in self._facts for each in views):
            return []
        scale = found.scale * found.query.factor * found.key.factor
        if scale <= 0 or (len(found.masks) > 1 and any(map(self._fills_mildly, found.masks))):
            return []
        absorbing = [mask for mask in found.masks if self._may_absorb(mask, is_alone=len(found.masks) == 1)]
        filling = [mask for mask in found.masks if absorbing and found.gradients and mask.node.op_type == "Where"]
        widths = {self._facts[each.tensor].shape[each.axes[-1]] for each in views}
        # The gradient of such masks may come from plain products, which cannot repeat a kernel's own dropout.
        fits_kernels = len(widths) == 1 and not (filling and found.dropout)
        settings: dict[str, object] = {"scale": scale, "same_widths": int(fits_kernels)}
        if found.dropout:
            threshold, boost = (self._facts[name].value for name in found.dropout[2:])
            assert threshold is not None and boost is not None, "frontend/dropout.py makes them constants"
            settings |= {"threshold": threshold.item(), "factor": boost.item()}

        incoming, *wanted = found.gradients or (None, None, None, None)
        operands = [self._arranged(n, each) for each in views]
        groups = [before_repeating(links, self._facts, views[slot], wanted[slot]) for slot in (1, 2)]
        sums: list[str | None] = [None] * 3
        if groups[0] and groups[1] and self._facts[groups[0][0]].shape[1] == self._facts[groups[1][0]].shape[1]:
            operands[1:] = n.Squeeze(groups[0][0], [2]), n.Squeeze(groups[1][0], [2])
            sums[1:] = groups[0][1], groups[1][1]
            for name, (unrepeated, _) in zip(operands[1:], (groups[0], groups[1]), strict=True):
                self._describe(name, unrepeated, [0, 1, 3, 4])
        if len(found.shape) == 4:
            operands[0] = self._describe(fused(n, "ByToken", 1, operands[0])[0], operands[0])
        if band := len(widths) == 1 and self._band(found, links):
            kind, masking, absorbing, filling = "TextAttention", self._texts(n), [], []
            del settings["same_widths"]
            settings["band"] = band
        else:
            kind, masking = "FusedAttention", self._mask(n, found)
        shared = [*operands, *masking, *(found.dropout[:2] or ["", ""])]
        saved = fused(n, kind, 4, *shared, **settings)
        written = [self._restore(n, self._describe(saved[0], operands[0]) if band else saved[0], found.result)]
        if incoming:
            saved += [self._unfilled(n, filling, len(found.shape))] if filling else []
            if absorbing:
                settings["absorbs"] = self._kind(links, absorbing[0]) if len(found.masks) == 1 else UNEVENLY
            made = fused(n, f"{kind}Grad", 3, *shared, self._arranged(n, incoming), *saved, **settings)
            for new, old, source, total, operand in zip(made, wanted, views, sums, operands, strict=True):
                if band:
                    self._describe(new, operand)
                if old:
                    factor = old.factor / source.factor  # `scale` holds the source's already
                    if not math.isclose(factor, 1, rel_tol=1e-6):
                        new = self._describe(n.Mul(new, self._constant(n, factor)), new)
                    written.append(n.Unsqueeze(new, [2], output=total) if total else self._restore(n, new, old))
        return written

    def _band(self, found: Attention, links: Links) -> tuple[int, int] | None:
        """Returns None unless the queries and the keys are the same text, which the masks only cut to a band."""
        shape, width = found.shape, self._facts[found.query.tensor].shape[found.query.axes[-1]]
        if not self._within_texts or len(shape) != 4 or (shape[0], *shape[2:]) != (BATCH, *[symbol(LENGTH)] * 2):
            return None
        if not isinstance(width, int) or width > WIDEST_HEAD:
            return None
        if found.gradients and found.gradients.incoming.tensor not in self._facts:
            return None
        return Masks(self._facts).band(found, links, partial(self._is_alike_within_texts, links))

    def _is_alike_within_texts(self, links: Links, tensor: str) -> bool:
        """Whether it has one value wherever `attention_mask` is 1. The guard finds out if that hides anything."""
        if (
            tensor == ATTENTION_MASK
            or number(self._facts, tensor) is not None
            or holds_everywhere(links, self._facts, tensor)
        ):
            return True
        if (node := links.producer(tensor, *_BROADCASTING, *_MOVING, "ConstantOfShape")) is None:
            return False
        operands = (
            [] if node.op_type == "ConstantOfShape" else node.input[:1] if node.op_type in _MOVING else node.input
        )
        return all(self._is_alike_within_texts(links, name) for name in operands)

    def _texts(self, n: Nodes) -> list[str]:
        self._starts = self._starts or n.Cast(TEXT_STARTS, to=TensorProto.INT32)
        return [self._starts, sizes_tensor([symbol(LENGTH)])]

    def _constant(self, n: Nodes, value: float) -> str:
        self._facts[name := n.constant(np.float32(value))] = Fact(np.dtype(np.float32), ())
        return name

    def _describe(self, tensor: str, source: str, axes: Sequence[int] = range(4)) -> str:
        """Notes that the tensor has those axes of the source, so that it can do without its padding."""
        if known := self._facts.get(source):
            self._facts[tensor] = Fact(known.dtype, tuple(known.shape[axis] for axis in axes))
        return tensor

    @staticmethod
    def _unfilled(n: Nodes, masks: list[Mask], rank: int) -> str:
        kept = n.constant(np.ones([1] * rank, np.float32))
        for node, slot in masks:
            kept = n.Where(node.input[0], *[kept, np.float32(0)][:: 1 if slot == 1 else -1])
        return kept if rank == 4 else n.Unsqueeze(kept, [1])

    def _may_absorb(self, mask: Mask, is_alone: bool) -> bool:
        """Whether the mask is added, and may leave a query no key, by itself or with the others."""
        if mask.node.op_type != "Add":
            return False
        bias = Op(mask.node, self._facts).constant(1 - mask.slot)
        return bias is None or bool((np.atleast_1d(bias).max(-1) if is_alone else bias).min() <= ABSORBING)

    def _kind(self, links: Links, mask: Mask) -> str:
        bias = mask.node.input[1 - mask.slot]
        if self._is_alike_for_all_queries(links, bias, len(self._facts[mask.node.output[0]].shape)):
            return SAMPLES
        return EVENLY if self._has_one_filler(links, bias) else UNEVENLY

    def _is_alike_for_all_queries(self, links: Links, tensor: str, rank: int) -> bool:
        """Those of all heads, in a sample."""
        if (fact := self._facts.get(tensor)) is None:
            return False
        if all(size == 1 for size in fact.shape[1 - rank : -1]) or holds_everywhere(links, self._facts, tensor):
            return True
        if fact.value is not None:
            return bool((fact.value == fact.value.reshape(-1, fact.value.shape[-1])[0]).all())
        if (node := links.producer(tensor, *_BROADCASTING)) is None:
            return False
        operands = node.input[:1] if node.op_type == "Expand" else node.input
        return all(self._is_alike_for_all_queries(links, name, rank) for name in operands)

    def _has_one_filler(self, links: Links, bias: str) -> bool:
        """Whether it is a choice between zero and one number."""
        while node := links.producer(bias, "Expand", "Identity", "Slice", "Cast"):
            bias = node.input[0]
        choice = links.producer(bias, "Where")
        sides = [Op(choice, self._facts).constant(slot) for slot in (1, 2)] if choice else [None]
        return all(x is not None and x.size == 1 for x in sides) and any(x == 0 for x in sides)

    def _fills_mildly(self, mask: Mask) -> bool:
        """To replace a score is to add a bias only if that absorbs it. A lone mask's filler can be lowered that far."""
        filler = Op(mask.node, self._facts).constant(3 - mask.slot) if mask.node.op_type == "Where" else None
        return filler is not None and filler.item() > ABSORBING

    def _arranged(self, n: Nodes, view: View) -> str:
        """As [batch, heads, length, width]. All of this only makes views."""
        tensor = view.tensor if view.axes == sorted(view.axes) else n.Transpose(view.tensor, perm=view.axes)
        if len(view.axes) != 4:
            return n.Unsqueeze(tensor, [1])
        return tensor if tensor == view.tensor else self._describe(tensor, view.tensor, view.axes)

    @staticmethod
    def _restore(n: Nodes, tensor: str, view: View) -> str:
        tensor = tensor if len(view.axes) == 4 else n.Squeeze(tensor, [1])
        return n.Transpose(tensor, perm=np.argsort(view.axes).tolist(), output=view.tensor)

    def _mask(self, n: Nodes, found: Attention) -> list[str]:
        if not found.masks:
            return ["", "", ""]
        key = found.shape, *((*node.input[:slot], "", *node.input[slot + 1 :]) for node, slot in found.masks)
        if key not in self._masks:
            bias = n.Expand(np.float32(0), sizes_tensor(found.shape[-1:] if are_at_hand(found.shape[-1:]) else [1]))
            for node, slot in found.masks:
                inputs: list[object] = [*node.input[:slot], bias, *node.input[slot + 1 :]]
                if self._fills_mildly(Mask(node, slot)):
                    inputs[3 - slot] = np.finfo(np.float32).min
                bias = getattr(n, node.op_type)(*inputs)
            self._masks[key] = fused(n, "AttentionMask", 3, bias, rank=len(found.shape))
        bias, scored, attends = self._masks[key]
        return [bias, scored, attends if found.zeroes_empty_rows else ""]
