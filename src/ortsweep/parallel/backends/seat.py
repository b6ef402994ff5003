"""What a process must know to join a job."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Seat:
    """A rank's number, how many ranks there are, and where they meet. A backend's factory is given one."""

    rank: int
    size: int
    folder: Path
    """Where the ranks meet: a folder that all of them see, and that no other job or earlier attempt has used."""
    local_rank: int = 0
    """Among the ranks on this machine. It chooses the GPU."""
    one_machine: bool = True
    """Then nothing listens on an address other than loopback."""
    timeout: float = DEFAULT_TIMEOUT
    """Seconds after which a wait for another rank fails."""

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.size:
            raise ValueError(f"A job of {self.size} ranks has no rank {self.rank}.")
