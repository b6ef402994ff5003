"""The compiled kernels, and the choice of kernels for a device."""

import functools
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ortsweep.extensions import build
from ortsweep.optim.fallback import TorchKernels
from ortsweep.optim.kernels import Kernels, Rule, Scalars
from ortsweep.optim.table import TensorTable

logger = logging.getLogger(__name__)

SOURCE_DIR = Path(__file__).parent / "csrc"
NVCC_FLAGS = ("-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fvisibility=hidden")


def prepare(device: torch.device | str = "cpu") -> str:
    """Builds or loads the kernels. Returns "native", or "torch" if they cannot be built."""
    return kernels_for(torch.device(device).type).backend


@functools.cache
def kernels_for(device_type: str) -> Kernels:
    """The compiled kernels for "cpu" or "cuda". If they cannot be built, those in plain torch, with a warning."""
    try:
        return NativeKernels(build.load(library_for(device_type)))
    except build.BuildError as error:
        logger.warning("The optimizer uses plain torch on %s, which is slower, because %s", device_type, error)
        return TorchKernels()


def library_for(device_type: str) -> build.Library:
    """What to build for a type of device. Raises BuildError if it has no native kernels."""
    if device_type not in ("cpu", "cuda"):
        raise build.BuildError("there are native kernels only for the CPU and CUDA.")
    return cuda_library() if device_type == "cuda" else cpu_library()


def cpu_library() -> build.Library:
    """The kernels for this processor's vector instructions, with OpenMP."""
    # Apple's compiler has no OpenMP, and torch's parallel loop then runs on one thread.
    threads = () if sys.platform == "darwin" else ("-fopenmp",)
    # The first two let square roots and selections vectorize. The third gives every instruction set the same bits.
    arithmetic = ("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off")
    flags = ("-O3", *arithmetic, *build.vector_flags(), *threads)
    return replace(operator_library("ortsweep_cpu", "cpu", SOURCE_DIR / "cpu.cpp", flags), linker_flags=threads)


def cuda_library() -> build.Library:
    """The kernels for the GPUs in TORCH_CUDA_ARCH_LIST, or else for the visible ones."""
    if torch.version.cuda is None:
        raise build.BuildError(f"torch {torch.__version__} was not built for NVIDIA's CUDA.")
    # torch compiles for this list, or else for the visible devices.
    target = os.environ.get("TORCH_CUDA_ARCH_LIST", "native")
    if target in ("", "native"):
        if not torch.cuda.is_available():
            raise build.BuildError("no GPU is visible. Name the targets in TORCH_CUDA_ARCH_LIST, such as '8.0;9.0'.")
        target = str(sorted({torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}))
    library = operator_library("ortsweep_cuda", "cuda", SOURCE_DIR / "cuda.cu", ("-O2",))
    return replace(library, nvcc_flags=NVCC_FLAGS, target=target)


def operator_library(name: str, device_type: str, device_source: Path, flags: tuple[str, ...]) -> build.Library:
    """The operators of `ops.cpp`, which take tensors on `device_type`, over the kernels in `device_source`."""
    defines = f"-DORTSWEEP_NAMESPACE={name}", f"-DORTSWEEP_DEVICE={device_type.upper()}"
    return build.Library(name, (SOURCE_DIR / "ops.cpp", device_source), (*defines, *flags))


class NativeKernels:
    """Calls the operators of `csrc/ops.cpp`. See `kernels.py` for what each does."""

    backend = "native"
    plain_update = staticmethod(TorchKernels().plain_update)

    def __init__(self, operators: Any) -> None:
        self.operators = operators

    def stream(self, device: torch.device) -> int:
        return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0

    def describe(self, params: list[Tensor], others: list[Tensor]) -> tuple[Tensor, list[int]]:
        """Returns the types, devices, shapes, strides and addresses of these tensors and of the parameters' gradients.

        The gradients' addresses come apart from the rest, as the second result.
        """
        return self.operators.describe.default(params, others)

    def _table(self, table: TensorTable) -> tuple[Tensor, Tensor, list[int], int]:
        return table.rows, table.chunk_sums, table.layout, self.stream(table.device)

    def gradient_squares(self, table: TensorTable, sums: Tensor) -> None:
        self.operators.gradient_squares(*self._table(table), sums)

    def begin_step(
        self,
        rule: Rule,
        gradient_squares: Tensor,
        scalars: Scalars,
        applied_updates: Tensor,
        unscaled_norm: Tensor,
    ) -> None:
        inputs = gradient_squares, scalars.loss_scale, *rule.corrected_decays
        outputs = applied_updates, scalars.scaled_norm, unscaled_norm, scalars.corrections
        self.operators.begin_step(self.stream(gradient_squares.device), *inputs, *outputs)

    def lamb_direction(
        self, table: TensorTable, rule: Rule, scalars: Scalars, decays: Tensor, sums: Tensor | None = None
    ) -> None:
        self.operators.lamb_direction(*self._table(table), *_moment_arguments(rule, scalars, decays), sums)

    def lamb_reduction(self, table: TensorTable, sums: Tensor) -> None:
        self.operators.lamb_reduction(*self._table(table), sums)

    def lamb_update(
        self, table: TensorTable, rule: Rule, scalars: Scalars, learning_rate: float, sums: Tensor, ratios: Tensor
    ) -> None:
        arguments = scalars.scaled_norm, learning_rate, scalars.rate_scales, *rule.ratio_bounds, sums, ratios
        self.operators.lamb_update(*self._table(table), *arguments)

    def adam_update(
        self, table: TensorTable, rule: Rule, scalars: Scalars, learning_rate: float, decays: Tensor
    ) -> None:
        arguments = (
            *_moment_arguments(rule, scalars, decays),
            learning_rate,
            scalars.rate_scales,
            rule.weight_decay_mode,
        )
        self.operators.adam_update(*self._table(table), *arguments)

    def sgd_update(
        self, table: TensorTable, rule: Rule, scalars: Scalars, learning_rate: float, decays: Tensor | None = None
    ) -> None:
        arguments = learning_rate, scalars.rate_scales, decays, rule.momentum, rule.nesterov
        self.operators.sgd_update(*self._table(table), *_scaling_arguments(rule, scalars), *arguments)


def _scaling_arguments(rule: Rule, scalars: Scalars) -> tuple[Tensor | float | None, ...]:
    return scalars.loss_scale, scalars.scaled_norm, rule.clipping_norm


def _moment_arguments(rule: Rule, scalars: Scalars, decays: Tensor) -> tuple[Tensor | float | None, ...]:
    return *_scaling_arguments(rule, scalars), decays, scalars.corrections, rule.alpha, rule.beta, rule.epsilon
