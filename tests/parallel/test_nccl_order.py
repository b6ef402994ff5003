"""The order in which a GPU would run the NCCL backend's calls, on streams that only note what they have waited for."""

from datetime import timedelta
from unittest import mock

import pytest
import torch

from ortsweep.parallel.backends.nccl import Nccl


class Stream:
    def __init__(self):
        self.comes_after = frozenset()

    def record_event(self):
        return mock.Mock(after=self.comes_after)

    def wait_event(self, event):
        self.comes_after |= event.after


class Gpu:
    """Stands for every communicator. As in torch, a call starts after its stream's work, and a wait joins the two."""

    def __init__(self):
        self.stream, self.calls = Stream(), []  # for each, the calls that must have ended before it starts

    def __getattr__(self, operation):
        def start(*arguments):
            done = mock.Mock(after=self.stream.comes_after | {len(self.calls)})
            self.calls.append(self.stream.comes_after)
            return mock.Mock(wait=lambda: self.stream.wait_event(done), is_completed=lambda: False)

        return start


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    monkeypatch.setattr(Nccl, "_open", lambda self, purpose: gpu)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: gpu.stream)
    return gpu


@pytest.fixture
def world(gpu):
    world = Nccl(torch.distributed.HashStore(), 0, 4, torch.device("cuda", 0), timedelta(seconds=1))
    world.device = torch.device("cpu")  # where the tensors stay
    return world


def test_calls_from_different_streams_and_groups_run_one_after_another(gpu, world):
    pair, tensor = world.subgroup([0, 1]), torch.zeros(4)
    inner = pair.subgroup([0, 1])
    for call in [
        lambda: world.all_reduce(tensor),
        lambda: inner.reduce_scatter(tensor),
        lambda: pair.all_gather(tensor),
        lambda: world.send_in_turn(tensor, 2),
        lambda: inner.reduce_scatter(tensor, [1, 3]),
        lambda: pair.receive(tensor, 1),
        lambda: world.broadcast(tensor),
    ]:
        gpu.stream = Stream()
        call()
    assert gpu.calls == [set(range(number)) for number in range(8)]


def test_a_plain_send_does_not_hold_up_a_receive(gpu, world):
    world.send(torch.zeros(4), 1)
    world.receive(torch.zeros(4), 1)
    assert gpu.calls == [set(), set()]
