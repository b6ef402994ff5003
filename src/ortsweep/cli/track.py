"""`ortsweep track`: sends the trackers what they have missed."""

from pathlib import Path

from ortsweep.errors import UserError
from ortsweep.logs import terminal
from ortsweep.sweep.plan import Plan
from ortsweep.tracking.sending import senders_for


def track(output_dir: Path) -> bool:
    """Returns whether every tracker now has all of the latest sweep."""
    if not (senders := senders_for(plan := Plan.latest(output_dir))):
        raise UserError("The latest sweep names no tracker. Add `tracking` to its config, and run it again.")
    outcomes = [sender.send(plan, is_last_chance=True) for sender in senders]
    if all(outcomes):
        terminal.info("The trackers are up to date.")
    return all(outcomes)
