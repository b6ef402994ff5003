"""Has Inductor write a region's Triton kernels for an H100, on a machine that has none."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from ortsweep.runtime.torch.regions.inductor import lowered

aten = torch.ops.aten

_H100 = {"major": 9, "multi_processor_count": 132, "regs_per_multiprocessor": 65536, "warp_size": 32}
_H100 |= {"max_threads_per_multi_processor": 2048}


def _indexed(x, key):
    key = key if isinstance(key, tuple) else (key,)
    if any(isinstance(each, torch.Tensor) for each in key):
        return aten.index(x, [each if isinstance(each, torch.Tensor) else None for each in key])
    axis = 0
    for place, each in enumerate(key):
        if each is Ellipsis:
            axis = x.ndim - sum(later is not None for later in key[place + 1 :])
        elif isinstance(each, int):
            x = x.select(axis, each)
        else:
            x = x.unsqueeze(axis) if each is None else aten.slice(x, axis, each.start, each.stop, each.step or 1)
            axis += 1
    return x


# These methods of a tensor ask for CUDA's libraries, and their operators do not.
METHODS = {
    "__getitem__": _indexed,
    "__invert__": lambda x: aten.bitwise_not(x),
    "contiguous": lambda x, **options: aten.contiguous(x, **options),
    "copy_": lambda *tensors: aten.copy_(*tensors),
}


class _Written(Exception):
    pass


def triton_code(*arguments):
    """Takes what `lowered` takes. Whatever Inductor assumes of the sizes is then among the region's guards."""
    written = []

    def stop(graph):
        written.append(graph.codegen()[0].value)
        raise _Written

    answers = {
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": "fake",
        "torch._inductor.compile_fx._check_triton_bf16_support": None,
        "torch.cuda.get_device_properties": SimpleNamespace(**_H100, minor=0, name="H100", gcnArchName="H100"),
        "torch.cuda.current_device": 0,
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, return_value=answer))
        for kind in (FakeTensor, FunctionalTensor):
            stack.enter_context(mock.patch.multiple(kind, create=True, **METHODS))
        properties = DeviceProperties(type="cuda", index=0, cc=90, **_H100)
        stack.enter_context(mock.patch.object(DeviceProperties, "create", return_value=properties))
        stack.enter_context(mock.patch.object(GraphLowering, "compile_to_module", stop))
        # Folding would compute on the GPU.
        stack.enter_context(torch._inductor.config.patch(fx_graph_cache=False, joint_graph_constant_folding=False))
        try:
            lowered(*arguments)
        except Exception:
            if not written:
                raise
    return written[0]
