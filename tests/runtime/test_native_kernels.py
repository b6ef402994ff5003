"""Single native kernels against float64, at sizes that cross their blocks, tiles and chunks."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from support.native import kernel, normal
from support.project import relative_error

NO_DROPOUT = [*3 * [np.zeros(0, np.int32)], np.zeros(0, np.float32)]


def leaves(*arrays):
    return [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in arrays]


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 1, 1), (7, 530, 33), (103, 17, 701), (50, 40, 5300), (700, 600, 90)]
)
def test_products_are_right_and_do_not_depend_on_the_threads(rows, depth, columns):
    a, b, *addends = normal((rows, depth), (depth, columns), (columns,), (rows, columns))
    for flips, addend in zip(itertools.product((0, 1), repeat=2), [None, *addends, None], strict=True):
        operands = [np.ascontiguousarray(x.T) if flip else x for x, flip in zip((a, b), flips, strict=True)]
        (one,), (five,) = (kernel("MatrixProduct", 1, *operands, flips, addend, threads=n) for n in (1, 5))
        assert np.abs(one - (a.astype(float) @ b + (0 if addend is None else addend))).max() < 1e-4
        assert one.tobytes() == five.tobytes()


@pytest.mark.parametrize("has_row_per_class", [0, 1])
def test_the_loss_in_chunks(has_row_per_class):
    x, w, bias, incoming, so_far = normal((23, 19), (19, 301), (301,), (23, 1), (19, 301))
    labels = np.arange(23)[:, None] * 13 - 1
    exact = leaves(x, w, bias)
    chosen = (exact[0] @ exact[1] + exact[2]).log_softmax(1).gather(1, torch.tensor(labels % 301))
    chosen.backward(torch.tensor(incoming).double())
    expected = [chosen.detach().numpy(), *(each.grad.numpy() for each in exact)]
    expected[2] += so_far
    if has_row_per_class:
        w, so_far, expected[2] = (np.ascontiguousarray(each.T) for each in (w, so_far, expected[2]))
    inputs = x, w, bias, labels, incoming, [has_row_per_class, 10, 304]
    *found, logits = kernel("ChunkedCrossEntropy", 5, *inputs, [1, 1, 1], None, so_far, threads=2)
    assert all(relative_error(*pair) < 1e-5 for pair in zip(found, expected, strict=True))
    assert logits.shape == (10, 304)

    frozen = kernel("ChunkedCrossEntropy", 5, *inputs, [1, 0, 0])
    assert (frozen[1].tobytes(), frozen[2].size, frozen[3].size) == (found[1].tobytes(), 0, 0)
    with pytest.raises(Exception, match="a label is out of range"):
        kernel("ChunkedCrossEntropy", 5, x, w, bias, labels + 20, *inputs[4:], [1, 1, 1])


@pytest.mark.parametrize("groups", [4, 2])
@pytest.mark.parametrize(("filler", "replaces"), [(-np.inf, False), (-1e9, True), (-3e38, False)])
def test_attention_skips_only_keys_without_weight(filler, replaces, groups):
    """A sliding window, with padding on the right of one sample and on the left of the other."""
    length, window = 150, 70
    q, k, v, dy = normal((2, 4, length, 20), (2, groups, length, 20), (2, groups, length, 9), (2, 4, length, 9))
    places = np.arange(length)
    spans = np.stack([np.maximum(places - window + 1, 0), places + 1], 1).astype(np.int32)
    unpadded = np.stack([places < 101, places >= 53])[:, None, None]
    visible = torch.tensor((places >= spans[:, :1]) & (places < spans[:, 1:]) & unpadded)

    exact = leaves(q, k, v)
    keys, values = (each.repeat_interleave(4 // groups, 1) for each in exact[1:])
    if filler == -np.inf:
        result = functional.scaled_dot_product_attention(exact[0], keys, values, visible, scale=0.25)
    else:
        scores = exact[0] @ keys.mT / 4
        result = torch.where(visible, scores, filler + scores * (not replaces)).softmax(-1) @ values
    result.backward(torch.tensor(dy).double())

    shared, factors = [q, k, v, np.zeros(0, np.float32), *NO_DROPOUT], np.full(3, 0.25, np.float32)
    mask = spans, unpadded.astype(np.float32), np.array([filler, not replaces, 1, filler == -np.inf], np.float32)
    found = kernel("Attention", 1, *shared, 4 * [range(4)], factors, *mask)
    found += kernel(
        "AttentionGrad", 3 + (groups < 4), *shared, 7 * [range(4)], factors, dy, *mask, [1, 1, 1], threads=3
    )[:3]
    for own, expected in zip(found, [result.detach(), *(each.grad for each in exact)], strict=True):
        assert relative_error(own, expected.numpy()) < 1e-5


def test_computed_dropout_masks_are_those_of_the_middle_square_method():
    step, count, keys, below = -0x1E3779B97F4A7C15, 1003, np.array([12345677, -987654321], np.int32), np.int32(2**29)
    weyl = state = np.arange(1, count + 1) * step
    for _ in range(3):
        mixed = state * state + weyl
        state = np.sign(mixed) * (np.abs(mixed) >> 32)
    kept = (2 * state.astype(np.int32) + 1) * keys[:, None] < below
    (x,), recipe = normal((2, count)), np.array([step, 1, count, 0, 2**62, 0, 2**62, 0]).view(np.int32)
    (found,) = kernel("MaskedDropout", 1, x, recipe, keys, below, np.float32(2))
    np.testing.assert_array_equal(found, 2 * x * kept)
