import contextlib
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch

from ortsweep.parallel import Seat
from ortsweep.parallel.backends import nccl
from ortsweep.parallel.backends.base import Alone
from ortsweep.parallel.data_parallel.overlap import Tasks


@pytest.mark.parametrize("backend_device", ["cuda", "cpu"])
def test_a_backend_on_the_gpu_is_called_from_the_callers_thread_on_a_second_stream(backend_device, monkeypatch):
    computing, background, entered, threads = mock.Mock(), mock.Mock(), [], []
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: background)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: computing)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext(entered.append(stream)))
    group = Alone()
    group.device = torch.device(backend_device)
    tasks = Tasks(True, group, torch.device("cuda"))
    tasks.start(lambda: threads.append(threading.current_thread()))
    computing.wait_event.assert_not_called()
    tasks.wait()
    assert (threads == [threading.current_thread()]) == (backend_device == "cuda")
    assert entered == [background]
    background.wait_event.assert_called_once_with(computing.record_event())
    computing.wait_event.assert_called_once_with(background.record_event())


def test_nccl_joins_a_rank_that_sees_only_its_own_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "any")
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(nccl, "Nccl", lambda store, *arguments: arguments)
    seat = Seat(3, 4, tmp_path, local_rank=0, one_machine=True, timeout=5)
    assert nccl.connect(seat) == (3, 4, torch.device("cuda", 0), timedelta(seconds=5))
