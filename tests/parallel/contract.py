"""What every backend must do, as run by each of three ranks. Starting ranks is slow, so one launch does it all."""

import ipaddress
import time
import weakref

import psutil
import torch

from ortsweep.optim.flat import Range
from ortsweep.parallel.data_parallel.replicas import ReplicaOptions, Replicas
from ortsweep.parallel.mesh import Mesh
from ortsweep.parallel.schedule import one_forward_one_backward

TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8)
LARGE = 3_000_001  # elements: several pieces for each rank, and more than a socket's buffer holds


def values(rank, length, dtype=torch.float32):
    """Whole numbers, whose sums are exact in every type."""
    return torch.randint(60, (length,), generator=torch.Generator().manual_seed(rank)).to(dtype)


def check_collectives(group, length, dtype):
    everyone = [values(rank, length, dtype) for rank in range(group.size)]
    total = sum(everyone)
    tensor = everyone[group.rank].clone()
    group.all_reduce(tensor)
    assert torch.equal(tensor, total), (length, dtype)

    tensor = everyone[group.rank].clone()
    group.broadcast(tensor, source=1)
    assert torch.equal(tensor, everyone[1]), (length, dtype)

    for sizes in (None, [0] * (group.size - 2) + [length // 4, length - length // 4]):
        split = (lambda each, sizes=sizes: each.split(sizes)) if sizes else lambda each: each.tensor_split(group.size)
        own = group.reduce_scatter(everyone[group.rank].clone(), sizes)
        assert torch.equal(own, split(total)[group.rank]), (length, dtype, sizes)
        tensor = everyone[group.rank].clone()
        group.all_gather(tensor, sizes)
        assert torch.equal(tensor, torch.cat([split(each)[rank] for rank, each in enumerate(everyone)]))


def check_subgroups(world):
    for members in ([2, 0], [0, 1], [0, 1]):
        if world.rank in members:
            group = world.subgroup(members)
            assert (group.rank, group.size) == (members.index(world.rank), 2)
            for length in (7, 200_001):
                check_collectives(group, length, torch.float32)
            inner = group.subgroup([1, 0])
            who = torch.tensor(world.rank)
            inner.broadcast(who)
            assert who == members[1]


def check_messages(world):
    """All send before any receives, with a collective in between, and spoil what they sent."""
    following, previous = (world.rank + 1) % 3, (world.rank - 1) % 3
    kinds = [(LARGE, torch.float32), (0, torch.float32), *((6, dtype) for dtype in TYPES)]
    for peer in (following, previous):
        for length, dtype in kinds:
            tensor = values(10 * world.rank + peer, length, dtype)
            world.send(tensor, peer)
            tensor.zero_()
    world.barrier()
    for peer in (following, previous):
        for length, dtype in kinds:
            world.receive(tensor := torch.empty(length, dtype=dtype), peer)
            assert torch.equal(tensor, values(10 * peer + world.rank, length, dtype)), (length, dtype)

    world.send(torch.arange(6).view(2, 3).T, following)
    world.receive(tensor := torch.empty(3, 2, dtype=torch.int64), previous)
    assert tensor.tolist() == [[0, 3], [1, 4], [2, 5]]


def check_delivered_sends_are_released(world):
    handed_over, start_send = [], world._start_send

    def spy(tensor, destination, tag):
        handed_over.append(weakref.ref(tensor))
        return start_send(tensor, destination, tag)

    world._start_send = spy
    for _ in range(60):
        world.send(torch.zeros(50_000), (world.rank + 1) % 3)
        world.receive(torch.empty(50_000), (world.rank - 1) % 3)
        time.sleep(0.001)
    del world._start_send
    assert sum(each() is not None for each in handed_over) < 30


def check_barrier(world, folder):
    if world.rank == 1:
        time.sleep(0.1)
    (folder / str(world.rank)).touch()
    world.barrier()
    assert all((folder / str(rank)).exists() for rank in range(3))


def check_pipeline(world):
    pipeline, stage = Mesh(world, pipeline=3).pipeline, world.rank
    for direction, number in one_forward_one_backward(stage, 3, 5):
        step = 1 if direction == "forward" else -1
        tensor = torch.full((300_000,), float(step * number))
        if 0 <= stage - step < 3:
            pipeline.receive(received := torch.empty(300_000), stage - step)
            assert torch.equal(received, tensor)
        if 0 <= stage + step < 3:
            pipeline.send(tensor, stage + step)


def check_overlap_beside_the_callers_collectives(world):
    ranges = [Range(2000 * number, 2000, number) for number in range(5)]
    replicas = Replicas(world, torch.zeros(10_000), ranges, ReplicaOptions(overlap=True))
    replicas.begin(accumulate=False)
    for number in range(5):
        replicas.gradient_of[number].copy_(values(world.rank, 2000))
        replicas.ready(number + 1, last_micro_batch=True)
        world.all_reduce(count := torch.ones(2000))
        assert (count == 3).all()
    replicas.before_step()
    assert torch.equal(replicas.optimizer_view.gradients, sum(values(rank, 2000) for rank in range(3)).repeat(5))


def noise(rank):
    return torch.randn(1001, generator=torch.Generator().manual_seed(rank))


def bytes_counted_and_written(world):
    """By the backend, and by the kernel, for each operation."""
    tensor, process, figures = torch.zeros(LARGE), psutil.Process(), []

    def pass_on():
        world.send(tensor, (world.rank + 1) % 3)
        world.receive(tensor, (world.rank - 1) % 3)
        world.flush()

    collectives = (world.all_reduce, world.reduce_scatter, world.all_gather, world.broadcast)
    for operation in (*(lambda each=each: each(tensor) for each in collectives), pass_on):
        counted, written = world.traffic.bytes_sent, process.io_counters().write_chars
        operation()
        figures.append((world.traffic.bytes_sent - counted, process.io_counters().write_chars - written))
    return figures


def run(world, folder):
    for dtype in TYPES:
        for length in (0, 1, 12, 101):
            check_collectives(world, length, dtype)
    check_collectives(world, LARGE, torch.float32)
    check_subgroups(world)
    check_messages(world)
    check_delivered_sends_are_released(world)
    check_barrier(world, folder)
    check_pipeline(world)
    check_overlap_beside_the_callers_collectives(world)
    world.all_reduce(rounded_sum := noise(world.rank))
    sockets = psutil.Process().net_connections()
    return {
        "rounded_sum": rounded_sum,
        "bytes": bytes_counted_and_written(world),
        "listens_on": {ipaddress.ip_address(each.laddr.ip) for each in sockets if each.status == psutil.CONN_LISTEN},
        "seconds_waiting": world.traffic.seconds_waiting,
    }
