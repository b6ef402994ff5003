"""What has become of the jobs that one run of Snakemake has submitted."""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from ortsweep.errors import UserError
from ortsweep.slurm import batch, commands

# The controller never shows one of these for a job that it requeues. Any other state is on the way to one of them.
_ENDS = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_ENDS |= {"TIMEOUT"}
_NEVER_STARTS = re.compile(r"DependencyNeverSatisfied|JobHoldMaxRequeue|launch.failed|SPECIAL_EXIT")
_ASKS_TOO_MUCH = re.compile(r"PartitionTimeLimit|(QOS|Assoc)Max\w+PerJob")
_NEEDS_SOMEONE = re.compile(r"[Hh]eld|HOLD|Partition(Config|Down|Inactive|NodeLimit)|BadConstraints|Invalid|NotAllowed")
_COLUMNS = "JobID:32,State:32,PreemptTime:32,Partition:512,Reason:128"


class Fate(Enum):
    """What is to be done about a job."""

    ALIVE = "wait"
    HELD = "wait, and say why"
    SUCCEEDED = "go on"
    INTERRUPTED = "submit it again"
    FAILED = "use up a retry"
    STUCK = "cancel it, and use up a retry"


class Finding(NamedTuple):
    """A job's fate, and SLURM's words for it."""

    fate: Fate
    why: str = ""


@dataclass
class Follower:
    """Follows the jobs of one name. Only the controller can say that one has ended: sacct lags behind a requeue."""

    name: str
    seconds_to_settle: float  # until a file that a job wrote is seen here
    _missing_since: dict[str, float] = field(default_factory=dict)

    def look(self, job_ids: Collection[str], clusters: Collection[str] = ()) -> dict[str, Finding]:
        """Returns a finding for each job. Raises UserError if the controller does not answer."""
        where = [f"--clusters={','.join(clusters)}"] if clusters else ["--federation"]
        listing = commands.squeue(*where, "--states=all", f"--name={self.name}", f"--Format={_COLUMNS}")
        rows = (line.strip().split(maxsplit=4) for line in listing.splitlines())
        # A federation revokes a job's copies on the clusters that do not run it.
        listed = {row[0]: _of_listed(*row) for row in rows if len(row) == 5 and row[1] != "REVOKED"}
        forgotten = [each for each in job_ids if each not in listed]
        self._missing_since = {each: self._missing_since.get(each, time.monotonic()) for each in forgotten}
        accounted = _accounted(forgotten, where)
        return {each: listed.get(each) or self._of_forgotten(each, accounted.get(each)) for each in job_ids}

    def _of_forgotten(self, job_id: str, accounted: str | None) -> Finding:
        if batch.note_of(job_id) == batch.COMPLETED:
            return Finding(Fate.SUCCEEDED)
        if time.monotonic() - self._missing_since[job_id] < self.seconds_to_settle:
            return Finding(Fate.ALIVE)
        return _of_ended(job_id, accounted or "gone, and SLURM has forgotten why", was_preempted=False)


def _of_listed(job_id: str, state: str, preempt_time: str, partitions: str, reason: str) -> Finding:
    if state in _ENDS:
        return _of_ended(job_id, state, preempt_time[0].isdigit())
    why = f"{state} ({reason})"
    # Of several partitions, the reason tells of only one.
    if _NEVER_STARTS.search(why) or (state == "PENDING" and _ASKS_TOO_MUCH.match(reason) and "," not in partitions):
        return Finding(Fate.STUCK, why)
    return Finding(Fate.HELD if _NEEDS_SOMEONE.search(why) else Fate.ALIVE, why)


def _of_ended(job_id: str, state: str, was_preempted: bool) -> Finding:
    if state == "COMPLETED":
        return Finding(Fate.SUCCEEDED)
    can_go_on = was_preempted or state == "PREEMPTED" or batch.note_of(job_id) == batch.UNFINISHED
    return Finding(
        Fate.INTERRUPTED if can_go_on and state not in ("CANCELLED", "OUT_OF_MEMORY") else Fate.FAILED, state
    )


def _accounted(job_ids: list[str], where: list[str]) -> dict[str, str]:
    """The last states that SLURM's accounting has, if there is any. It writes "CANCELLED by 1000"."""
    with suppress(UserError):
        if job_ids:
            listing = commands.ask("sacct", *where, "-nXP", "--format=JobIDRaw,State", f"--jobs={','.join(job_ids)}")
            return {job: state for job, state in re.findall(r"^(\d+)\|(\w+)", listing, re.MULTILINE) if state in _ENDS}
    return {}
