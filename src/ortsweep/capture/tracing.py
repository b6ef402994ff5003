"""One trace of a module, in one mode, with all that the tracer would drop in silence put back."""

import functools
import inspect
import io
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, TypeVar
from unittest import mock

import onnx
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ortsweep.capture.experts import experts_run_densely
from ortsweep.capture.gradients import STOP_ATTRIBUTE, custom_gradients_kept, overwritten, stopped
from ortsweep.capture.lazy_weights import LazyWeight
from ortsweep.capture.module_state import buffers_restored, own_globals, owner_of
from ortsweep.capture.outputs import arranged_outputs
from ortsweep.capture.probing import Findings
from ortsweep.capture.replacements import REPLACEMENTS
from ortsweep.capture.replacements.chance import bernoulli_kept
from ortsweep.capture.replacements.layers import attention_replaced, batch_norm_in_plain_operators
from ortsweep.capture.replacements.sizes import with_sizes_as_constants
from ortsweep.capture.source import Source
from ortsweep.capture.watching import READING, caller, writes_in_place
from ortsweep.errors import UserError
from ortsweep.ir.dims import BATCH
from ortsweep.ir.edit import OPSET, attribute, replace_all
from ortsweep.ir.exported import SIZES_KEY, mark_as_stop, next_value, write_metadata
from ortsweep.logs import without_native_logging

logger = logging.getLogger(__name__)

T = TypeVar("T")

OUTPUT = "output"  # the name of the graph's first output
_LARGEST_INFERRED = 2**16  # elements


class _Faithful(TorchFunctionMode):
    """Sees each call that the module makes, and hands the tracer one that means the same after the export."""

    def __init__(self) -> None:
        super().__init__()
        self.state = set[Tensor]()
        self.scratch: dict[Tensor, Tensor] = {}  # what each such buffer holds. The exporter cannot write to one
        self.has_packed = False
        self.has_read = False  # whether the user's code took a Python value from a tensor, which a size is here too
        self._originals = WeakIdKeyDictionary()  # in PyTorch a detached tensor shares its memory, and here it is a copy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        name = getattr(func, "__name__", "")
        self.has_packed |= name == "_pack_padded_sequence"
        self.has_read |= name in {*READING, "__len__"} and not caller()[1]
        if torch.is_autocast_enabled("cpu"):
            raise UserError("`forward` turns on `torch.autocast`. Leave that out, and set `use_mixed_precision: true`.")
        is_write = isinstance(first, Tensor) and writes_in_place(name)
        is_activation = isinstance(first, Tensor) and first.grad_fn is not None
        if isinstance(out := kwargs.get("out"), Tensor):
            return out.copy_(
                self.__torch_function__(func, types, args, {k: v for k, v in kwargs.items() if k != "out"})
            )
        if func in (Tensor.detach, torch.detach, Tensor.data.__get__):  # type: ignore[attr-defined]
            copy = stopped(first)
            if is_activation:
                self._originals[copy] = first
            return copy
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return overwritten(*args) if is_activation else args[0].copy_(stopped(args[1]))
        if func is Tensor.detach_:
            return args[0].copy_(stopped(first))
        if is_write and is_activation and not torch.is_grad_enabled():
            self._call(func, (copy := stopped(first), *args[1:]), kwargs, is_write)
            return overwritten(args[0], copy)
        result = self._call(func, args, kwargs, is_write)
        if is_write and first in self._originals:
            overwritten(self._originals[first], args[0])
        return result

    def _call(self, func: Any, args: Any, kwargs: Any, is_write: bool) -> Any:
        if not torch.is_grad_enabled() and getattr(func, "__name__", "") != "__get__":
            args, kwargs = (*args[:is_write], *tree_map(stopped, args[is_write:])), tree_map(stopped, kwargs)
        if func is Tensor.copy_ and args[0] in self.scratch:
            self.scratch[args[0]] = args[1].to(args[0].dtype).expand(args[0].shape).clone()
            return args[0]
        if self.scratch:
            args, kwargs = tree_map_only(Tensor, lambda x: self.scratch.get(x, x), (args, kwargs))
        args, kwargs = with_sizes_as_constants(func, args, kwargs)
        if func is torch.nn.functional.batch_norm and (args[1] is None or args[1] in self.state):
            return batch_norm_in_plain_operators(*args, **kwargs)
        if func in REPLACEMENTS and (result := REPLACEMENTS[func](*args, **kwargs)) is not None:
            return result
        return func(*args, **kwargs)


def trace(source: Source, training: bool, findings: Findings) -> onnx.ModelProto:
    """Returns the module's graph in that mode. Its weights and buffers are inputs, under their own names.

    The first output is the loss's. In training the last ones are the values that the module's state ends with.
    """
    return _sparing_activations(lambda: _trace(source, training, findings))


def run_in_tracer(source: Source, findings: Findings, modes: list[TorchFunctionMode]) -> list[Tensor]:
    """Returns the outputs in evaluation mode, as a trace computes them under these modes, but makes no graph."""

    def run() -> list[Tensor]:
        with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
            stack.enter_context(_prepared(source, False, findings, [OUTPUT], _Faithful()))
            for each in modes:
                stack.enter_context(each)
            return list(torch.jit._get_trace_graph(source.module, tuple(x.clone() for x in source.inputs.values()))[1])

    return _sparing_activations(run)


def _sparing_activations(run: Callable[[], T]) -> T:
    def refuse(_: None) -> Tensor:
        raise _TakesGradient

    # A trace must see which tensors have a gradient. It need not keep all activations unless it takes one.
    with suppress(_TakesGradient), torch.autograd.graph.saved_tensors_hooks(lambda _: None, refuse):
        return run()
    return run()


class _TakesGradient(Exception):
    """A backward pass ran during the trace, as it does to check an autograd.Function."""


@contextmanager
def _prepared(source: Source, training: bool, findings: Findings, names: list[str], mode: _Faithful) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(buffers_restored(source.module))
        if not source.is_scripted:
            stack.enter_context(_called_faithfully(source, training, findings, names, mode))
        stack.enter_context(bernoulli_kept())
        stack.enter_context(attention_replaced())
        stack.enter_context(experts_run_densely(source.module))
        yield


def _trace(source: Source, training: bool, findings: Findings) -> onnx.ModelProto:
    module, serialized, names, mode = source.module, io.BytesIO(), [OUTPUT], _Faithful()
    with ExitStack() as stack:
        stack.enter_context(_prepared(source, training, findings, names, mode))
        stack.enter_context(mock.patch.object(torch._C, "_jit_onnx_log"))  # which prints the whole graph on a failure
        stack.enter_context(_inferring_shapes_without_weights())
        stack.enter_context(_keeping_lazy_weights_apart())
        stack.enter_context(mock.patch.object(torch.jit._trace, "_create_interpreter_name_lookup_fn", _without_names))
        stack.enter_context(without_native_logging())
        stack.enter_context(_explaining_failures(source, mode))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", torch.jit.TracerWarning)
        # Constant folding, and a root module that is not training, each make the exporter merge or rename weights.
        torch.onnx.export(
            module.train(training) if source.is_scripted else module,
            tuple(each.clone() for each in source.inputs.values()),
            serialized,  # type: ignore[arg-type]
            dynamo=False,
            export_params=False,
            do_constant_folding=False,
            keep_initializers_as_inputs=source.is_scripted,  # its root is not training in evaluation mode
            training=torch.onnx.TrainingMode.PRESERVE if source.is_scripted else torch.onnx.TrainingMode.TRAINING,
            opset_version=OPSET,
            input_names=list(source.inputs),
            output_names=names,
            dynamic_axes={name: {0: str(BATCH), **source.free_axes.get(name, {})} for name in source.inputs},
        )
    # Nearly all are about comparing shapes. Probing reports the others, and the guard finds what they would break.
    for doubt in dict.fromkeys(f"{each.filename}, line {each.lineno}: {each.message}" for each in caught):
        logger.debug("%s", doubt)
    model = onnx.load_from_string(serialized.getvalue())
    write_metadata(model, SIZES_KEY, mode.has_read or None)
    for node in model.graph.node:
        if node.op_type == "Identity" and attribute(node, STOP_ATTRIBUTE):
            replace_all(node.attribute, [])
            mark_as_stop(node)
    return model


def _inferring_shapes_without_weights() -> AbstractContextManager[Any]:
    """torch's inference computes all that depends on weights alone, and so copies each one that is transposed."""
    infer = torch._C._jit_pass_onnx_graph_shape_type_inference

    def without_weights(graph: Any, values: dict[str, Any], opset: int) -> None:
        large = {name for name, x in values.items() if isinstance(x, Tensor) and x.numel() > _LARGEST_INFERRED}
        infer(graph, {name: x for name, x in values.items() if name not in large or not x.is_floating_point()}, opset)

    return mock.patch.object(torch._C, "_jit_pass_onnx_graph_shape_type_inference", without_weights)


def _keeping_lazy_weights_apart() -> AbstractContextManager[Any]:
    """The exporter merges weights of one shape that lie at one address, and no lazy weight has an address."""
    merge = torch._C._jit_pass_onnx_deduplicate_initializers

    def merge_others(graph: Any, values: dict[str, Any], is_training: bool) -> dict[str, Any]:
        lazy = {name: x for name, x in values.items() if isinstance(x, LazyWeight)}
        return merge(graph, {name: x for name, x in values.items() if name not in lazy}, is_training) | lazy

    return mock.patch.object(torch._C, "_jit_pass_onnx_deduplicate_initializers", merge_others)


def _without_names() -> Callable[[Tensor], str]:
    """The tracer would search Python's frames for a name for each value, which the exporter then replaces."""
    return lambda _: ""


@contextmanager
def _explaining_failures(source: Source, mode: _Faithful) -> Iterator[None]:
    try:
        yield
    except (torch.onnx.errors.OnnxExporterError, TypeError) as error:
        needs_constant = re.search(r"^[a-z]s?_\(\): incompatible|is not constant|type 'onnx::Constant'", str(error))
        if isinstance(error, TypeError) and not needs_constant:
            raise
        logger.info("The exporter's traceback:", exc_info=True)
        if needs_constant:
            raise UserError(
                f"The model cannot be exported. `{_translated_last(error)}` is given a tensor or a tensor's size "
                "where ONNX takes only a constant. Give it a Python number, such as `int(x.shape[1])`."
            ) from None
        named = re.search(r"operator '(\w+::\w+)' to ONNX opset", str(error))
        first_sentence = re.split(r"\. |\[Caused", str(error))[0]
        problem = f"has no translation of {named[1]}" if named else f"says: {first_sentence}"
        raise UserError(
            f"{source.subject} cannot be exported. torch's exporter {problem}. Write that part with other operators."
        ) from None
    except RuntimeError:
        if not mode.has_packed:
            raise
        logger.info("The exporter's traceback:", exc_info=True)
        raise UserError(
            "A packed sequence can be exported only if it goes straight into a recurrent layer, and the model uses "
            "what `pad_packed_sequence` makes of that layer's output. Take the last step from there."
        ) from None


def _translated_last(error: Exception) -> str:
    """The operator at which the exporter failed."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    nodes = [each.f_locals["node"] for each in frames if each.f_code.co_name == "_run_symbolic_function"]
    return str(nodes[-1].kind()) if nodes else "An operator"


@contextmanager
def _called_faithfully(
    source: Source, training: bool, findings: Findings, names: list[str], mode: _Faithful
) -> Iterator[None]:
    """Wraps the call of the module itself, since a parent module would change every name. Fills in `names`."""
    module, state = source.module, findings.state
    places = [owner_of(module, name) for name in state]
    original = module._call_impl

    def call(*values: Tensor) -> tuple[Tensor, ...]:
        positional, named = source.as_arguments(dict(zip(source.inputs, values, strict=True)))
        module.train(training)
        for owner, last in places:
            owner._buffers[last] = owner.get_buffer(last).clone()  # the tracer follows writes only to its own tensors
        mode.state = {owner.get_buffer(last) for owner, last in places}
        mode.scratch = {buffer: buffer for buffer in map(module.get_buffer, findings.scratch)}
        try:
            with mode, custom_gradients_kept():
                result = original(*positional, **named)
        finally:
            module.training = True
        outputs = arranged_outputs(result, source.output, source.loss)
        taken = {OUTPUT, *source.inputs, *module.state_dict()}
        others = [key if key.isidentifier() and key not in taken else f"{OUTPUT}.{key}" for key in list(outputs)[1:]]
        following = {next_value(name): module.get_buffer(name).clone() for name in state if training}
        names[1:] = [*others, *following]
        return (*outputs.values(), *following.values())

    # The exporter fills in the defaults of `forward`, and would trace them as inputs.
    forward: Any = functools.partial(module.forward)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    forward.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in source.inputs])
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(vars(module), _call_impl=call, forward=forward))
        for names_of_file in own_globals(module):
            stack.enter_context(with_traced_lengths(names_of_file))
        for owner, last in places:  # only what is in the state dict becomes an input
            hidden = owner._non_persistent_buffers_set - {last}
            stack.enter_context(mock.patch.object(owner, "_non_persistent_buffers_set", hidden))
        yield


@contextmanager
def with_traced_lengths(names: dict[str, Any]) -> Iterator[None]:
    """Python's own `len` must return an int, which would freeze the batch size."""

    def length(sized: Any) -> Any:
        return sized.shape[0] if isinstance(sized, Tensor) else len(sized)

    is_ours = names.setdefault("len", length) is length
    try:
        yield
    finally:
        if is_ours:
            del names["len"]
