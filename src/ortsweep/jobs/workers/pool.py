"""Starts and ends workers, and takes each job to one. Many threads call it at once, one for each job."""

import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from multiprocessing.connection import Connection
from typing import cast

import psutil

from ortsweep.jobs.attempts import excuse
from ortsweep.jobs.workers import imports
from ortsweep.jobs.workers.job import Job
from ortsweep.jobs.workers.needs import RECORDS, Needs, needs_of
from ortsweep.jobs.workers.nursery import THREAD_VARIABLES, Nursery
from ortsweep.jobs.workers.placing import Place, on_a_gpu, on_the_cpu
from ortsweep.jobs.workers.seating import MOST_LANES, Seat, Seating
from ortsweep.jobs.workers.worker import Beginning, Ending, Order, Report, Threads
from ortsweep.logs import printable
from ortsweep.memory.capacity import Capacity
from ortsweep.runtime.local_gpus import VISIBLE_VARIABLE, claim, visible_gpus
from ortsweep.store.attempts import attempts_of
from ortsweep.sweep.trial import Trial

_SECONDS_BETWEEN_LOOKS = 0.2  # at whether the run is stopping
_MOST_FALSE_STARTS = 3


@dataclass(eq=False, kw_only=True)
class _Try(Seat):
    number: int
    has_begun: bool = False
    has_succeeded: bool | None = None
    has_died: bool = False
    had_company: bool = False  # other jobs, or what they left on the GPU


@dataclass(eq=False, kw_only=True)
class _Worker(Place):
    connection: Connection
    seat_on_the_machine: ExitStack
    process: psutil.Process | None = None

    @property
    def tries(self) -> list[_Try]:
        return cast(list[_Try], self.seats)


class Pool:
    """Once `is_stopping`, no job starts. `Seating` explains `cores` and `most_lanes`.

    `ahead` names modules that jobs will need. `later` ones wait until a trial has its worker, in whose memory they
    would count.
    """

    def __init__(
        self,
        capacity: Capacity,
        cores: int,
        is_stopping: Callable[[], bool],
        ahead: Sequence[str] = (),
        later: Sequence[str] = (),
        environment: Mapping[str, str] = {},
        most_lanes: int = MOST_LANES,
    ) -> None:
        self._is_stopping, self._environment, self._later = is_stopping, environment, later
        self._capacity = replace(capacity, has_gpus=capacity.has_gpus and _torch_has_cuda())
        self._gpus = (visible_gpus() or [""]) if self._capacity.has_gpus else []
        self._seating, self._numbers = Seating(cores, capacity.gpu, most_lanes), itertools.count()
        self._changed, self._workers, self._waiting = threading.Condition(), list[_Worker](), list[Needs]()
        self._nursery = Nursery(ahead, {**os.environ, **environment})

    @property
    def has_a_queue(self) -> bool:
        """Whether a trial waits for room on a device."""
        return any(each.trains for each in tuple(self._waiting))

    def run(self, job: Job, threads: int = 1, trial: Trial | None = None, environment: Mapping[str, str] = {}) -> bool:
        """Returns whether the job has succeeded. `trial` is the one that it trains or evaluates.

        If a worker dies, or a job fails beside others, nobody knows whose fault that was. So each tries again alone.
        """
        needs = RECORDS if job.work == "records" else Needs(threads=threads)
        if trial and job.work in ("training", "evaluation"):
            needs = needs_of(trial, job.work, threads, self._capacity)
        paths = trial.paths if trial and needs.trains else None
        earlier = len(attempts_of(paths)) if paths else 0
        done = self._try(job, needs, environment)
        if done and not done.has_succeeded and needs.family and (done.has_died or done.had_company):
            cause = "its worker died" if done.has_died else "it failed on a GPU that it shared"
            if paths:
                for attempt in attempts_of(paths)[earlier:]:
                    excuse(attempt, paths, cause)
            time.sleep(_SECONDS_BETWEEN_LOOKS)  # the signal that ended the worker may be on its way here
            if not self._is_stopping():
                _say(f"{trial.name if trial else 'A job'} goes on in a process of its own, because {cause}.")
                done = self._try(job, replace(needs, family=None), environment)
        if done and done.has_died and not self._is_stopping():
            _say(f"ortsweep: the job's process died. The usual cause is a lack of memory. Its log is {job.log}.")
        return bool(done and done.has_succeeded)

    def pass_on(self, signal_name: str) -> None:
        """Sends each worker that signal."""
        for worker in tuple(self._workers):
            with suppress(psutil.Error):
                if worker.process:
                    worker.process.send_signal(signal.Signals[signal_name])

    def close(self) -> None:
        """Ends all processes. Call it when no job runs."""
        with self._changed:
            self._nursery.close()
            for worker in self._workers:
                self._end(worker)
            self._changed.wait_for(lambda: not self._workers, timeout=10)

    def _try(self, job: Job, needs: Needs, environment: Mapping[str, str]) -> _Try | None:
        """Returns None if the run has stopped before the job began. A death before that is no fault of the job."""
        for _ in range(_MOST_FALSE_STARTS):
            if not (done := self._hand_over(job, needs, environment)) or done.has_begun:
                break
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return done

    def _hand_over(self, job: Job, needs: Needs, environment: Mapping[str, str]) -> _Try | None:
        with self._changed:
            self._waiting.append(needs)
            while not self._is_stopping() and not (worker := self._worker_for(job, needs)):
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
            self._waiting.remove(needs)
            if self._is_stopping():
                return None
            assert worker
            threads = max(needs.threads, 1)
            worker.seats.append(own := _Try(needs, time.monotonic(), threads, number=next(self._numbers)))
            for each in worker.tries if needs.on_gpu else ():
                each.had_company |= len(worker.tries) > 1 or worker.warm_lanes > 0
            worker.warm_lanes = max(worker.warm_lanes, sum(each.needs.trains for each in worker.tries))
            self._changed.wait_for(lambda: worker.process or own.has_died)
            own.started = time.monotonic()
            if is_sent := not self._is_stopping():
                variables = {**os.environ, **self._environment, **environment}
                variables |= dict.fromkeys(THREAD_VARIABLES, str(threads))
                variables |= {VISIBLE_VARIABLE: worker.gpu} if worker.gpu else {}
                _send(worker, Order(own.number, job, variables, threads, bool(needs.family) and needs != RECORDS))
                self._changed.wait_for(lambda: own.has_succeeded is not None)
            worker.seats.remove(own)
            worker.family = worker.family if own.has_succeeded else None  # a failure may have left anything behind
            if not (worker.family or worker.tries):
                self._end(worker)
            self._changed.notify_all()
            return own if is_sent else None

    def _worker_for(self, job: Job, needs: Needs) -> _Worker | None:
        """Returns None if the job must wait."""
        waiting = sum(each.trains and each.family == needs.family for each in self._waiting)

        def admits(worker: _Worker) -> bool:
            return self._seating.admits(needs, worker.seats, waiting, worker.warm_lanes)

        workers = self._workers
        choice = on_a_gpu(needs, workers, self._gpus, admits) if needs.on_gpu else on_the_cpu(needs, workers, waiting)
        for each in choice.to_end:
            self._end(each)
        return self._start(job, needs, choice.free_gpus) if choice.starts_one else choice.worker

    def _start(self, job: Job, needs: Needs, free_gpus: Sequence[str]) -> _Worker:
        if not self._nursery.is_alive:
            self._nursery = Nursery((), {**os.environ, **self._environment})
        held = ExitStack()
        gpu = claim([*free_gpus], 1, held)[0] if free_gpus else None
        # Or each worker would import them for itself.
        first, later = (imports.FOR_TRIALS, self._later) if job.work in ("training", "evaluation") else ([], [])
        connection = self._nursery.fork(first, later, MOST_LANES if needs.on_gpu and needs.family else 1)
        self._workers.append(worker := _Worker(needs.family, gpu, connection=connection, seat_on_the_machine=held))
        threading.Thread(target=self._follow, args=[worker], daemon=True).start()
        return worker

    def _end(self, worker: _Worker) -> None:
        """It counts until its connection has closed, when its memory is free."""
        worker.family, worker.is_ending = None, True
        with suppress(psutil.Error):
            if worker.process:
                worker.process.kill()

    def _follow(self, worker: _Worker) -> None:
        with suppress(EOFError, OSError, psutil.Error):
            process = psutil.Process(worker.connection.recv())
            with self._changed:
                worker.process = process
                if worker.is_ending:
                    self._end(worker)
                self._changed.notify_all()
            while True:
                self._hear(worker, worker.connection.recv())
        with self._changed:
            worker.connection.close()
            worker.seat_on_the_machine.close()
            self._workers.remove(worker)
            for each in (each for each in worker.tries if each.has_succeeded is None):
                each.has_succeeded, each.has_died = False, True
            self._changed.notify_all()

    def _hear(self, worker: _Worker, message: Beginning | Report | Ending) -> None:
        with self._changed:
            seat = next(each for each in worker.tries if each.number == message.number)
            if isinstance(message, Beginning):
                seat.has_begun = True
            elif isinstance(message, Ending):
                seat.has_succeeded = message.has_succeeded
            else:
                self._seating.note(seat, message.pace, worker.tries, time.monotonic())
                seated = [seat for each in self._workers for seat in each.tries]
                if (threads := self._seating.threads_for(seat, seated)) != seat.threads:
                    seat.threads = threads
                    _send(worker, Threads(message.number, threads))
            if self._waiting or isinstance(message, Ending):
                self._changed.notify_all()


def _send(worker: _Worker, message: Order | Threads) -> None:
    with suppress(OSError):  # its death is noticed where it is listened to
        worker.connection.send(message)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _torch_has_cuda() -> bool:
    with suppress(metadata.PackageNotFoundError):
        return not metadata.version("torch").endswith("+cpu")
    return False
