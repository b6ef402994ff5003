"""Undoes what exporters do to weights: they store them as nodes, drop or merge some, and copy shared ones."""

import ast
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from onnx import ModelProto, NodeProto, StringStringEntryProto, TensorProto, numpy_helper

from ortsweep.errors import list_some
from ortsweep.ir.edit import Nodes, attribute, replace_all
from ortsweep.ir.hollow import values_of_all
from ortsweep.ir.initializers import listed_parameters
from ortsweep.ir.program import PARAMETERS_KEY

logger = logging.getLogger(__name__)

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SCOPES = "pkg.torch.onnx.name_scopes"


def restore_weights(model: ModelProto) -> None:
    """Gives each parameter of the original model an initializer of its own again. Changes the model."""
    if listed_parameters(model) is not None:  # our own export, which merges and copies nothing
        return
    _constants_to_initializers(model)
    _warn_of_folded_batch_norm(model)
    restored = _restore_zero_biases(model)
    if restored:
        logger.info("Restored biases of zero that the exporter had dropped: %s", list_some(restored, most=99))
    origins = _parameter_origins(model)
    split = _split_identities(model) | _split_by_module(model, origins)
    if split:
        logger.info("Separated from equal initializers that the exporter had merged: %s", list_some(split, most=99))
    _tie_transposed_copies(model)
    if origins is not None:
        _tie_repeated_rows(model, {name for name, sources in origins.items() if sources != [name]})
        learnt = [*origins, *(copy for copy, source in split.items() if source in origins)]
        model.metadata_props.add(key=PARAMETERS_KEY, value=json.dumps(learnt))


def _metadata(entries: Iterable[StringStringEntryProto], key: str) -> str:
    return next((each.value for each in entries if each.key == key), "")


def _listed(entries: Iterable[StringStringEntryProto], key: str) -> list[str]:
    try:
        return [str(each) for each in ast.literal_eval(_metadata(entries, key))]
    except (SyntaxError, ValueError, TypeError):
        return []


def _floats(model: ModelProto) -> dict[str, np.ndarray]:
    tensors = (each for each in model.graph.initializer if each.data_type == TensorProto.FLOAT)
    return values_of_all(tensors)


def _is_uniform(values: np.ndarray) -> bool:
    """Its two ends spare reading nearly any weight that is not."""
    has_equal_ends = values.ndim > 0 and values.size > 0 and values.flat[0] == values.flat[-1]
    return bool(has_equal_ends and values.min() == values.max())


def _constants_to_initializers(model: ModelProto) -> None:
    graph, kept = model.graph, []
    outputs = {each.name for each in graph.output}
    for node in graph.node:
        tensor = attribute(node, "value")
        if floats := attribute(node, "value_floats"):
            tensor = numpy_helper.from_array(np.array(floats, np.float32))
        is_lifted = node.op_type == "Constant" and node.output[0] not in outputs
        if is_lifted and tensor is not None and tensor.data_type == TensorProto.FLOAT and tensor.dims:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = node.output[0]
        else:
            kept.append(node)
    replace_all(graph.node, kept)


def _declared_parameters(model: ModelProto) -> list[str]:
    return re.findall(r"PARAMETER target='(.*?)'", _metadata(model.graph.metadata_props, _SIGNATURE))


def _parameter_origins(model: ModelProto) -> dict[str, list[str]] | None:
    """For each initializer made from parameters, their names. Only torch's newer exporter records this."""
    if not (parameters := set(_declared_parameters(model))):
        return None
    folded = {each.name: _listed(each.metadata_props, _FOLDED_FROM) for each in model.graph.value_info}
    origins = {}
    for name in _floats(model):
        # `<weight>_bias` is the bias that a convolution gets when BatchNorm is folded into it.
        sources = [name] if name.removesuffix("_bias") in parameters else folded.get(name, [])
        if name in parameters or sources == [name] or parameters.intersection(sources):
            origins[name] = [name] if name in parameters else sources
    return origins


def _warn_of_folded_batch_norm(model: ModelProto) -> None:
    """The newer exporter still declares the statistics. The older one renames both tensors of the convolution."""
    declared = re.findall(r"BUFFER target='.*?running_mean'", _metadata(model.graph.metadata_props, _SIGNATURE))
    remaining = sum(node.op_type == "BatchNormalization" for node in model.graph.node)
    renamed = any(sum(name.startswith("onnx::Conv_") for name in node.input[1:]) == 2 for node in model.graph.node)
    if renamed or len(declared) > remaining:
        logger.warning(
            "The exporter folded BatchNorm into the layers before it, so the model trains without it. "
            "To keep it, export in training mode, or give the module as `model.factory`."
        )


def _restore_zero_biases(model: ModelProto) -> list[str]:
    """The newer exporter drops an optional bias that is all zeros, as a fresh one often is."""
    shapes = {each.name: each.dims for each in model.graph.initializer}
    lost, sizes = set(_declared_parameters(model)) - shapes.keys(), {}
    for node in model.graph.node:
        if node.op_type not in ("Gemm", "Conv", "ConvTranspose") or len(node.input) != 2:
            continue
        weight = node.input[1]
        if weight in shapes and (bias := f"{weight.removesuffix('weight')}bias") in lost:
            outputs_first = node.op_type == "Conv" or attribute(node, "transB", 0)
            sizes[bias] = shapes[weight][0] if outputs_first else shapes[weight][1] * attribute(node, "group", 1)
            node.input.append(bias)
    model.graph.initializer.extend(numpy_helper.from_array(np.zeros(n, np.float32), name) for name, n in sizes.items())
    return list(sizes)


def _split_identities(model: ModelProto) -> dict[str, str]:
    """The older exporter stores equal weights, such as fresh biases, once, and reaches the others through Identity.

    Weights that are tied on purpose look the same, but are not filled with a single value.
    """
    floats, outputs = _floats(model), {each.name for each in model.graph.output}
    split = {
        node.output[0]: node.input[0]
        for node in model.graph.node
        if node.op_type == "Identity" and node.input[0] in floats and node.output[0] not in outputs
        if _is_uniform(floats[node.input[0]])
    }
    model.graph.initializer.extend(numpy_helper.from_array(floats[source], copy) for copy, source in split.items())
    replace_all(model.graph.node, (node for node in model.graph.node if split.keys().isdisjoint(node.output)))
    return split


def _split_by_module(model: ModelProto, origins: dict[str, list[str]] | None) -> dict[str, str]:
    """The newer exporter lets all modules read the one copy. A module that is called twice keeps one weight."""
    floats, split = _floats(model), {}
    uses: dict[str, dict[tuple[str, str, int], list[NodeProto]]] = defaultdict(lambda: defaultdict(list))
    for node in model.graph.node:
        module = "".join(_listed(node.metadata_props, _SCOPES)[-2:-1])
        for slot, name in enumerate(node.input):
            is_statistic = node.op_type == "BatchNormalization"
            if name in floats and (name in (origins or {}) or is_statistic) and _is_uniform(floats[name]):
                uses[name][module, node.op_type, slot].append(node)

    lost = set(_declared_parameters(model)).difference(*(origins or {}).values())
    for name, groups in uses.items():
        owner_first = sorted(groups, key=lambda use: use[0] != name.rpartition(".")[0])
        for number, (module, operator, slot) in enumerate(owner_first[1:], 2):
            original = f"{module}.{'weight' if floats[name].flat[0] else 'bias'}"
            copy = original if original in lost and original not in split and slot < 3 else f"{name}#{number}"
            model.graph.initializer.append(numpy_helper.from_array(floats[name], copy))
            split[copy] = name
            for node in groups[module, operator, slot]:
                node.input[slot] = copy
    return split


def _replace_initializer(model: ModelProto, name: str, nodes: Nodes, table: np.ndarray | None = None) -> None:
    """Its readers read the last of `nodes` from now on. With a `table`, the initializer stays and holds that."""
    graph = model.graph
    index = next(index for index, each in enumerate(graph.initializer) if each.name == name)
    if table is None:
        del graph.initializer[index]
    else:
        graph.initializer[index].CopyFrom(numpy_helper.from_array(table, name))
    for node in graph.node:
        replace_all(node.input, (nodes.made[-1].output[0] if each == name else each for each in node.input))
    replace_all(graph.node, [*nodes.made, *graph.node])


def _tie_transposed_copies(model: ModelProto) -> None:
    """Folding the transpose of an embedding that is also the output layer makes two weights of one."""
    floats = {
        name: values
        for name, values in _floats(model).items()
        if values.ndim == 2 and values.size and not _is_uniform(values)
    }
    for table in {node.input[0] for node in model.graph.node if node.op_type == "Gather"} & floats.keys():
        for name, values in floats.items():
            is_alike = values.shape == floats[table].shape[::-1] and values.flat[-1] == floats[table].flat[-1]
            if name != table and is_alike and np.array_equal(values, floats[table].T):
                nodes = Nodes(name)
                nodes.Transpose(table, perm=[1, 0])
                _replace_initializer(model, name, nodes)
                logger.info("Tied again: %s is the transpose of %s.", name, table)


def _tie_repeated_rows(model: ModelProto, folded: set[str]) -> None:
    """Folding a look-up or a broadcast of a small weight copies its rows. The copies must not drift apart."""
    added = {name for node in model.graph.node if node.op_type in ("Add", "Concat") for name in node.input}
    for name, values in _floats(model).items():
        if name not in folded & added or values.ndim < 3:
            continue
        # In a weight filled with one value, only the copies along the batch are surely copies.
        axes = [None] if _is_uniform(values) else [values.ndim - 1, 1]
        for axis in axes:
            rows = values.reshape(len(values), -1) if axis is None else np.moveaxis(values, axis, -1)
            table, places = np.unique(rows.reshape(-1, rows.shape[-1]), axis=0, return_inverse=True)
            if len(table) < places.size and table.shape[1] > 1:
                nodes = Nodes(name)
                gathered = nodes.Gather(name, places.reshape(rows.shape[:-1]).astype(np.int64))
                if axis is None:
                    nodes.Reshape(gathered, values.shape)
                else:
                    nodes.Transpose(
                        gathered, perm=np.insert(np.arange(values.ndim - 1), axis, values.ndim - 1).tolist()
                    )
                _replace_initializer(model, name, nodes, table)
                logger.info("Tied again: %s held copies of %d rows.", name, len(table))
                break
