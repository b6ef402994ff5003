"""Decides whether a rank runs on a GPU, and on which."""

import logging
from pathlib import Path

from ortsweep.config.settings import Settings
from ortsweep.errors import Impossible, UserError
from ortsweep.graph.ort import onnxruntime
from ortsweep.graph.runtime import CUDA_PROVIDER, Gpu

logger = logging.getLogger(__name__)

_NO_PROVIDER = "this ONNX Runtime has no CUDA provider. Install onnxruntime-gpu in its place, or use `--sdm conda`"


def choose_gpu(settings: Settings, local_rank: int = 0) -> Gpu | None:
    """Also makes it torch's current device, with a stream that ONNX Runtime shares. None stands for the CPU."""
    has_provider = CUDA_PROVIDER in onnxruntime.get_available_providers()
    if settings.device == "cpu" or (settings.device == "auto" and not has_provider and not _has_driver()):
        return None
    import torch  # evaluation on a CPU does without it

    if not has_provider or not torch.cuda.is_available():
        reason = _NO_PROVIDER if not has_provider else f"torch {torch.__version__} sees no GPU"
        if settings.device == "cuda":
            raise UserError(f"`device: cuda` needs a usable GPU, but {reason}. Or set `device: cpu`.")
        logger.warning("The CPU is used, because %s.", reason)
        return None
    if local_rank >= (count := torch.cuda.device_count()):
        raise Impossible(
            f"Each rank needs a GPU of its own, and this machine has {count}. "
            "Choose a layout with fewer ranks, or set `device: cpu`."
        )
    torch.cuda.set_device(local_rank)
    # ONNX Runtime takes the default stream's handle, 0, for none given, and would then make a stream of its own.
    if not torch.cuda.current_stream().cuda_stream:
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
    limit = settings.gpu_mem_limit_in_gb
    return Gpu(local_rank, torch.cuda.current_stream().cuda_stream, round(limit * 2**30) if limit > 0 else None)


def _has_driver() -> bool:
    return Path("/dev/nvidiactl").exists()
