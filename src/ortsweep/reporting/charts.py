"""The report's plots, as Vega-Lite specifications."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import altair as alt

from ortsweep.reporting.results import Result, evaluations_of
from ortsweep.training import records

PALETTE = ("#2a6fdb", "#e8710a", "#1e9e6a", "#c53b8c", "#7a5cd6", "#b59a00", "#11a0b8", "#8c564b", "#d6392f", "#5f6b7a")
_MOST_POINTS = 200


def curves(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Training and test curves of as many leading trials as there are colours."""
    trials = [result.trial for result in results[: len(PALETTE)]]
    training = {trial.name: _averaged(records.read_rows(trial.folder / records.METRICS)) for trial in trials}
    testing = {trial.name: evaluations_of(trial) for trial in trials}
    # A diverging trial must not flatten the others, so the axes fit the trials that completed.
    fitted = [result.trial.name for result in results if result.status == "completed"] or list(training)
    plots = [
        ("Training loss", training, "loss"),
        ("Test loss", testing, "test_loss"),
        ("Accuracy", testing, "accuracy"),
    ]
    charts = (_chart(title, rows, column, fitted) for title, rows, column in plots)
    return [chart for chart in charts if chart]


def _averaged(rows: list[dict[str, float]]) -> list[dict[str, float]]:
    finite = [row for row in rows if math.isfinite(row["loss"])]
    width = max(1, math.ceil(len(finite) / _MOST_POINTS))
    runs = (finite[first : first + width] for first in range(0, len(finite), width))
    return [{"update": run[-1]["update"], "loss": statistics.fmean(row["loss"] for row in run)} for run in runs]


def _chart(
    title: str, rows: dict[str, list[dict[str, float]]], column: str, fitted: list[str]
) -> dict[str, Any] | None:
    points = [
        {"trial": name, "update": row["update"], "value": float(f"{row[column]:.5g}")}
        for name in rows
        for row in rows[name]
        if math.isfinite(row.get(column, math.nan))
    ]
    values = [float(str(point["value"])) for point in points if point["trial"] in fitted]
    if not values:
        return None
    low, high = min(values), max(values)
    is_log = column != "accuracy" and low > 0 and high > 10 * low
    margin = 0.05 * ((high - low) or abs(high) or 1)
    domain = [low / 1.2, high * 1.2] if is_log else [low - margin, high + margin]
    chart = (
        alt.Chart(alt.InlineData(values=points), title=title, width="container", height=280)
        .mark_line(point=column != "loss", clip=True, strokeWidth=1.5)
        .encode(
            x=alt.X("update:Q", axis=alt.Axis(tickMinStep=1)),
            y=alt.Y("value:Q", title=None, scale=alt.Scale(type="log" if is_log else "linear", domain=domain)),
            color=alt.Color("trial:N", scale=alt.Scale(domain=list(rows), range=PALETTE), legend=None),
            tooltip=["trial:N", "update:Q", "value:Q"],
        )
    )
    return dict(chart.to_dict())
