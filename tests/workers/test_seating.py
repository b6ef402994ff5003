"""How many trials share a device, against devices whose speeds are made up."""

import pytest

from ortsweep.jobs.workers.needs import Needs
from ortsweep.jobs.workers.seating import MOST_LANES, Seat, Seating
from ortsweep.training.pace import Pace

GB = 2**30


def trials_at_once(throughput, needed=GB, updates=1000, seconds_to_start=1, **limits):
    """Plays 40 trials on a GPU of 80 GB, and returns how many share it for most of the time."""
    seating, needs = Seating(16, 80 * GB, **limits), Needs("", 1, True, True, needed, "kind")
    left, counts, waiting, lanes, now = {}, [], 40, 0, 0.0
    while waiting:
        if seating.admits(needs, [*left], min(waiting, 12), lanes):
            left[Seat(needs, now - seconds_to_start, 1)] = updates
            waiting, lanes = waiting - 1, max(lanes, len(left))
        seconds = len(left) / throughput(len(left))
        now += 0.1
        counts.append(len(left))
        for seat in [*left]:
            left[seat] -= 0.1 / seconds
            seating.note(seat, Pace(seconds, updates, None) if left[seat] > 0 else None, left, now)
            if seat.has_trained:
                del left[seat]
    return max(set(counts), key=counts.count)


@pytest.mark.parametrize(
    ("throughput", "expected"),
    [
        (lambda trials: 100, 1),
        (lambda trials: 100 / trials**0.2, 1),
        (lambda trials: 100 * min(trials, 3), 3),
        (lambda trials: [0, 165, 200, 218, 224, 225, 225][trials], 3),
        (lambda trials: 100 * trials, MOST_LANES),
    ],
)
def test_trials_join_while_the_throughput_rises(throughput, expected):
    assert trials_at_once(throughput) == expected


@pytest.mark.parametrize(
    ("limits", "expected"),
    [({"needed": 30 * GB}, 2), ({"needed": 90 * GB}, 1), ({"most_lanes": 3}, 3), ({"seconds_to_start": 100}, 1)],
)
def test_they_keep_to_the_memory_and_the_limit_and_do_not_warm_up_in_vain(limits, expected):
    assert trials_at_once(lambda trials: 100 * trials, **limits) == expected


@pytest.mark.parametrize(("seconds", "expected"), [(lambda threads: 1 / threads, [3, 2]), (lambda threads: 1, [1, 1])])
def test_idle_cores_go_to_the_trials_that_they_make_faster(seconds, expected):
    seating, needs = Seating(8, None), Needs("family", 1, False, True, kind="kind")
    takers, others = [Seat(needs, 0, 1), Seat(needs, 0, 1)], [Seat(Needs(threads=2), 0, 2), Seat(needs, 0, 1)]
    seating.note(others[1], Pace(1, 9, None), others[1:], 0)
    for _ in range(30):
        for seat in takers:
            seating.note(seat, Pace(seconds(seat.threads), 9, seat.threads), [seat], 0)
            seat.threads = seating.threads_for(seat, takers + others)
    assert [seat.threads for seat in takers] == expected
    assert seating.threads_for(others[1], takers + others) == 1
    assert [seating.threads_for(seat, takers + others + 3 * others[1:]) for seat in takers] == [1, 1]
