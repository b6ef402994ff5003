"""The preflight rule: tries the compiler, the executor and an all-reduce where training will run."""

import logging
import socket
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortsweep.config.settings import Settings
from ortsweep.errors import UserError
from ortsweep.files import write_record
from ortsweep.forecasting.links import measure_link
from ortsweep.slurm.commands import SlurmJob
from ortsweep.slurm.site import Site
from ortsweep.slurm.step import launch_step

if TYPE_CHECKING:
    from ortsweep.parallel.backends.base import Backend
    from ortsweep.runtime.onnxruntime.sessions import Gpu

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SECONDS_TO_WAIT = 900.0  # for a node that compiles


def preflight(device: str, executor: str, backend: str, site: Site | None, record: Path) -> None:
    """Runs the checks on every task of this SLURM job, and writes what each machine offers to `record`."""
    if site is None:
        raise UserError("The preflight tries a cluster's nodes. Run it with `--profile slurm`.")
    job = SlurmJob.current()
    found = launch_step(
        _try_together,
        *(device, executor),
        ranks=job.tasks,
        backend=backend,
        timeout=_SECONDS_TO_WAIT,
        job=job,
        site=site,
        shared_folder=record.parent,
    )
    write_record(record, FORMAT_VERSION, found)


def _try_together(backend: "Backend", device: str, executor: str, local_rank: int) -> dict[str, Any]:
    import torch

    from ortsweep.parallel.exchange import all_gather_json

    machine = _try_machine(device, executor, local_rank)
    backend.all_reduce(total := torch.full([1 << 16], backend.rank + 1.0, device=machine["device"]))
    if not (total == backend.size * (backend.size + 1) / 2).all():
        raise UserError("An all-reduce across the nodes gave a wrong sum. Try another communication backend.")
    link = asdict(measure_link(backend, machine["device"] == "cuda")) if backend.size > 1 else None
    return {"machines": all_gather_json(backend, machine), "link": link}


def _try_machine(device: str, executor: str, local_rank: int) -> dict[str, Any]:
    """Leaves the native kernels in the cache, where the trials find them."""
    import torch

    from ortsweep.optim.native import prepare
    from ortsweep.runtime.device import choose_gpu
    from ortsweep.runtime.onnxruntime.native_library import native_library

    gpu = choose_gpu(Settings.model_validate({"device": device, "executor": executor}), local_rank)
    kind = "cuda" if gpu else "cpu"
    machine = {"host": socket.gethostname(), "device": kind}
    if gpu and executor != "onnxruntime":
        ones = torch.ones(2, 2, device=kind)
        product, machine["provider"] = (ones @ ones).cpu().numpy(), f"torch {torch.__version__}"
    else:
        product, machine["provider"] = _product_in_onnx_runtime(gpu)
    if not (product == 2).all():
        raise UserError(f"{machine['provider']} computes a wrong product. Reinstall it.")
    machine |= {"optimizer_ops": prepare(kind), "graph": kind if gpu or not native_library() else "native"}
    logger.info("%s", machine)
    return machine


def _product_in_onnx_runtime(gpu: "Gpu | None") -> tuple[Any, str]:
    import numpy as np
    import onnx.parser

    from ortsweep.runtime.onnxruntime import sessions

    square = '<ir_version: 10, opset_import: ["": 20]> square (float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }'
    session = sessions.open_session(onnx.parser.parse_model(square), 1, gpu=gpu)
    return sessions.run(session, {"x": np.ones((2, 2), np.float32)})["y"], session.get_providers()[0]
