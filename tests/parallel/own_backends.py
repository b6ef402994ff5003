"""Backends as a user would write them."""

import collections
import dataclasses
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from ortsweep.parallel import Backend
from ortsweep.parallel.backends import nccl
from ortsweep.parallel.backends.base import Alone
from ortsweep.parallel.backends.gloo import _Send
from ortsweep.parallel.backends.meeting import open_store
from ortsweep.parallel.backends.nccl import Nccl

GROUPS_OF_THIS_PROCESS = []


class Delivered:
    def is_completed(self):
        return True

    def wait(self):
        pass


class Files(Backend):
    """The example of docs/backends.md."""

    def __init__(self, folder, rank, size):
        super().__init__(rank, size)
        folder.mkdir(exist_ok=True)
        self.folder, self.counts = folder, collections.Counter()

    def next_file(self, *route):
        self.counts[route] += 1
        return self.folder / "_".join(map(str, (*route, self.counts[route])))

    def _start_send(self, tensor, destination, tag):
        path = self.next_file(self.rank, destination, tag)
        tensor.view(torch.uint8).numpy().tofile(path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
        return Delivered()

    def _receive(self, tensor, source, tag):
        path = self.next_file(source, self.rank, tag)
        while not path.exists():
            time.sleep(0.001)
        with path.open("rb") as file:
            file.readinto(tensor.view(torch.uint8).numpy())
        path.unlink()

    def _subgroup(self, ranks, name):
        return Files(self.folder / name, ranks.index(self.rank), len(ranks))


def files(seat):
    return Files(seat.folder / "messages", seat.rank, seat.size)


class NcclOnGloo(Nccl):
    """Makes the NCCL backend's calls to torch.distributed on groups that need no GPU."""

    def _open(self, purpose):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return dist.ProcessGroupGloo(dist.PrefixStore(purpose, self._store), self.rank, self.size, options)

    def _start_send(self, tensor, destination, tag):
        return _Send(super()._start_send(tensor, destination, tag), ThreadPoolExecutor(1))


def nccl_on_gloo(seat, kind=NcclOnGloo):
    return kind(open_store(seat), seat.rank, seat.size, torch.device("cpu"), timedelta(seconds=seat.timeout))


class OneAtATime(NcclOnGloo):
    """Lets nothing start beside a send. gloo ends one only when it is received, so ranks in different orders jam."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        GROUPS_OF_THIS_PROCESS.append(self)

    def _start_send(self, tensor, destination, tag):
        assert not self._is_sending()
        return super()._start_send(tensor, destination, tag)

    def _run(self, operation, *arguments):
        assert not self._is_sending()
        super()._run(operation, *arguments)

    def _is_sending(self):
        return any(any(group._undelivered.values()) for group in GROUPS_OF_THIS_PROCESS)


def nccl_on_any_gpus(seat):
    """NCCL lets ranks share a GPU if it takes them for different hosts. Without a GPU, gloo carries its calls."""
    if not torch.cuda.is_available():
        return nccl_on_gloo(seat, OneAtATime)
    os.environ.update(NCCL_HOSTID=f"host-of-rank-{seat.rank}", NCCL_IB_DISABLE="1")
    return nccl.connect(dataclasses.replace(seat, local_rank=seat.local_rank % torch.cuda.device_count()))


def always_alone(seat):
    return Alone()


def not_a_backend(seat):
    return seat.rank
