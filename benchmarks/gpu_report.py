"""One job's table, and the checks that its contenders have done the same work and learnt from it."""

import statistics

from gpu_jobs import Job, batches_of
from gpu_turns import OURS, RIVALS, Start, Timing

Results = dict[str, tuple[Start, list[Timing]]]  # for each contender
_COLUMNS = ["ms", "Tokens a second", "Beside the faster rival", "Peak GB", "Compiling, s", "Starting, s"]
_COLUMNS += ["Trained weights", "Loss"]
_SAME = 0.02  # the share by which first losses may differ, through rounding and dropout


def _seconds(turns: list[Timing]) -> float:
    return statistics.median(each.seconds for each in turns)


def _losses(turns: list[Timing]) -> tuple[float, float]:
    """Returns the means of the first and the last pass, which have the same batches."""
    return statistics.fmean(turns[0].first_losses), statistics.fmean(turns[-1].last_losses)


def _ratio(turns: list[Timing], rival: list[Timing]) -> str:
    ratios = [theirs.seconds / own.seconds for own, theirs in zip(turns, rival, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def table(job: Job, results: Results) -> str:
    """There is no ratio unless both rivals have run, since the missing one might be the faster."""
    tokens = sum(len(text.ids) for batch in batches_of(job) for text in batch)
    faster = min((results[name][1] for name in RIVALS), key=_seconds) if RIVALS.keys() <= results.keys() else None
    rows = [["", *_COLUMNS], ["---"] * (1 + len(_COLUMNS))]
    for name, (start, turns) in results.items():
        seconds, peak = _seconds(turns), max(each.peak_gb for each in turns)
        rows.append(
            [
                RIVALS.get(name) or OURS[name][0],
                f"{1e3 * seconds / job.batches:.1f}",
                f"{tokens / seconds:,.0f}",
                _ratio(turns, faster) if faster else "",
                f"{peak:.1f}" if peak else "",
                f"{start.compiling_seconds:.0f}",
                f"{start.loading_seconds + turns[0].warming_seconds:.0f}",
                f"{start.trained_weights:,}",
                "{:.3f} to {:.3f}".format(*_losses(turns)),
            ]
        )
    title = f"{job.name}: {job.batch_size} texts and {tokens / job.batches:,.0f} tokens an update"
    return "\n".join(["", title, "", *(f"| {' | '.join(row)} |" for row in rows)])


def faults(job: Job, results: Results) -> list[str]:
    found = []
    for name, (_, turns) in results.items():
        first, last = _losses(turns)
        if not last < first:
            found.append(f"The loss of {name} on {job.name} did not fall.")
    compared = {
        "first losses": {name: turns[0].first_losses[0] for name, (_, turns) in results.items()},
        "numbers of trained weights": {name: start.trained_weights for name, (start, _) in results.items()},
    }
    for what, values in compared.items():
        if values and max(values.values()) > (1 + _SAME) * min(values.values()):
            found.append(f"The contenders on {job.name} did not do the same work. Their {what} are {values}.")
    return found
