"""The view of a running sweep: a few lines that change in place on a terminal, and elsewhere a line for each event."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ortsweep.console.lines import bar_of, figure, headline, table_of_states
from ortsweep.console.pace import Pace
from ortsweep.console.states import ENDED, FAILED, State, States
from ortsweep.files import remove
from ortsweep.logs import printable
from ortsweep.stages import FOLDER_VARIABLE, Stage, stages_in
from ortsweep.sweep.plan import Plan

Show = Callable[[Plan, Sequence[State], float | None, Sequence[Stage]], None]

_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_HEADLINES = 1.0, 60.0
_MOST_SHARE_OF_A_CORE = 0.03
_MOST_RUNNING = 8


@contextmanager
def watching(plan_now: Callable[[], Plan]) -> Iterator[None]:
    """Shows the sweep on the standard error output, within the block."""
    from_files, pace, has_ended = States(), Pace(), threading.Event()

    def look(show: Show) -> None:
        with suppress(Exception):  # a file that is damaged or being replaced must not stop the run that will mend it
            states = from_files.of(plan := plan_now())
            show(plan, states, pace.seconds_left(plan, states, time.monotonic()), stages_in(folder))

    def keep_looking(show: Show) -> None:
        cost = 0.0
        while not has_ended.wait(max(_SECONDS_BETWEEN_LOOKS, cost / _MOST_SHARE_OF_A_CORE)):
            start = time.thread_time()
            look(show)
            cost = time.thread_time() - start
        look(show)

    with ExitStack() as stack:
        folder = stack.enter_context(_folder_for_stages(plan_now().output_dir))
        is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        look(show := stack.enter_context(_in_place()) if is_terminal else _Events())
        (thread := threading.Thread(target=keep_looking, args=[show], daemon=True)).start()
        stack.callback(thread.join)
        stack.callback(has_ended.set)
        yield


@contextmanager
def _folder_for_stages(output_dir: Path) -> Iterator[Path]:
    """It lies among the results, which a cluster's nodes see too."""
    remove(folder := output_dir.absolute() / "logs/.stages")
    folder.mkdir(parents=True)
    os.environ[FOLDER_VARIABLE] = str(folder)
    try:
        yield folder
    finally:
        del os.environ[FOLDER_VARIABLE]
        with suppress(OSError):
            remove(folder)


class _Events:
    """Prints a line when a stage begins, when a trial starts, pauses or ends, and now and then how far the sweep is."""

    def __init__(self) -> None:
        self._words: dict[str, str] | None = None
        self._named: set[str] = set()
        self._last_headline, self._wait = time.monotonic(), _SECONDS_BETWEEN_HEADLINES

    def __call__(
        self, plan: Plan, states: Sequence[State], seconds_left: float | None, stages: Sequence[Stage]
    ) -> None:
        titles, now = dict.fromkeys(each.title for each in stages), time.monotonic()
        lines = [printable(title) for title in titles if title not in self._named]
        self._named |= titles.keys()
        for each in states if self._words is not None else ():
            if each.word != (self._words or {}).get(each.name) and each.word in ("running", "paused", *ENDED, *FAILED):
                score = f", {plan.metric.name} {figure(each.score)}" * (each.score is not None)
                lines.append(f"{each.name}: {each.word}{score}" + f" ({printable(each.remark)})" * bool(each.remark))
        if self._words is None or now > self._last_headline + self._wait:
            lines += [headline(plan, states, seconds_left), *(bar_of(each) for each in stages if each.total)]
            self._last_headline, self._wait = now, min(1.5 * self._wait, 3600)
        self._words = {each.name: each.word for each in states}
        sys.stderr.write("".join(f"{line}\n" for line in lines))


@contextmanager
def _in_place() -> Iterator[Show]:
    """Whatever this process and its jobs print meanwhile goes through a pipe, and appears above the view."""
    from rich.console import Console, Group
    from rich.live import Live
    from rich.text import Text

    streams = {number: os.dup(number) for number in (1, 2) if os.isatty(number)}
    console, (outlet, inlet) = Console(file=os.fdopen(os.dup(2), "w")), os.pipe()

    def pass_on() -> None:
        for line in os.fdopen(outlet, errors="replace"):
            console.print(Text.from_ansi(line.rstrip("\n")), soft_wrap=True)

    def show(plan: Plan, states: Sequence[State], seconds_left: float | None, stages: Sequence[Stage]) -> None:
        running = [each for each in states if each.word == "running"][:_MOST_RUNNING]
        text = Text(headline(plan, states, seconds_left), "bold")
        lines = [
            *map(bar_of, stages[:_MOST_RUNNING]),
            *(table_of_states(plan, running, with_keys=False) if running else ()),
        ]
        table = Text("\n".join(lines), no_wrap=True, overflow="ellipsis")
        live.update(Group(text, table) if lines else text, refresh=True)

    with Live(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as live:
        console.show_cursor()  # or it would stay hidden if this process were killed
        (reader := threading.Thread(target=pass_on, daemon=True)).start()
        for number in streams:
            os.dup2(inlet, number)
        os.close(inlet)
        try:
            yield show
        finally:
            for number, saved in streams.items():
                os.dup2(saved, number)
                os.close(saved)
            reader.join(1)
