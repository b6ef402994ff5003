"""The report's plots, as Vega-Lite specifications. Their size does not grow with the length of training."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import altair as alt

from ortsweep.report.layouts import Layout
from ortsweep.report.results import Point, evaluations_of
from ortsweep.store import records
from ortsweep.sweep.halving import scores_at
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial

Chart = dict[str, Any]
Rows = list[dict[str, float]]

PALETTE = ("#2a6fdb", "#e8710a", "#1e9e6a", "#c53b8c", "#7a5cd6", "#b59a00", "#11a0b8", "#8c564b", "#d6392f", "#5f6b7a")
_MOST_POINTS, _MOST_TENSORS, _MOST_KEYS = 100, 120, 12


def _chart(title: str, values: list[dict[str, Any]], height: int | alt.Step = 260) -> alt.Chart:
    return alt.Chart(alt.InlineData(values=values), title=title, width="container", height=height)


def _words(name: str) -> str:
    return name.replace("_", " ").capitalize()


def curves(points: Sequence[Point]) -> list[Chart]:
    """Of the best seed of as many leading points as there are colours."""
    leaders = [point.leader for point in points[: len(PALETTE)]]
    trials = {each.name: each.trial for each in leaders if each.trial and each.status != "skipped"}
    if not trials:
        return []
    training = {name: _averaged(records.read_rows(trial.folder / records.METRICS)) for name, trial in trials.items()}
    evaluations = {name: _thinned(evaluations_of(trial)) for name, trial in trials.items()}
    # A diverging trial must not flatten the others, so the axes fit the trials that did not.
    fitted = [each.name for each in leaders if each.score is not None] or list(trials)
    first = next(iter(trials.values()))
    prefix = "validation_" if first.inputs.data.validation else ""
    columns = [f"{prefix or 'test_'}loss", first.settings.watched_metric.name, f"{prefix}accuracy", f"{prefix}rmse"]
    plots = [("Training loss", training, "loss")] + [(_words(x), evaluations, x) for x in dict.fromkeys(columns)]
    colours = alt.Scale(domain=[each.name for each in leaders], range=PALETTE)
    return [chart for plot in plots if (chart := _lines(*plot, fitted, colours))]


def _averaged(rows: Rows) -> Rows:
    finite = [row for row in rows if math.isfinite(row["loss"])]
    width = max(1, math.ceil(len(finite) / _MOST_POINTS))
    runs = (finite[first : first + width] for first in range(0, len(finite), width))
    return [{"update": run[-1]["update"], "loss": statistics.fmean(row["loss"] for row in run)} for run in runs]


def _thinned(rows: Rows) -> Rows:
    return rows[:: -max(1, math.ceil(len(rows) / _MOST_POINTS))][::-1]


def _scale(values: Sequence[float]) -> alt.Scale:
    low, high = min(values), max(values)
    if low > 0 and high > 10 * low:
        return alt.Scale(type="log", domain=[low / 1.2, high * 1.2], nice=False)
    margin = 0.05 * ((high - low) or abs(high) or 1)
    return alt.Scale(domain=[low - margin, high + margin], nice=False)


def _lines(title: str, rows: dict[str, Rows], column: str, fitted: list[str], colours: alt.Scale) -> Chart | None:
    points: list[dict[str, Any]] = [
        {"trial": name, "update": row["update"], "value": float(f"{row[column]:.5g}")}
        for name in rows
        for row in rows[name]
        if math.isfinite(row.get(column, math.nan))
    ]
    if not (values := [point["value"] for point in points if point["trial"] in fitted]):
        return None
    lines = _chart(title, points).mark_line(point=column != "loss", clip=True, strokeWidth=1.5)
    return lines.encode(
        x=alt.X("update:Q", axis=alt.Axis(tickMinStep=1, tickCount=6)),
        y=alt.Y("value:Q", title=None, scale=_scale(values), axis=alt.Axis(format="~g", tickCount=6)),
        color=alt.Color("trial:N", scale=colours, legend=None),
        tooltip=["trial:N", "update:Q", "value:Q"],
    ).to_dict()


def metric_by_key(points: Sequence[Point], plan: Plan) -> list[Chart]:
    """Figures after different numbers of updates cannot be compared, so each stop of a search has its own colour."""
    scored, metric = [point for point in points if point.leader.score is not None], plan.metric.name
    stages = {
        f"after {100 * stop:g}%": [(point, _mean_at(point, plan, stop)) for point in scored] for stop in plan.stops
    }
    stages["at the end"] = [(point, point.mean(metric)) for point in scored if point.leader.status == "completed"]
    dots = [(point, stage, mean) for stage, means in stages.items() for point, mean in means if mean is not None]
    settings = [point.leader.swept for point in scored]
    varying = [key for key in (settings or [{}])[0] if key != "seed" and len({each[key] for each in settings}) > 1]
    return [_against(dots, key, metric) for key in varying[:_MOST_KEYS]]


def _mean_at(point: Point, plan: Plan, stop: float) -> float | None:
    scores = [score for each in point.results if (score := scores_at(plan, stop).get(each.name)) is not None]
    return statistics.fmean(scores) if scores else None


def _against(dots: Sequence[tuple[Point, str, float]], key: str, metric: str) -> Chart:
    """Fields have fixed names, since Vega-Lite gives dots and brackets in a name a meaning."""
    texts = [point.leader.swept[key] for point, _, _ in dots]
    try:
        numbers = [float(text) for text in texts]
    except ValueError:
        numbers = []
    x = alt.X("setting:N", title=key, axis=alt.Axis(labelAngle=0, labelLimit=120))
    if len(set(numbers)) > 4:
        x = alt.X("setting:Q", title=key, scale=_scale(numbers), axis=alt.Axis(format="~g", tickCount=5))
    elif numbers:
        x = x.sort(sorted(set(texts), key=float))
    means = [float(f"{mean:.5g}") for _, _, mean in dots]
    values = [
        {"trial": point.leader.name, "stage": stage, "setting": text, "value": mean}
        for (point, stage, _), text, mean in zip(dots, texts, means, strict=True)
    ]
    stages = list(dict.fromkeys(stage for _, stage, _ in dots))
    colours = alt.Scale(domain=stages, range=PALETTE[: len(stages)][::-1])
    legend = None if stages == ["at the end"] else alt.Legend(title=None, orient="top", columns=3)
    circles = _chart("", values, 200).mark_circle(size=60, opacity=0.8)
    return circles.encode(
        x=x,
        y=alt.Y("value:Q", title=_words(metric), scale=_scale(means), axis=alt.Axis(format="~g", tickCount=5)),
        color=alt.Color("stage:N", scale=colours, legend=legend),
        tooltip=["trial:N", "setting:N", "value:Q"],
    ).to_dict()


def of_layouts(layouts: Sequence[Layout]) -> list[Chart]:
    if not layouts:
        return []
    y = alt.Y("layout:N", title=None, sort=[each.label for each in layouts], axis=alt.Axis(labelLimit=260))
    speeds = [{"layout": each.label, "value": each.result.found["samples_per_second"]} for each in layouts]
    shares = [
        {"layout": each.label, "activity": activity, "order": order, "share": round(share, 4)}
        for each in layouts
        for order, (activity, share) in enumerate(each.shares.items())
    ]
    colours = alt.Scale(domain=list(layouts[0].shares), range=PALETTE)
    speed = _chart("Samples per second", speeds, alt.Step(24)).mark_bar(color=PALETTE[0])
    time = _chart("Where an update's time goes", shares, alt.Step(24)).mark_bar()
    return [
        speed.encode(y=y, x=alt.X("value:Q", title=None, axis=alt.Axis(tickCount=5)), tooltip=["value:Q"]).to_dict(),
        time.encode(
            y=y,
            x=alt.X("share:Q", title=None, stack="normalize", axis=alt.Axis(tickCount=5)),
            color=alt.Color("activity:N", scale=colours, legend=alt.Legend(title=None, orient="bottom")),
            order="order:Q",
            tooltip=["activity:N", alt.Tooltip("share:Q", format=".1%")],
        ).to_dict(),
    ]


def trust_ratios(trial: Trial) -> list[Chart]:
    rows = records.read_rows(trial.folder / records.TRUST_RATIOS)
    columns = [column for column in (rows or [{}])[0] if column != "update"]
    columns = columns[:: max(1, math.ceil(len(columns) / _MOST_TENSORS))]
    cells = [
        {"tensor": column.removeprefix("ratio/"), "update": int(row["update"]), "ratio": row[column]}
        for row in rows
        for column in columns
        if 0 < row[column] < math.inf
    ]
    heat = _chart("", cells, alt.Step(13)).mark_rect()
    chart = heat.encode(
        x=alt.X("update:O", axis=alt.Axis(labelAngle=0, labelOverlap=True)),
        y=alt.Y("tensor:N", title=None, sort=None, axis=alt.Axis(labelLimit=340)),
        color=alt.Color("ratio:Q", scale=alt.Scale(type="log", scheme="viridis"), legend=alt.Legend(format="~g")),
        tooltip=["tensor:N", "update:O", "ratio:Q"],
    )
    return [chart.to_dict()] if cells else []
