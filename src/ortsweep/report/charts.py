"""The report's plots, as Vega-Lite specifications. Their size does not grow with the length of training."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ortsweep.report.layouts import Layout
from ortsweep.report.leaderboard import Entry
from ortsweep.report.results import evaluations_of
from ortsweep.report.tables import read_losses, read_table
from ortsweep.store import records
from ortsweep.sweep.halving import scores_at
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial

Chart = dict[str, Any]
Rows = list[dict[str, float]]

PALETTE = ("#2a6fdb", "#e8710a", "#1e9e6a", "#c53b8c", "#7a5cd6", "#b59a00", "#11a0b8", "#8c564b", "#d6392f", "#5f6b7a")
_SCHEMA = "https://vega.github.io/schema/vega-lite/v6.json"
_MOST_DOTS, _MOST_TENSORS, _MOST_KEYS = 100, 120, 12


def _chart(title: str, values: list[dict[str, Any]], height: int | Chart, mark: Chart, **encoding: Any) -> Chart:
    size = {
        "width": "container",
        "height": height,
        "config": {"view": {"continuousWidth": 300, "continuousHeight": 300}},
    }
    return {"$schema": _SCHEMA, "title": title, "data": {"values": values}, "mark": mark, "encoding": encoding, **size}


def _field(name: str, kind: str = "quantitative", **options: Any) -> Chart:
    return {"field": name, "type": kind, **options}


def _words(name: str) -> str:
    return name.replace("_", " ").capitalize()


def curves(entries: Sequence[Entry]) -> list[Chart]:
    """Plots of the loss and the held-out figures by update, for as many leading entries as there are colours."""
    leaders = [entry.leader for entry in entries[: len(PALETTE)]]
    trials = {each.name: each.trial for each in leaders if each.trial and each.status != "skipped"}
    if not trials:
        return []
    training = {name: _averaged(read_losses(trial.folder)) for name, trial in trials.items()}
    evaluations = {name: _thinned(evaluations_of(trial)) for name, trial in trials.items()}
    # A diverging trial must not flatten the others, so the axes fit the trials that did not.
    fitted = [each.name for each in leaders if each.score is not None] or list(trials)
    first = next(iter(trials.values()))
    prefix = "validation_" if first.inputs.data.validation else ""
    columns = [f"{prefix or 'test_'}loss", first.settings.watched_metric.name, f"{prefix}accuracy", f"{prefix}rmse"]
    columns += [prefix + name for name in first.settings.metric_functions]
    plots = [("Training loss", training, "loss")] + [(_words(x), evaluations, x) for x in dict.fromkeys(columns)]
    colours = {"domain": [each.name for each in leaders], "range": PALETTE}
    return [chart for plot in plots if (chart := _lines(*plot, fitted, colours))]


def _averaged(losses: pd.Series) -> Rows:
    finite = losses[np.isfinite(losses)].reset_index()
    width = max(1, math.ceil(len(finite) / _MOST_DOTS))
    return finite.groupby(finite.index // width).agg({"update": "last", "loss": "mean"}).to_dict("records")


def _thinned(rows: Rows) -> Rows:
    return rows[:: -max(1, math.ceil(len(rows) / _MOST_DOTS))][::-1]


def _scale(values: Sequence[float]) -> Chart:
    low, high = min(values), max(values)
    if low > 0 and high > 10 * low:
        return {"type": "log", "domain": [low / 1.2, high * 1.2], "nice": False}
    margin = 0.05 * ((high - low) or abs(high) or 1)
    return {"domain": [low - margin, high + margin], "nice": False}


def _lines(title: str, rows: dict[str, Rows], column: str, fitted: list[str], colours: Chart) -> Chart | None:
    dots: list[dict[str, Any]] = [
        {"trial": name, "update": row["update"], "value": float(f"{row[column]:.5g}")}
        for name in rows
        for row in rows[name]
        if math.isfinite(row.get(column, math.nan))
    ]
    if not (values := [dot["value"] for dot in dots if dot["trial"] in fitted]):
        return None
    return _chart(
        title,
        dots,
        260,
        {"type": "line", "point": column != "loss", "clip": True, "strokeWidth": 1.5},
        x=_field("update", axis={"tickMinStep": 1, "tickCount": 6}),
        y=_field("value", title=None, scale=_scale(values), axis={"format": "~g", "tickCount": 6}),
        color=_field("trial", "nominal", scale=colours, legend=None),
        tooltip=[_field("trial", "nominal"), _field("update"), _field("value")],
    )


def metric_by_key(entries: Sequence[Entry], plan: Plan) -> list[Chart]:
    """A plot of the metric against each swept key.

    Figures after different numbers of updates cannot be compared, so each stop of a search has its own colour.
    """
    scored, metric = [entry for entry in entries if entry.leader.score is not None], plan.metric.name
    moments = {f"after {100 * stop:g}%": _means_at(scored, plan, stop) for stop in plan.stops}
    moments["at the end"] = [(entry, entry.means.get(metric)) for entry in scored if entry.leader.status == "completed"]
    dots = [(entry, moment, mean) for moment, means in moments.items() for entry, mean in means if mean is not None]
    settings = [entry.leader.swept for entry in scored]
    varying = [key for key in (settings or [{}])[0] if key != "seed" and len({each[key] for each in settings}) > 1]
    return [_against(dots, key, metric) for key in varying[:_MOST_KEYS]]


def _means_at(entries: Sequence[Entry], plan: Plan, stop: float) -> list[tuple[Entry, float | None]]:
    """The entries that reached a stop, each with its mean over seeds there."""
    places = {result.name: place for place, entry in enumerate(entries) for result in entry.results}
    means = pd.Series(scores_at(plan, stop), dtype=float).groupby(places).mean().dropna()
    return [(entries[int(place)], mean) for place, mean in means.items()]


def _against(dots: Sequence[tuple[Entry, str, float]], key: str, metric: str) -> Chart:
    """Fields have fixed names, since Vega-Lite gives dots and brackets in a name a meaning."""
    texts = [entry.leader.swept[key] for entry, _, _ in dots]
    try:
        numbers = [float(text) for text in texts]
    except ValueError:
        numbers = []
    x = _field("setting", "nominal", title=key, axis={"labelAngle": 0, "labelLimit": 120})
    if len(set(numbers)) > 4:
        x = _field("setting", title=key, scale=_scale(numbers), axis={"format": "~g", "tickCount": 5})
    elif numbers:
        x["sort"] = sorted(set(texts), key=float)
    means = [float(f"{mean:.5g}") for _, _, mean in dots]
    values = [
        {"trial": entry.leader.name, "when": moment, "setting": text, "value": mean}
        for (entry, moment, _), text, mean in zip(dots, texts, means, strict=True)
    ]
    moments = list(dict.fromkeys(moment for _, moment, _ in dots))
    colours = {"domain": moments, "range": PALETTE[: len(moments)][::-1]}
    legend = None if moments == ["at the end"] else {"title": None, "orient": "top", "columns": 3}
    return _chart(
        "",
        values,
        200,
        {"type": "circle", "size": 60, "opacity": 0.8},
        x=x,
        y=_field("value", title=_words(metric), scale=_scale(means), axis={"format": "~g", "tickCount": 5}),
        color=_field("when", "nominal", scale=colours, legend=legend),
        tooltip=[_field("trial", "nominal"), _field("setting", "nominal"), _field("value")],
    )


def layout_bars(layouts: Sequence[Layout]) -> list[Chart]:
    """Two bar charts: each layout's speed, and where the time of its updates goes."""
    if not layouts:
        return []
    y = _field("layout", "nominal", title=None, sort=[each.label for each in layouts], axis={"labelLimit": 260})
    speeds = [{"layout": each.label, "value": each.result.found["samples_per_second"]} for each in layouts]
    shares = [
        {"layout": each.label, "activity": activity, "order": order, "share": round(share, 4)}
        for each in layouts
        for order, (activity, share) in enumerate(each.shares.items())
    ]
    colours, rows = {"domain": list(layouts[0].shares), "range": PALETTE}, {"step": 24}
    speed, bars = _field("value", title=None, axis={"tickCount": 5}), {"type": "bar", "color": PALETTE[0]}
    return [
        _chart("Samples per second", speeds, rows, bars, y=y, x=speed, tooltip=[_field("value")]),
        _chart(
            "Where an update's time goes",
            shares,
            rows,
            {"type": "bar"},
            y=y,
            x=_field("share", title=None, stack="normalize", axis={"tickCount": 5}),
            color=_field("activity", "nominal", scale=colours, legend={"title": None, "orient": "bottom"}),
            order=_field("order"),
            tooltip=[_field("activity", "nominal"), _field("share", format=".1%")],
        ),
    ]


def trust_ratios(trial: Trial) -> list[Chart]:
    """A heat map of LAMB's trust ratios by tensor and update, if the trial recorded any."""
    ratios = read_table(trial.folder / records.TRUST_RATIOS)
    shown = ratios.iloc[:, :: max(1, math.ceil(len(ratios.columns) / _MOST_TENSORS))]
    cells = [
        {"tensor": column.removeprefix("ratio/"), "update": int(update), "ratio": ratio}
        for (update, column), ratio in shown.stack().items()
        if 0 < ratio < math.inf
    ]
    chart = _chart(
        "",
        cells,
        {"step": 13},
        {"type": "rect"},
        x=_field("update", "ordinal", axis={"labelAngle": 0, "labelOverlap": True}),
        y=_field("tensor", "nominal", title=None, sort=None, axis={"labelLimit": 340}),
        color=_field("ratio", scale={"type": "log", "scheme": "viridis"}, legend={"format": "~g"}),
        tooltip=[_field("tensor", "nominal"), _field("update", "ordinal"), _field("ratio")],
    )
    return [chart] if cells else []
