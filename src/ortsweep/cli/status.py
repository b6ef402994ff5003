"""`ortsweep status`: where each trial of the latest sweep stands."""

import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ortsweep.console.lines import table_of_states
from ortsweep.console.states import States, state_of
from ortsweep.console.view import watching
from ortsweep.logs import terminal
from ortsweep.report.leaderboard import all_results, read_leaderboard
from ortsweep.report.results import extension_results
from ortsweep.store.running import has_a_run
from ortsweep.sweep.plan import Plan

_SECONDS_BETWEEN_LOOKS = 2


def status(output_dir: Path, follows: bool = False) -> None:
    """Prints a line for each trial of the latest sweep and each extension, the running ones first.

    With `follows`, it first shows the live view until the run has ended.
    """
    if follows:
        _follow(output_dir)
    plan = Plan.latest(output_dir)
    states = list(map(state_of, all_results(read_leaderboard(plan))))
    for parent, result in extension_results(plan):
        state = state_of(result)
        states.append(replace(state, remark="; ".join(filter(None, [f"it extends {parent}", state.remark]))))
    states.sort(key=lambda each: each.word != "running")
    counts = [f"{count} {word}" for word, count in Counter(each.word for each in states).items()]
    counts += [f"{plan.points_to_come} points still to be proposed"] * bool(plan.points_to_come)
    terminal.info("%s", "\n".join([*table_of_states(plan, states), ", ".join(counts)]))


def _follow(output_dir: Path) -> None:
    plan, states = Plan.latest(output_dir), States()
    with watching(lambda: plan):
        while has_a_run(output_dir) or any(each.word == "running" for each in states.of(plan)):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            plan = latest if (latest := Plan.latest(output_dir)).file != plan.file else plan
