"""The preflight rule: tries the compiler, the execution provider and an all-reduce where training will run."""

import logging
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortsweep.cluster.site import Site
from ortsweep.cluster.slurm import Job
from ortsweep.cluster.step import Call, run_step
from ortsweep.config.settings import Settings
from ortsweep.errors import UserError
from ortsweep.files import write_record

if TYPE_CHECKING:
    from ortsweep.parallel.backend import Backend

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SECONDS_TO_WAIT = 900.0  # for a node that compiles


def preflight(device: str, backend: str, site: Site | None, record: Path) -> None:
    if site is None:
        raise UserError("The preflight tries a cluster's nodes. Run it with `--profile slurm`.")
    job = Job.current()
    machines = run_step(Call(_try_together, (device,), job.tasks, backend, _SECONDS_TO_WAIT), job, site, record.parent)
    write_record(record, FORMAT_VERSION, {"machines": machines})


def _try_together(backend: "Backend", device: str, local_rank: int) -> list[dict[str, Any]]:
    import torch

    from ortsweep.training.pieces import exchanged

    machine = _try_machine(device, local_rank)
    backend.all_reduce(total := torch.full([1 << 16], backend.rank + 1.0, device=machine["device"]))
    if not (total == backend.size * (backend.size + 1) / 2).all():
        raise UserError("An all-reduce across the nodes gave a wrong sum. Try another communication backend.")
    return exchanged(backend, machine)


def _try_machine(device: str, local_rank: int) -> dict[str, Any]:
    """Leaves the native kernels in the cache, where the trials find them."""
    import numpy as np
    import onnx.parser

    from ortsweep.graph import runtime
    from ortsweep.graph.native.library import native_library
    from ortsweep.optim.native import prepare
    from ortsweep.training.device import choose_gpu

    gpu = choose_gpu(Settings.model_validate({"device": device}), local_rank)
    square = '<ir_version: 10, opset_import: ["": 20]> square (float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }'
    session = runtime.open_session(onnx.parser.parse_model(square), 1, gpu=gpu)
    if not (runtime.run(session, {"x": np.ones((2, 2), np.float32)})["y"] == 2).all():
        raise UserError(f"ONNX Runtime's {session.get_providers()[0]} computes a wrong product. Reinstall it.")
    kind = "cuda" if gpu else "cpu"
    machine = {"host": socket.gethostname(), "device": kind, "provider": session.get_providers()[0]}
    machine |= {"optimizer_ops": prepare(kind), "graph": kind if gpu or not native_library() else "native"}
    logger.info("%s", machine)
    return machine
