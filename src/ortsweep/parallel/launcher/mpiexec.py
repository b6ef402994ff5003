"""Starts the ranks of the mpi backend on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from ortsweep.errors import UserError
from ortsweep.machine import usable_cpus
from ortsweep.parallel.backends.seat import Seat
from ortsweep.parallel.launcher.call import Call
from ortsweep.parallel.launcher.rank import rank_command
from ortsweep.parallel.launcher.socket_link import SocketLink

# Defaults, which the user's environment overrides. Each MPI ignores the other's.
_MPI_ON_ONE_MACHINE = {
    # Open MPI: any number of ranks, each free to use several cores, that talk through shared memory.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^tcp,ofi,openib,uct,usnic",
    "OMPI_MCA_oob_tcp_if_include": "127.0.0.0/8",
    # MPICH
    "UCX_TLS": "self,sm",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
}


def start_mpiexec(size: int, folder: Path) -> subprocess.Popen[bytes]:
    """Starts `size` ranks that run the call in `folder`, and returns mpiexec's process."""
    # The environment's own comes first, as it would if that were activated.
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if not mpiexec:
        raise UserError("The mpi backend found no `mpiexec` on PATH. Install or load an MPI library, or choose gloo.")
    command = [mpiexec, "-n", str(size), *rank_command(MpiLink, folder)]
    # A killed Open MPI leaves its files behind, so they go where they are removed.
    files = dict.fromkeys(("OMPI_MCA_orte_tmpdir_base", "OMPI_MCA_btl_vader_backing_directory"), str(folder))
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=_MPI_ON_ONE_MACHINE | files | dict(os.environ))


class MpiLink(SocketLink):
    """The link of a rank that mpiexec started. Creating it initializes MPI."""

    def __init__(self, call: Call, folder: Path) -> None:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cpus() // call.size)))
        from mpi4py import MPI

        self._world_size = MPI.COMM_WORLD.size
        super().__init__(call, folder, MPI.COMM_WORLD.rank)

    def begin(self) -> Seat:
        if self._world_size != self.call.size:
            raise UserError(
                f"mpiexec and mpi4py use different MPI libraries: {self.call.size} ranks started, and each is alone. "
                "Put the matching mpiexec first on PATH."
            )
        return super().begin()
