"""The arithmetic of slices and of cuts, against the plainest way to get the same."""

import itertools

import numpy as np
import pytest

from ortsweep.checkpoint.extent import Extent, assemble
from ortsweep.compiler.partition.cuts import _Costs
from ortsweep.ir.slicing import Slicing


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("turns", "owned"),
    [
        (2, [[0, 1, 4, 5], [2, 3, 6, 7]]),
        ((2, 1, 1), [[0, 1, 4, 6], [2, 3, 5, 7]]),
        (5, [[0, 1, 2, 3, 4], [5, 6, 7, None, None]]),
    ],
    ids=["equal parts", "unequal parts", "padding"],
)
def test_slices_and_their_fragments_make_the_whole(turns, owned, axis):
    rows = np.arange(1, 25, dtype=np.float32).reshape(8, 3)
    whole, parts = np.ascontiguousarray(rows.swapaxes(0, axis)), []
    for rank, indices in enumerate(owned):
        expected = np.array([np.zeros(3) if index is None else rows[index] for index in indices]).swapaxes(0, axis)
        np.testing.assert_array_equal(Slicing(axis, turns).slice_of(whole, rank, 2), expected)
        for first, length in [(0, 7), (7, expected.size - 7)]:
            extent = Extent(whole.shape, first, length, axis, turns, rank, 2)
            parts.append((extent, extent.take(whole).copy()))
    np.testing.assert_array_equal(assemble(parts), whole)
    with pytest.raises(ValueError, match="do not add up"):
        assemble(parts[1:])


@pytest.mark.parametrize("seed", range(10))
def test_no_other_cuts_give_a_faster_pipeline(seed):
    random, count = np.random.default_rng(seed), 14
    work, layers = np.cumsum([0, *random.integers(0, 99, count)]), np.cumsum([0, *(random.random(count) < 0.7)])
    crossing = np.array([0, *random.choice([1, 9, 50, 80, np.inf], count - 1), 0])

    def slowest(edges):
        stages = list(itertools.pairwise(edges))
        if any(layers[start] == layers[end] for start, end in stages):
            return np.inf
        return max(work[end] - work[start] + crossing[start] + crossing[end] for start, end in stages)

    edges = [count]
    for stages in (3, 2, 1):
        edges.insert(0, _Costs(work, crossing, layers).start_of_last(stages, edges[0]))
    assert edges[0] == 0
    assert slowest(edges) == min(slowest([0, *cuts, count]) for cuts in itertools.combinations(range(1, count), 2))
