"""The lines of text that describe a sweep's trials."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta

from ortsweep.console.states import ENDED, FAILED, State
from ortsweep.logs import printable
from ortsweep.stages import Stage
from ortsweep.sweep.plan import Plan

_MOST_RANKED = 10
_BAR = 24  # characters
_SHORT_HEADINGS = {
    "training_optimizer_name": "optimizer",
    "data_parallel_size": "DP",
    "horizontal_parallel_size": "TP",
    "pipeline_parallel_size": "PP",
    "deepspeed_zero.stage": "ZeRO",
}


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """Pads the cells into columns."""
    table = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def figure(value: float | None) -> str:
    """Four digits, or nothing."""
    return "" if value is None else f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def duration(seconds: float | None) -> str:
    """Hours, minutes and seconds, or nothing."""
    return "" if seconds is None else str(timedelta(seconds=round(seconds)))


def _headings(keys: Sequence[str]) -> list[str]:
    """The last part of each key, where that tells it from the others."""
    ends = Counter(key.rpartition(".")[2] for key in keys)
    return [_SHORT_HEADINGS.get(key, end if ends[end := key.rpartition(".")[2]] == 1 else key) for key in keys]


def table_of_states(plan: Plan, states: Iterable[State], with_keys: bool = True) -> list[str]:
    """A heading, and a line for each trial."""
    keys = plan.swept_keys * with_keys
    rows = [["trial", "state", "updates", plan.metric.name, "time left", *_headings(keys), ""]]
    for each in states:
        updates = f"{each.update}/{each.total}" if each.total else ""
        cells = [each.name, each.word, updates, figure(each.score), duration(each.seconds_left)]
        rows.append([*cells, *(each.result.swept.get(key, "") for key in keys), each.remark])
    return aligned(rows)


def bar_of(stage: Stage) -> str:
    """A stage's title, and how far it is if that is known."""
    if not stage.total:
        return printable(stage.title)
    share = min(stage.done / stage.total, 1)
    return f"{printable(stage.title)}  [{'#' * int(_BAR * share):-<{_BAR}}] {share:.0%}"


def headline(plan: Plan, states: Sequence[State], seconds_left: float | None) -> str:
    """How many trials are done, running and waiting, the best so far, and the time left."""
    words = Counter(each.word for each in states)
    done, failed = (sum(words[word] for word in group) for group in (ENDED, FAILED))
    running = words["running"] + words["trained"]
    waiting = len(states) - done - failed - running + plan.points_to_come * plan.seeds_of_a_point
    line = f"{done} done, {running} running, {waiting} waiting" + f", {failed} failed" * bool(failed) + "."
    scores = {each.name: each.score for each in states if each.score is not None and each.word != "running"}
    completed = {each.name: scores[each.name] for each in states if each.word == "completed" and each.name in scores}
    if rivals := completed or scores:
        best = min(rivals, key=lambda name: plan.metric.badness(rivals[name]))
        line += f" Best so far: {plan.metric.name} {figure(rivals[best])}, by {best}."
    return line + f" About {duration(seconds_left)} left." * bool(seconds_left)


def leaderboard(plan: Plan, due: Mapping[str, str] = {}) -> list[str]:
    """The best points with their swept values, and what limits the winner's lead."""
    from ortsweep.report.findings import remarks_on_ranking  # these import pandas
    from ortsweep.report.leaderboard import read_leaderboard

    entries, keys = read_leaderboard(plan, due), [key for key in plan.swept_keys if key != "seed"]
    rows, metric = [["#", "trial", "status", plan.metric.name, *_headings(keys)]], plan.metric.name
    for place, entry in enumerate(entries[:_MOST_RANKED], 1):
        score = figure(entry.means.get(metric))
        score += f" ± {spread:.2g}" if (spread := entry.deviations.get(metric)) is not None else ""
        rows.append(
            [str(place), entry.leader.name, entry.leader.status, score, *map(entry.leader.swept.__getitem__, keys)]
        )
    others = Counter(entry.leader.status for entry in entries[_MOST_RANKED:])
    rest = ", ".join(f"{count} {status}" for status, count in others.items())
    more = [f"{plan.output_dir / 'summary.csv'} has the others: {rest}."] * bool(others)
    return [*aligned(rows), *more, *remarks_on_ranking(entries, plan)]
