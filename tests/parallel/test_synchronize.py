import copy

import pytest
import torch

from ortsweep.parallel import synchronize_gradients
from ortsweep.parallel.backends.base import Alone

from .simulation import on_threads


@pytest.mark.parametrize(("group_size", "messages"), [(1, 3), (20, 2), (10**6, 1)])
def test_parameters_get_the_gradient_of_the_whole_batch(group_size, messages):
    torch.manual_seed(0)
    whole = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2)).double()
    whole[0].bias.requires_grad_(False)
    batch = torch.randn(6, 4, dtype=torch.float64)

    def replica(world):
        model = copy.deepcopy(whole)
        model(batch.chunk(3)[world.rank]).square().mean().backward()
        synchronize_gradients(model.parameters(), world, group_size)
        return [each.grad for each in model.parameters()], world.traffic.messages

    results = on_threads(replica, 3)
    whole(batch).square().mean().backward()
    for gradients, sent in results:
        torch.testing.assert_close(gradients, [each.grad for each in whole.parameters()], rtol=1e-12, atol=1e-15)
        assert sent == messages


def test_plain_tensors_of_mixed_types_and_a_parameter_that_one_rank_did_not_use():
    def replica(world):
        large = torch.full((2,), 60_000, dtype=torch.float16)
        transposed = (torch.arange(4.0) * (1 + 2 * world.rank)).view(2, 2).T
        parameter = torch.nn.Parameter(torch.zeros(1))
        parameter.grad = torch.ones(1) if world.rank else None
        synchronize_gradients([large, transposed, parameter], world)
        return large.tolist(), transposed.tolist(), parameter.grad.item()

    assert on_threads(replica, 2) == [([60_000] * 2, [[0, 4], [2, 6]], 0.5)] * 2


@pytest.mark.parametrize("gradient", [torch.arange(3), torch.eye(2).to_sparse()])
def test_what_has_no_dense_mean_is_refused(gradient):
    with pytest.raises(ValueError, match="dense floating-point"):
        synchronize_gradients([gradient], Alone())
