import itertools

import numpy as np
import pytest

from ortsweep.data.loader.regrouping import Regrouping
from ortsweep.ir.lengths import Lengths

LENGTHS = Lengths(64, ["mask", "labels"], {"mask": 0, "labels": -100})


def batch_of(texts):
    mask = np.arange(64) < np.array(texts)[:, None]
    return {"mask": mask.astype(int), "labels": np.where(mask, 1, -100)}


def test_a_text_ends_after_its_last_token_or_label():
    batch = batch_of([1, 16, 17, 5, 5, 64])
    batch["labels"][3, 20], batch["mask"][4] = 0, np.arange(64) >= 59
    assert LENGTHS.of_texts(batch).tolist() == [1, 16, 17, 21, 64, 64]
    assert LENGTHS.needed_by(batch).tolist() == [16, 16, 32, 32, 64, 64]


def test_a_row_that_is_all_masked_keeps_its_length_and_one_without_labels_does_not():
    assert LENGTHS.of_texts(batch_of([0, 3])).tolist() == [64, 3]
    assert Lengths(64, ["labels"], {"labels": -100}).of_texts(batch_of([0, 3])).tolist() == [1, 3]


@pytest.mark.parametrize("across_replicas", [True, False])
@pytest.mark.parametrize("sizes", [[4], [4, 2, 1], [4, 3, 2, 1]])
def test_each_sample_runs_once_and_whole_and_the_replicas_stay_in_step(sizes, across_replicas):
    for texts in np.random.default_rng(0).integers(0, 9, (20, 24)) ** 2:
        plans = [Regrouping(LENGTHS, sizes, 8, each, 3, across_replicas).plan(batch_of(texts)) for each in range(3)]
        own = [sorted(np.concatenate([each.positions for each in plan])) for plan in plans]
        assert sorted(itertools.chain(*own)) == list(range(24))
        assert across_replicas or own == np.arange(24).reshape(3, 8).tolist()
        assert len({tuple((len(each.positions), each.length) for each in plan) for plan in plans}) == 1
        for positions, _, length in itertools.chain(*plans):
            assert len(positions) in sizes and texts[positions].max() <= (length or 64)


@pytest.mark.parametrize(("cost", "expected"), [(8, [(1, None), (1, 32), (2, 16)]), (200, [(4, None)])])
def test_a_group_runs_apart_only_if_that_saves_more_than_a_run_costs(cost, expected):
    plan = Regrouping(LENGTHS, [4, 3, 2, 1], cost).plan(batch_of([3, 60, 9, 30]))
    assert [(len(each.positions), each.length) for each in plan] == expected


def test_without_padding_a_micro_batch_takes_the_groups_that_its_tokens_have_room_for():
    texts = np.array([60, 64, 5, 9, 30, 20, 3, 3, 2, 2, 1, 1, 17, 4])
    plan = Regrouping(LENGTHS, [3, 2, 1], 8, together=2, most_tokens=100).plan(batch_of(texts))
    assert [texts[each.positions].tolist() for each in plan] == [[60, 64], [30, 20, 17, 4, 5, 9], [3, 3, 2, 2, 1, 1]]
