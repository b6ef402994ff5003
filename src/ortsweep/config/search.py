"""The section `sweep`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ortsweep.config.affects import NOTHING, STEERING, setting
from ortsweep.config.values import Count, Names, Positive, Real, Section, one_of

Share = Annotated[Real, Field(gt=0, lt=1)]
MOST_RANKS = 1_000_000  # in a layout, on any cluster
MOST_POINTS = 1_000_000  # whatever `max_trials` says


class Sample(Section):
    """Points that are drawn from ranges of settings."""

    space: dict[str, Any] = setting(
        {}, NOTHING, "Dotted key: `{uniform: [a, b]}`, or `log_uniform`, `integer` or `choice` likewise."
    )
    count: Count = setting(0, NOTHING, "Points to draw. Raising it keeps the earlier ones.")
    method: Annotated[Literal["halton", "random", "tpe"], one_of("halton", "random", "tpe")] = setting(
        "halton", NOTHING, "`halton` is quasi-random: it leaves fewer gaps. `tpe` learns from the trials so far."
    )
    round_size: Positive = setting(4, NOTHING, "With `tpe`: points that are proposed together, and train side by side.")
    seed: Count = setting(0, NOTHING, "Chooses the points.")


class Halving(Section):
    """Successive halving, which stops the worse trials early."""

    stops: list[Share] = setting([], NOTHING, "Shares of the schedule after which only the best trials go on.")
    keep: Share = setting(1 / 3, NOTHING, "The share of them that does, rounded up.")
    asynchronous: bool = setting(
        False, NOTHING, "Where a device would wait for a stop's slowest trials, the best so far go on ahead."
    )


class Sweep(Section):
    """Which trials run, and how they are ranked."""

    grid: dict[str, Any] = setting({}, NOTHING, "Dotted key: list of values. Every combination is a trial.")
    trials: list[dict[str, Any]] = setting([], NOTHING, "Explicit overrides, each crossed with the grid.")
    sample: Sample = Sample()
    layouts: list[Annotated[Positive, Field(le=MOST_RANKS)]] = setting(
        [], NOTHING, "Numbers of ranks. Every layout of each is tried, with ZeRO stage 3 only if the config sets that."
    )
    best_layouts: Count = setting(
        0, NOTHING, "Run only so many layouts and micro-batches for each number of ranks: those forecast to be fastest."
    )
    seeds: list[Count] = setting([], NOTHING, "Repeats every point. Points are ranked by their mean.")
    halving: Halving = Halving()
    skip: Names = setting([], NOTHING, "Trials to leave out, by name, each with its other seeds.")
    metric: str = setting(
        "test_loss",
        STEERING,
        "The figure that ranks trials, such as `accuracy`, `roc_auc` or one of `metrics`. "
        "It is measured on validation data if there is any.",
    )
    direction: Annotated[Literal["min", "max"], one_of("min", "max", minimize="min", maximize="max")] | None = setting(
        None, STEERING, "Default: the metric's usual one. A function of your own has none."
    )
    max_trials: Positive = setting(
        5000, NOTHING, f"A larger sweep is refused before it is expanded. So is any above {MOST_POINTS:,}."
    )
