from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from parallel import contract

from ortsweep.errors import UserError
from ortsweep.parallel import RankError, Seat, join, launch

OWN_FILE = Path(__file__).with_name("own_backends.py")
FILES, NCCL_ON_GLOO = f"{OWN_FILE}:files", "parallel.own_backends:nccl_on_gloo"


@pytest.mark.parametrize(
    "backend", ["in_memory", "gloo", "mpi", "nccl", pytest.param(FILES, id="files"), NCCL_ON_GLOO], indirect=True
)
@pytest.mark.slow
def test_contract(backend, tmp_path):
    results = launch(contract.run, tmp_path, ranks=3, backend=backend, timeout=120)

    in_rank_order = contract.noise(0) + contract.noise(1) + contract.noise(2)
    for rank, result in enumerate(results):
        assert torch.equal(result["rounded_sum"], results[0]["rounded_sum"])
        torch.testing.assert_close(result["rounded_sum"], in_rank_order)
        if "nccl" not in backend:
            assert torch.equal(result["rounded_sum"], in_rank_order)
        assert all(address.is_loopback for address in result["listens_on"])
        assert result["listens_on"] or backend != "gloo"
        assert result["seconds_waiting"] > 0

        whole = 4 * contract.LARGE
        expected = [4 / 3 * whole, 2 / 3 * whole, 2 / 3 * whole, 2 * whole * (rank == 0), whole]
        counted, written = zip(*result["bytes"], strict=True)
        assert counted == pytest.approx(expected, abs=8)
        if backend in ("gloo", FILES):  # the others use shared memory
            assert written == pytest.approx(counted, abs=whole / 100)


def test_ranks_that_something_else_started_join_and_time_out(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def rank(number):
        world = join("gloo", Seat(number, 2, tmp_path, one_machine=False, timeout=2))
        world.all_reduce(total := torch.tensor(number + 1))
        return world, total.item()

    with ThreadPoolExecutor(2) as pool:
        worlds, totals = zip(*pool.map(rank, range(2)), strict=True)
    assert totals == (3, 3)
    with pytest.raises(RuntimeError, match="Timed out"):
        worlds[0].barrier()


def test_a_group_of_one_is_free(tmp_path):
    alone, tensor = join("gloo", Seat(0, 1, tmp_path / "never made")), torch.arange(4.0)
    for collective in (alone.all_reduce, alone.all_gather, alone.broadcast, alone.subgroup([0]).all_reduce):
        collective(tensor)
    alone.barrier()
    assert alone.reduce_scatter(tensor).tolist() == [0, 1, 2, 3]
    assert (alone.traffic.messages, alone.traffic.bytes_sent) == (0, 0)


def test_16_bit_sums_are_rounded_once():
    def add(world):
        world.all_reduce(tensor := torch.tensor([256, 1, 1][world.rank], dtype=torch.bfloat16))
        return tensor.item()

    assert launch(add, ranks=3, backend="in_memory") == [258] * 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda world: world.all_reduce(torch.zeros(3, 2).T), "contiguous"),
        (lambda world: world.all_gather(torch.zeros(4), [1, 2]), "do not split 4 elements"),
        (lambda world: world.send(torch.zeros(1), world.rank), "with itself"),
        (lambda world: world.broadcast(torch.zeros(1), 2), "has no rank 2"),
        (lambda world: world.subgroup([1 - world.rank]), "lists its caller"),
        (lambda world: world.all_reduce(torch.zeros(1 + world.rank)), "were sent"),
    ],
)
def test_misuse_is_named(mistake, message):
    with pytest.raises(RankError, match=message):
        launch(mistake, ranks=2, backend="in_memory")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("glo", "Did you mean 'gloo'"),
        ("in_memory", "threads of one process"),
        ("absent_module:connect", "could not be imported: ModuleNotFoundError"),
        ("absent.py:connect", "could not be imported: FileNotFoundError"),
        (f"{OWN_FILE}:filez", "Did you mean 'files'"),
        (f"{OWN_FILE}:not_a_backend", "returned int"),
        (f"{OWN_FILE}:always_alone", "returned rank 0 of 1 when asked for rank 1 of 99"),
        ("nccl", "NCCL needs a GPU for each rank, at least 99 on this machine"),
    ],
)
def test_a_backend_that_cannot_be_joined(name, message, workdir):
    with pytest.raises(UserError, match=message):
        join(name, Seat(1, 99, workdir, local_rank=98))
