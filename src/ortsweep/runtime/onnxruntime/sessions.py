"""Opening and running graphs in ONNX Runtime."""

import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto

from ortsweep.errors import UserError, first_line
from ortsweep.ir.edit import copy_of, replace_all
from ortsweep.ir.exported import read_metadata
from ortsweep.ir.program import NATIVE_DOMAIN, REPEATS_KEY
from ortsweep.runtime.onnxruntime.importing import onnxruntime

CUDA_PROVIDER = "CUDAExecutionProvider"
_FATAL_ONLY = 4  # errors arrive as exceptions
_REGISTERING = threading.Lock()


@dataclass(frozen=True)
class Gpu:
    """The GPU that a rank uses, and how it may use it."""

    index: int
    stream: int  # torch's too, so that each sees the other's work in order
    memory_limit: int | None  # bytes, for all sessions together
    allows_tf32: bool = False
    is_deterministic: bool = True


def open_session(
    model: ModelProto | Path, threads: int, optimize: bool = True, gpu: Gpu | None = None, share_memory: bool = False
) -> onnxruntime.InferenceSession:
    """Opens a graph in ONNX Runtime, on the CPU or on `gpu`.

    Sessions that share memory use one arena, which lasts as long as the process. On a GPU, all do.
    """
    options = _options(threads, optimize)
    if isinstance(model, ModelProto) and any(each.domain == NATIVE_DOMAIN for each in model.opset_import):
        from ortsweep.runtime.onnxruntime.native_library import native_library, tell_threads  # imports torch

        options.register_custom_ops_library(str(native_library()))
        tell_threads(threads)
    source = model.SerializeToString() if isinstance(model, ModelProto) else str(model)
    repeats = isinstance(model, ModelProto) and read_metadata(model, REPEATS_KEY)
    opened = functools.partial(
        onnxruntime.InferenceSession, disabled_optimizers=["CommonSubexpressionElimination"] if repeats else None
    )
    if gpu or share_memory:
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.enable_mem_pattern = False  # it would allocate all of a run's memory a second time, in one block
        # It would keep a dead tensor's memory for a much later one of the same shape. The arena reuses it at once.
        options.enable_mem_reuse = False
    if gpu is None:
        if share_memory:
            with _REGISTERING:  # ranks may be threads
                _share_cpu_memory()
        return opened(source, options, providers=["CPUExecutionProvider"])
    with _REGISTERING:
        _share_gpu_memory(gpu.index, gpu.memory_limit)
    options.use_deterministic_compute = gpu.is_deterministic
    cuda = {"device_id": gpu.index, "user_compute_stream": str(gpu.stream), "use_tf32": int(gpu.allows_tf32)}
    session = opened(source, options, providers=[(CUDA_PROVIDER, cuda)], enable_fallback=0)
    if CUDA_PROVIDER not in session.get_providers():
        raise _unusable("see its messages above")
    return session


def _options(threads: int, optimize: bool) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # which is the order in the file
    # Between runs the cores belong to the optimizer.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


@functools.cache
def _share_cpu_memory() -> None:
    kinds = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    # By default a tensor keeps the whole of a free block that is up to twice its size.
    arena = onnxruntime.OrtArenaCfg({"max_dead_bytes_per_chunk": 4096})
    onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", *kinds), arena)


@functools.cache
def _share_gpu_memory(index: int, limit: int | None) -> None:
    """One arena for the process. Each session would otherwise keep its own peak, and have the whole limit."""
    if limit:
        import torch

        limit = max(limit - torch.cuda.memory_reserved(index), 1)  # torch holds the weights, gradients and moments
    kinds = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, index, onnxruntime.OrtMemType.DEFAULT
    arena = onnxruntime.OrtArenaCfg({"max_mem": limit or 0, "arena_extend_strategy": 1})  # grows by what is asked for
    try:
        onnxruntime.create_and_register_allocator_v2(
            CUDA_PROVIDER, onnxruntime.OrtMemoryInfo("Cuda", *kinds), {"device_id": str(index)}, arena
        )
    except Exception as error:  # its exceptions share no base class
        raise _unusable(first_line(error)) from None


def _unusable(reason: str) -> UserError:
    return UserError(
        f"ONNX Runtime cannot use the GPU: {reason}. "
        "Install the CUDA and cuDNN libraries that onnxruntime-gpu was built for, or set `device: cpu`."
    )


def uploaded(values: Mapping[str, np.ndarray], gpu: Gpu | None) -> Mapping[str, Any]:
    """Returns the values on the GPU, if there is one, so that many calls of `run` need no copy."""
    if gpu is None:
        return values
    return {name: onnxruntime.OrtValue.ortvalue_from_numpy(each, "cuda", gpu.index) for name, each in values.items()}


def run(session: onnxruntime.InferenceSession, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Runs a session, and returns all its outputs by name. `values` may hold more than the graph takes."""
    inputs = {each.name: values[each.name] for each in session.get_inputs()}
    outputs = zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True)
    # An output that is an input points into that array, and does not keep it alive.
    return {name: each.copy() if name in inputs else each for name, each in outputs}


def watching(model: ModelProto, tensors: Sequence[str], threads: int) -> onnxruntime.InferenceSession:
    """A session whose outputs are these tensors, from anywhere in the graph."""
    probe = copy_of(model)
    replace_all(probe.graph.output, (ValueInfoProto(name=name) for name in dict.fromkeys(tensors)))
    return open_session(probe, threads, optimize=False)


@contextmanager
def failing_as(problem: str, remedy: str) -> Iterator[None]:
    """Turns any exception within into a UserError, since those of ONNX Runtime share no base class."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{problem}: {str(error).strip()}\n{remedy}.") from None
