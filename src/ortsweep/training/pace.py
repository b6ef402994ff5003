"""How fast a trial goes. Snakemake's process reads this from its workers, so it must stay light."""

from typing import NamedTuple


class Pace(NamedTuple):
    """What a trial reports while it trains."""

    seconds: float  # of an update, of late
    updates_left: int
    threads: int | None  # that it had for those, if it can take more
