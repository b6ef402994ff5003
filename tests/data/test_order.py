import numpy as np
import pytest

from ortsweep.data.loader.order import SampleOrder


def sequence(samples, batch, updates, seed=0, shuffle=True):
    order = SampleOrder(samples, batch, seed, shuffle)
    return np.concatenate([order.indices(update) for update in range(1, updates + 1)])


def test_file_order_wraps_around():
    assert sequence(5, 3, 4, shuffle=False).tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0, 1]


@pytest.mark.parametrize("samples", [1, 2, 17, 64, 1025, 20001])
def test_each_epoch_holds_every_sample_once(samples):
    epochs = sequence(samples, 7, 3 * samples // 7 + 1)[: 3 * samples].reshape(3, samples)
    assert (np.sort(epochs) == np.arange(samples)).all()
    assert samples < 17 or len({epoch.tobytes() for epoch in epochs}) == 3


def test_the_order_depends_on_the_seed_and_not_on_the_batch_size_or_history():
    assert (sequence(100, 6, 50) == sequence(100, 25, 12)).all()
    assert (sequence(100, 6, 50) != sequence(100, 6, 50, seed=1)).mean() > 0.9
    assert (SampleOrder(100, 6, 0, True).indices(5000) == sequence(100, 6, 5000)[-6:]).all()


def test_every_sample_is_about_equally_likely_at_every_place():
    epochs = sequence(10, 10, 5000).reshape(-1, 10)
    counts = np.array([np.bincount(column) for column in epochs.T])
    assert ((counts - 500) ** 2 / 500).sum() < 140  # chi-squared on 81 degrees of freedom: p is 1e-3
