"""The output layers of a student and its teacher with their loss, in chunks, so that neither has all its logits."""

from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from ortsweep.compiler.fusions.cross_entropy import dense_for_torch
from ortsweep.compiler.fusions.cross_entropy.pattern import CrossEntropy, lone_layer, on_counted_rows
from ortsweep.compiler.fusions.cross_entropy.standard import Chunk, count_chunks, in_chunks, less_the_labels
from ortsweep.compiler.fusions.fusion import Fusion
from ortsweep.data.loader.feed import LABELS
from ortsweep.ir.dims import COUNTED, fixed_sizes, symbol
from ortsweep.ir.edit import Nodes, declare
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links, replace_writers
from ortsweep.ir.output_layer import Shaping, find_output_layer
from ortsweep.ir.places import COUNTED_PLACES
from ortsweep.ir.rewrite import Op
from ortsweep.objectives.distillation import GAINS, TEMPERATURE, WEIGHT, aligned, terms_of


class _Head(NamedTuple):
    """The teacher's output layer."""

    gemm: Op
    shaping: Shaping


def _fuse(model: ModelProto, facts: Facts, is_torch: bool = False) -> None:
    if not (matched := _match(Links(model), facts)):
        return
    (found, head), n = matched, Nodes("ortsweep/distillation")
    if not found.layer or not (count := count_chunks(found.layer)):
        return

    def chunked(found: CrossEntropy, n: Nodes) -> list[str]:
        gemm, x = head.gemm, head.gemm.x
        if found.layer and found.layer.rows == symbol(COUNTED):
            x = n.Gather(x, COUNTED_PLACES)
            model.graph.value_info.append(declare(x, np.float32, [found.layer.rows, gemm.shape()[1]]))
        if not is_torch:
            return in_chunks(model, count, partial(_of_chunk, head), found, n, x)
        attributes = {"teacher_transB": gemm.get("transB", 0), "teacher_shaping": [*map(float, head.shaping)]}
        return dense_for_torch(found, n, x, gemm.input(1), gemm.input(2), TEMPERATURE, WEIGHT, **attributes)

    made = on_counted_rows(model, found, n, chunked)
    renamed = {old: new for old, new in zip([GAINS, *found.layer.gradients], made, strict=True) if old}
    for old, new in renamed.items():
        n.rename(new, old)
    replace_writers(model, renamed, n.made)


def _match(links: Links, facts: Facts) -> tuple[CrossEntropy, _Head] | None:
    """Three nodes divide by the temperature: each model's logits, and the gradient of the student's."""
    if not (masking := links.only_consumer(GAINS, "Where")):
        return None
    divisions = links.consumers(TEMPERATURE, "Div")
    forward = [node for node in divisions if links.consumers(node.output[0], "LogSoftmax")]
    (backward,) = (node for node in divisions if node not in forward)
    teachers, students = sorted(forward, key=lambda node: len(links.consumers(node.output[0])))
    others = [node.output[0] for node in links.consumers(masking.input[0], "Where") if node.input[1] != GAINS]
    incoming, labels = sorted(others, key=lambda name: facts[name].dtype == np.int64)
    layer = lone_layer(links, facts, students.input[0], backward.output[0])
    found = CrossEntropy(students.input[0], labels, incoming, layer, 0.0, len(facts[LABELS].shape) > 1)

    aligning = links.producer(teachers.input[0], "Slice", "Pad")
    head = find_output_layer(links, facts, (aligning or teachers).input[0])
    if not head or head.product.op_type != "Gemm" or head.offsets is not None:
        return None
    gemm = Op(head.product, facts)
    return (found, _Head(gemm, head.shaping)) if head.bias == gemm.input(2) else None


def _of_chunk(head: _Head, chunk: Chunk, logits: str, labels: str, x: str) -> tuple[str, str]:
    n, like_logits, (gemm, shaping) = chunk.n, chunk.like_logits, head
    (own,) = fixed_sizes(gemm.output_shape[1:])
    teachers, _ = shaping.apply(n, chunk.layer(gemm, x), partial(chunk.declared, (chunk.rows, own)))
    teachers = aligned(n, teachers, own, chunk.classes, like_logits)
    terms = terms_of(n, logits, teachers, labels, like_logits, is_fused=True)
    of_teacher = like_logits(n.Sub(like_logits(n.Exp(terms.soft_logs)), terms.targets))
    of_teacher = like_logits(n.Mul(of_teacher, n.Mul(WEIGHT, TEMPERATURE)))
    of_labels = less_the_labels(chunk, like_logits(n.Exp(terms.logs)), labels)
    of_labels = like_logits(n.Mul(of_labels, n.Sub(np.float32(1), WEIGHT)))
    return terms.gains, like_logits(n.Add(of_teacher, of_labels))


# It comes before cross-entropy, which would match the labels' term alone.
FUSION = Fusion(50, standard=_fuse, native=_fuse, torch=partial(_fuse, is_torch=True))
