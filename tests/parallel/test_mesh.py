import itertools

import pytest
import torch

from ortsweep.parallel.mesh import Mesh
from ortsweep.parallel.schedule import one_forward_one_backward

from .simulation import on_threads


def members(group, own_rank):
    ranks = torch.full((group.size,), own_rank)
    group.all_gather(ranks)
    return ranks.tolist()


@pytest.mark.parametrize(("data", "tensor", "pipeline"), [(3, 2, 3), (1, 2, 1), (1, 1, 3), (2, 1, 2)])
def test_coordinates_and_groups(data, tensor, pipeline):
    def check(world):
        mesh = Mesh(world, data, tensor, pipeline)

        def rank_at(h=mesh.tensor_rank, d=mesh.replica, stage=mesh.stage):
            return h + tensor * d + tensor * data * stage

        assert members(mesh.tensor, world.rank) == [rank_at(h=h) for h in range(tensor)]
        assert members(mesh.data, world.rank) == [rank_at(d=d) for d in range(data)]
        assert members(mesh.pipeline, world.rank) == [rank_at(stage=stage) for stage in range(pipeline)]
        if pipeline == 3 and mesh.stage != 1:
            assert members(mesh.across([2, 0]), world.rank) == [rank_at(stage=0), rank_at(stage=2)]
        assert (mesh.pipeline.rank, mesh.data.rank, mesh.tensor.rank) == (mesh.stage, mesh.replica, mesh.tensor_rank)
        return mesh.stage, mesh.replica, mesh.tensor_rank

    expected = list(itertools.product(range(pipeline), range(data), range(tensor)))
    assert on_threads(check, len(expected)) == expected


def test_one_process():
    mesh = Mesh()
    assert [group.size for group in (mesh.world, mesh.data, mesh.tensor, mesh.pipeline, mesh.across([0]))] == [1] * 5
    with pytest.raises(ValueError, match="2 x 1 x 1 does not have 1 ranks"):
        Mesh(data=2)


def test_the_order_of_three_stages():
    def spelled(stage):
        return " ".join(f"{direction[0]}{number}" for direction, number in one_forward_one_backward(stage, 3, 4))

    assert spelled(0) == "f0 f1 f2 b0 f3 b1 b2 b3"
    assert spelled(1) == "f0 f1 b0 f2 b1 f3 b2 b3"
    assert spelled(2) == "f0 b0 f1 b1 f2 b2 f3 b3"


@pytest.mark.parametrize("stages", [1, 2, 5])
@pytest.mark.parametrize("micro_batches", [1, 2, 5, 9])
def test_the_schedule_finishes_in_the_fewest_steps_with_few_in_flight(stages, micro_batches):
    queues = [one_forward_one_backward(stage, stages, micro_batches) for stage in range(stages)]
    for stage, passes in enumerate(queues):
        assert len(set(passes)) == len(passes) == 2 * micro_batches
        in_flight = itertools.accumulate(1 if direction == "forward" else -1 for direction, _ in passes)
        assert max(in_flight) == min(stages - stage, micro_batches)

    def needs(stage, direction, number):
        if direction == "forward":
            return {(stage - 1, "forward", number)} if stage else set()
        return {(stage, "forward", number)} | ({(stage + 1, "backward", number)} if stage + 1 < stages else set())

    done = set()
    for _ in range(2 * (micro_batches + stages - 1)):
        able = [stage for stage, passes in enumerate(queues) if passes and needs(stage, *passes[0]) <= done]
        done |= {(stage, *queues[stage].pop(0)) for stage in able}
    assert not any(queues)
