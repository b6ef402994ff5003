"""What ranks that are processes tell the launcher, and what it concludes from that."""

import signal
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ortsweep.parallel.launcher.failures import RankError, RankKilled

Kind = Literal["started", "status", "log", "result", "error", "exited"]


class Report(NamedTuple):
    """One message about a rank. By kind, its content is a pid, Status, LogRecord, result, exception or exit code."""

    kind: Kind
    rank: int
    content: Any


@dataclass
class Reports:
    """How the ranks have ended so far. Errors and deaths are in the order in which the launcher heard of them."""

    results: dict[int, Any] = field(default_factory=dict)
    errors: list[Exception] = field(default_factory=list)
    exit_codes: dict[int, int] = field(default_factory=dict)
    disconnected: list[int] = field(default_factory=list)

    def add(self, report: Report) -> None:
        """Records a result, an error or an exit."""
        match report.kind:
            case "result":
                self.results[report.rank] = report.content
            case "error":
                self.errors.append(report.content)
            case "exited":
                self.exit_codes[report.rank] = report.content

    @property
    def has_failure(self) -> bool:
        return bool(self.errors or self.disconnected or self.exit_codes)

    def first_cause(self, otherwise: str) -> Exception:
        """The failure that provoked the others. If none was reported, a RankError with the message `otherwise`."""
        # A rank that raises keeps its connections open, so only a death makes others fail.
        if dead := self.disconnected or list(self.exit_codes):
            code = self.exit_codes.get(dead[0])
            return (RankKilled if code == -signal.SIGKILL else RankError)(f"Rank {dead[0]} {_how_it_ended(code)}")
        return self.errors[0] if self.errors else RankError(otherwise)


def _how_it_ended(code: int | None) -> str:
    if code is None:
        return "died. The standard error output may say why."
    if code >= 0:
        return f"exited with status {code} before it had finished."
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL. The usual cause is a lack of memory."
    return f"was killed by signal {-code}: {signal.strsignal(-code)}."
