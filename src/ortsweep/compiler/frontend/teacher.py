"""Makes a teacher's graph of evaluation mode part of the graph that trains.

Its weights are inputs as frozen ones are, so all later passes treat it as they treat the student.
"""

import heapq
from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.adapters.choosing import layers_to_quantize
from ortsweep.compiler.compilation import Fitting
from ortsweep.compiler.frontend import passes
from ortsweep.compiler.frontend.inputs import model_inputs, running_on_samples
from ortsweep.compiler.infer import infer_facts
from ortsweep.compiler.options import CompileOptions
from ortsweep.compiler.quantizing import quantize
from ortsweep.config.values import show
from ortsweep.errors import UserError
from ortsweep.ir import teacher
from ortsweep.ir.dims import fixed_sizes
from ortsweep.ir.edit import Nodes, copy_of, declare, replace_all
from ortsweep.ir.exported import BRANCHES_KEY, INDEPENDENCE_KEY, LENGTH_KEY, read_metadata, write_metadata
from ortsweep.ir.initializers import Initializers
from ortsweep.ir.links import rename_tensors
from ortsweep.objectives.distillation import aligned
from ortsweep.store.blueprint import BLUEPRINT, Roles


def add_teacher(c: Fitting) -> None:
    """Gives the graph the tensor `teacher.TARGETS`, and any input that only the teacher takes."""
    if not c.paths.teacher:
        return
    c.teacher = t = _loaded(c)
    further = [each for each in t.inputs if all(each.name != own.name for own in c.inputs)]
    c.inputs = [*c.inputs[:-1], *further, c.inputs[-1]]
    c.of_any_length |= {
        each.name: t.of_any_length[each.name] for each in further if c.of_any_length and t.of_any_length
    }
    c.sample_batches = c.read_sample_batches()
    c.weights |= (weights := teacher.prefixed(t.weights))
    c.of_teacher = list(weights)
    _keep_what_holds_for_both(c, t.forward)

    students, logits = c.scores().shape, _merge(c.forward, t)
    runs = [batch | c.weights for batch in c.sample_batches]
    with running_on_samples():
        teachers = infer_facts(c.forward, runs, c.memo)[logits].shape
    if teachers[:-1] != students[:-1]:
        raise UserError(
            f"{show('loss_args.teacher', c.options.loss_args['teacher'])} gives logits of the shape {list(teachers)}, "
            f"and the student {list(students)}. Choose a teacher for the same task."
        )
    n, (own, classes) = Nodes("ortsweep/targets"), fixed_sizes([teachers[-1], students[-1]])
    n.rename(aligned(n, n.Reshape(logits, [-1, own]), own, classes), teacher.TARGETS)
    c.forward.graph.node.extend(n.made)
    c.forward.graph.output.append(declare(teacher.TARGETS, np.float32, [None, classes]))
    c.model_facts = infer_facts(c.forward, runs, c.memo)


def _loaded(c: Fitting) -> Fitting:
    """The teacher goes through the first passes as a model of its own, of which nothing trains."""
    assert c.paths.teacher
    paths = replace(c.paths, model=c.paths.teacher, artifacts=c.paths.artifacts / teacher.FOLDER)
    options = CompileOptions(is_exported=True, quantization=c.options.loss_args.get("teacher_quantization"))
    t = Fitting(options, paths=paths, shards=c.shards)
    paths.artifacts.mkdir(exist_ok=True)
    passes.load(t)
    passes.hash_model(t)
    found = Initializers.of(t.forward)
    _, t.frozen, _ = found.divide((), ())
    if options.quantization:
        models = list(filter(None, [t.forward, t.evaluation_mode]))
        layers = layers_to_quantize(models, found, Roles.load(paths.model.with_name(BLUEPRINT)))
        t.quantized = {name: layers[name] for name in t.frozen if name in layers}
    t.inputs, _ = model_inputs(t.forward, c.shards, _of_inputs(c, t.forward), needs_labels=False)
    passes.turn_weights_into_inputs(t)
    quantize(t, "loss_args.teacher_quantization")
    passes.derive_inference_graph(t)
    return t


def _of_inputs(c: Fitting, model: ModelProto) -> dict[str, str]:
    own = {each.name for each in model.graph.input}
    return {feature: name for feature, name in c.options.input_name_map.items() if name in own}


def _keep_what_holds_for_both(c: Fitting, other: ModelProto) -> None:
    """The compiler and the guard take an export's word for these."""
    for model in (c.forward, c.inference):
        both = [
            x for x in read_metadata(model, INDEPENDENCE_KEY, []) if x in read_metadata(other, INDEPENDENCE_KEY, [])
        ]
        write_metadata(model, INDEPENDENCE_KEY, both or None)
        write_metadata(model, BRANCHES_KEY, read_metadata(model, BRANCHES_KEY) or read_metadata(other, BRANCHES_KEY))
        if not read_metadata(other, LENGTH_KEY):
            write_metadata(model, LENGTH_KEY, None)


def _merge(model: ModelProto, t: Fitting) -> str:
    """Returns the name of the teacher's logits."""
    graph, other = model.graph, copy_of(t.inference).graph
    own = [*t.weights, *(each.name for each in other.initializer), *(x for node in other.node for x in node.output)]
    rename_tensors(other, {name: teacher.PREFIX + name for name in own if name})
    for each in [*other.node, *other.initializer]:
        each.name = each.name and teacher.PREFIX + each.name
    declared, domains = {each.name for each in graph.input}, {each.domain for each in model.opset_import}
    graph.input.extend(each for each in other.input if each.name not in declared)
    graph.initializer.extend(other.initializer)
    model.opset_import.extend(each for each in t.inference.opset_import if each.domain not in domains)
    replace_all(graph.node, _side_by_side(list(graph.node), list(other.node)))
    return str(other.output[0].name)


def _side_by_side(students: list[NodeProto], teachers: list[NodeProto]) -> list[NodeProto]:
    """A pipeline is cut in this order, so each stage gets a share of both, and the last has both output layers."""
    head = max((place for place, node in enumerate(teachers) if node.op_type in ("MatMul", "Gemm")), default=0)
    timed = ([(place / len(nodes), node) for place, node in enumerate(nodes)] for nodes in (students, teachers[:head]))
    return [*(node for _, node in heapq.merge(*timed, key=lambda each: each[0])), *teachers[head:]]
