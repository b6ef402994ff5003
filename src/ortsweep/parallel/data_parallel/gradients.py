"""Where gradients are written and when they travel: all of them once per update, or ZeRO-2's few at a time."""

import itertools
from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from ortsweep.parallel.data_parallel.buckets import Bucket, merge
from ortsweep.parallel.data_parallel.overlap import Tasks
from ortsweep.parallel.data_parallel.summing import ExactSum

_AMPLE_WINDOW = 2**20  # elements, beside which the latency of a message is small


def _views(memory: Tensor, bucket: Bucket) -> dict[int, Tensor]:
    return {span.tensor: memory.narrow(0, span.offset - bucket.start, span.length) for span in bucket.ranges}


def _neighbours(buckets: Sequence[Bucket], tied: Collection[int]) -> list[list[Bucket]]:
    runs = itertools.groupby(buckets, lambda bucket: bucket.tensors[0] in tied)
    return [list(run) for is_tied, run in runs if not is_tied]


class WholeGradients:
    """Keeps all gradients on every replica, without ZeRO or at its stage 1. Each bucket is one message."""

    def __init__(
        self, weights: Tensor, own: slice, buckets: list[Bucket], tied: Collection[int], summing: ExactSum, tasks: Tasks
    ) -> None:
        self._buckets, self._tied, self._summing, self._tasks = buckets, tied, summing, tasks
        self._flat = torch.zeros_like(weights)
        self.own = self._flat[own]
        self.of = {span.tensor: self._flat.narrow(0, span.offset, span.length) for span in merge(buckets).ranges}
        self.accumulated = set(self.of)
        self.cuts = [len(buckets)]
        self.idle: Tensor | None = None
        self._sent = 0

    def clear(self, accumulate: bool) -> None:
        if accumulate:
            self._flat.zero_()

    def ready(self, buckets: int, last_micro_batch: bool, loss_scale: Tensor) -> None:
        if last_micro_batch and self._tasks.in_background:
            self._send(buckets, loss_scale)

    def finish(self, loss_scale: Tensor) -> None:
        self._send(len(self._buckets), loss_scale)
        self._tasks.wait()
        self._sent = 0

    def add_up(self, bucket: Bucket, loss_scale: Tensor) -> None:
        self._summing.add_up(self._flat[bucket.start : bucket.stop], bucket, loss_scale)

    def _send(self, buckets: int, loss_scale: Tensor) -> None:
        for bucket in self._buckets[self._sent : buckets] if self._summing.group.size > 1 else ():
            if bucket.tensors[0] not in self._tied:
                self._tasks.start(partial(self.add_up, bucket, loss_scale))
        self._sent = max(self._sent, buckets)


class SlicedGradients:
    """Keeps only a replica's own slice of the gradients, for ZeRO stages 2 and 3.

    Buckets take turns in a window, or in two while one of them travels.

    Neighbours that fit in it together take one turn, which spares a cut and a message. So the window is as long as the
    longest bucket, or, where all are short, up to an eighth of the gradient.
    """

    def __init__(
        self, weights: Tensor, own: slice, buckets: list[Bucket], tied: Collection[int], summing: ExactSum, tasks: Tasks
    ) -> None:
        self._own_slice, self._summing, self._tasks = own, summing, tasks
        self.own = weights.new_zeros(own.stop - own.start)
        self._turns = _turns(_neighbours(buckets, tied))
        longest = max((turn.length for turn in self._turns), default=0)
        windows = [weights.new_zeros(longest) for _ in self._turns[: 2 if tasks.in_background else 1]]
        self.idle = windows[0] if windows else None
        self._memory = {turn: window[: turn.length] for turn, window in zip(self._turns, itertools.cycle(windows))}
        self._memory |= {bucket: weights.new_zeros(bucket.length) for bucket in buckets if bucket.tensors[0] in tied}
        self.of = {
            tensor: view for each, memory in self._memory.items() for tensor, view in _views(memory, each).items()
        }
        self.accumulated = set(tied)
        count_up_to = {bucket.ranges[-1]: number for number, bucket in enumerate(buckets, 1)}
        self.cuts = [*(count_up_to[turn.ranges[-1]] for turn in self._turns[:-1]), len(buckets)]
        self._next = self._micro_batches = 0

    def clear(self, accumulate: bool) -> None:
        self.own.zero_()
        if accumulate:
            for tensor in self.accumulated:
                self.of[tensor].zero_()

    def ready(self, buckets: int, last_micro_batch: bool, loss_scale: Tensor) -> None:
        due = self.cuts[self._next]
        if buckets > due:
            raise ValueError(f"ZeRO-2 reuses its memory after {due} buckets, but the backward pass ran to {buckets}.")
        if buckets == due:
            if self._turns:
                self._tasks.start(partial(self.add_up, self._turns[self._next], loss_scale))
            self._next = (self._next + 1) % len(self.cuts)
            self._micro_batches += not self._next
            # The other window is written next, except that a micro-batch always begins in the first.
            self._tasks.wait(but_for_last=1 if self._next or len(self.cuts) % 2 == 0 else 0)

    def finish(self, loss_scale: Tensor) -> None:
        if self._turns and (self._next or not self._micro_batches):
            raise ValueError(f"ZeRO-2 must be told of each of the cuts {self.cuts} in every micro-batch.")
        self._micro_batches = 0
        self._tasks.wait()

    def add_up(self, bucket: Bucket, loss_scale: Tensor) -> None:
        memory, own = self._memory[bucket], self._own_slice
        self._summing.add_up(memory, bucket, loss_scale)
        start, stop = max(bucket.start, own.start), min(bucket.stop, own.stop)
        if start < stop:
            self.own[start - own.start : stop - own.start].add_(memory[start - bucket.start : stop - bucket.start])


def _turns(runs: list[list[Bucket]]) -> list[Bucket]:
    lengths = [bucket.length for run in runs for bucket in run]
    window = max([*lengths, min(sum(lengths) // 8, _AMPLE_WINDOW)])
    turns = []
    for first, *rest in runs:
        turns.append(first)
        for bucket in rest:
            if bucket.stop - turns[-1].start <= window:
                turns[-1] = merge([turns[-1], bucket])
            else:
                turns.append(bucket)
    return turns
