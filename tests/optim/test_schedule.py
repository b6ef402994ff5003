import pytest

from ortsweep.optim.schedule import learning_rate


def rate(update, mode, warmup_ratio=0.2, min_lr=0.0):
    return learning_rate(update, 100, initial_lr=2.0, warmup_ratio=warmup_ratio, warmup_mode=mode, min_lr=min_lr)


@pytest.mark.parametrize(
    ("mode", "factors"),
    [
        ("None", [1, 1, 1, 1, 1]),
        ("Constant", [0.05, 0.95, 1, 1, 1]),
        ("Cosine", [0.05, 0.95, 0.9045085, 0.5, 0]),
        ("Linear", [0.05, 0.95, 1, 0.625, 0]),
        ("Poly", [0.05, 0.95, 0.8944272, 0.7071068, 0]),
    ],
)
def test_factors_during_and_after_warm_up(mode, factors):
    assert [rate(update, mode) / 2 for update in (1, 19, 20, 50, 100)] == pytest.approx(factors)


def test_min_lr_applies_only_after_warm_up():
    assert [rate(update, "Cosine", min_lr=0.5) for update in (1, 50, 100)] == pytest.approx([0.1, 1.25, 0.5])


def test_warm_up_may_be_absent_or_the_whole_run():
    assert rate(1, "Linear", warmup_ratio=0) == pytest.approx(1.98)
    assert [rate(update, "Linear", warmup_ratio=1) for update in (99, 100)] == pytest.approx([1.98, 2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, "None"), "from 1 to 100"),
        ((101, "Poly"), "from 1 to 100"),
        ((1, "cos"), "Cosine"),
        ((1, "Poly", 2), "0 to 1"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        rate(*arguments)
