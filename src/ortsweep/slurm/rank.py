"""One task of srun: `python -m ortsweep.slurm.rank FOLDER`."""

import faulthandler
import logging
import os
import pickle
import sys
import time
from contextlib import suppress
from pathlib import Path

from ortsweep.errors import UserError
from ortsweep.files import atomically
from ortsweep.parallel.backends.joining import join
from ortsweep.parallel.backends.seat import Seat
from ortsweep.parallel.launcher.failures import describe
from ortsweep.parallel.launcher.signals import stop_requests
from ortsweep.slurm.step import CALL, FIRST_ERROR, RESULT, Call

_SECONDS_TO_SETTLE = 2.0


def _run(folder: Path, rank: int) -> None:
    call: Call = pickle.loads((folder / CALL).read_bytes())
    size, nodes, local_rank = (
        int(os.environ[f"SLURM_{key}"]) for key in ("STEP_NUM_TASKS", "STEP_NUM_NODES", "LOCALID")
    )
    if size != call.ranks:
        raise UserError(f"srun started {size} tasks for {call.ranks} ranks. Check `srun_options` in the site's file.")
    if len(os.environ.get("CUDA_VISIBLE_DEVICES", ",").split(",")) == 1 < size // nodes:
        local_rank = 0  # the site binds each task to its own GPU
    backend = join(call.backend, Seat(rank, size, folder, local_rank, nodes == 1, call.timeout))
    result = call.function(backend, *call.arguments, local_rank)
    backend.flush()
    backend.barrier()
    if rank == 0:
        with atomically(folder / RESULT) as partial:
            partial.write_bytes(pickle.dumps(result))


def main(folder: Path) -> int:
    rank = int(os.environ["SLURM_PROCID"])
    faulthandler.enable()
    logger = logging.getLogger("ortsweep")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO if rank == 0 else logging.ERROR)
    with stop_requests():
        try:
            _run(folder, rank)
        except BaseException as error:
            # If this only follows from another rank's death, srun ends this one while it waits, and so it says nothing.
            # If it is the cause, its open connections keep the others from failing first.
            time.sleep(0 if isinstance(error, UserError) else _SECONDS_TO_SETTLE)
            (own := folder / f"error{rank}").write_bytes(pickle.dumps(describe(rank, error)))
            with suppress(FileExistsError):
                (folder / FIRST_ERROR).symlink_to(own.name)
            os._exit(1)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
