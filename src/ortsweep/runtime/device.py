"""Decides whether a rank runs on a GPU, on which, and with which executor."""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from ortsweep.config.settings import Settings
from ortsweep.errors import Impossible, UserError
from ortsweep.machine import BFLOAT16_GENERATION, cpu_has_bfloat16, has_gpu_driver
from ortsweep.runtime.onnxruntime.importing import onnxruntime
from ortsweep.runtime.onnxruntime.sessions import CUDA_PROVIDER, Gpu

logger = logging.getLogger(__name__)

ExecutorName = Literal["onnxruntime", "torch"]
# The workflow sets the first in each job on a site with GPUs, and SLURM the others.
_GPUS_WERE_GIVEN = ("ORTSWEEP_HAS_GPUS", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
_NO_PROVIDER = (
    "this ONNX Runtime has no CUDA provider, which `executor: onnxruntime` needs. Use `--sdm conda`, or remove that key"
)


class Machine(NamedTuple):
    """What a rank computes with."""

    executor: ExecutorName
    gpu: Gpu | None
    threads: int

    @property
    def for_sessions(self) -> "Machine":
        """What is equal for machines that can run each other's executors. ONNX Runtime's stay on their first stream."""
        return self._replace(gpu=replace(self.gpu, stream=0)) if self.gpu and self.executor == "torch" else self


def choose_machine(
    settings: Settings, torch_obstacle: Callable[[], str | None], threads: int, local_rank: int = 0
) -> Machine:
    """Returns the executor and the GPU for one rank. Raises UserError if the settings ask for what is not there."""
    gpu = choose_gpu(settings, local_rank)
    prefers_torch = settings.executor == "auto" and (gpu or (settings.use_bfloat16 and cpu_has_bfloat16()))
    if not prefers_torch and not settings.is_bound_to_torch:
        return Machine("onnxruntime", gpu, threads)
    if (obstacle := torch_obstacle()) is None:
        return Machine("torch", gpu, threads)
    if settings.is_bound_to_torch or (_needs_gpu(settings) and not _has_provider()):
        raise UserError(obstacle)
    gpu = gpu if _has_provider() else None
    logger.warning("ONNX Runtime is the executor, on the %s. %s", "GPU" if gpu else "CPU", obstacle)
    return Machine("onnxruntime", gpu, threads)


def _needs_gpu(settings: Settings) -> bool:
    return settings.device == "cuda" or (settings.device == "auto" and any(map(os.environ.get, _GPUS_WERE_GIVEN)))


def choose_gpu(settings: Settings, local_rank: int = 0) -> Gpu | None:
    """Returns the rank's GPU, or None for the CPU. It becomes torch's current device, set up as the settings ask."""
    if settings.device == "cpu" or not (_needs_gpu(settings) or has_gpu_driver()):
        return None
    import torch  # evaluation on a CPU does without it

    from ortsweep.runtime.streams import leave_the_default_stream

    if reason := _why_unusable(settings):
        if _needs_gpu(settings):
            demand = "`device: cuda` needs a usable GPU" if settings.device == "cuda" else "This job was given GPUs"
            raise UserError(f"{demand}, but {reason}. Or set `device: cpu`.")
        logger.warning("The CPU is used, because %s.", reason)
        return None
    if local_rank >= (count := torch.cuda.device_count()):
        if settings.is_perf_test:
            raise Impossible(f"A speed test needs a GPU for each rank, and this machine has {count}.")
        logger.warning("This machine has fewer GPUs than the trial has ranks, so ranks share them, which is slow.")
    torch.cuda.set_device(index := local_rank % count)
    if settings.use_bfloat16 and torch.cuda.get_device_capability()[0] < BFLOAT16_GENERATION:
        logger.warning("This GPU only simulates bfloat16, which is slow. Set `use_bfloat16: false`.")
    # ONNX Runtime takes the default stream's handle, 0, for none given, and would then make a stream of its own.
    leave_the_default_stream()
    limit = round(settings.gpu_mem_limit_in_gb * 2**30) if settings.gpu_mem_limit_in_gb > 0 else None
    gpu = Gpu(index, torch.cuda.current_stream().cuda_stream, limit, settings.allow_tf32, settings.deterministic)
    _configure_torch(gpu)
    return gpu


def _why_unusable(settings: Settings) -> str | None:
    import torch

    if not torch.cuda.is_available():
        remedy = "Check the driver against docs/gpu.md" if torch.version.cuda else "Install a CUDA build of torch"
        return f"torch {torch.__version__} sees no GPU. {remedy}"
    major, minor = torch.cuda.get_device_capability()
    built_for = [int(number) for name in torch.cuda.get_arch_list() for number in re.findall(r"^sm_(\d+)", name)]
    if 10 * major + minor < min(built_for, default=0):
        return f"torch {torch.__version__} was built for newer cards than this one. Install its CUDA 12 build"
    return _NO_PROVIDER if settings.executor == "onnxruntime" and not _has_provider() else None


def _configure_torch(gpu: Gpu) -> None:
    import torch

    total = torch.cuda.get_device_properties(gpu.index).total_memory
    torch.cuda.set_per_process_memory_fraction(min((gpu.memory_limit or total) / total, 1.0), gpu.index)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = gpu.allows_tf32
    torch.backends.cudnn.benchmark = not gpu.is_deterministic
    if gpu.is_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if gpu.is_deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(gpu.is_deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _has_provider() -> bool:
    return CUDA_PROVIDER in onnxruntime.get_available_providers()
