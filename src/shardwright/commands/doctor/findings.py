"""What a check says."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal

from shardwright.errors import ShardwrightError

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class LaunchFinding:
    """One mistake or remark.

    Attributes:
        severity: An error will fail or mislead on the target. A warning may, and a note is only worth knowing.
        code: A stable name for this kind of finding.
        cause: What is wrong, and what comes of it.
        fix: The corrected line, if there is one.
        advice: The next step, where the line alone does not say it.
        file: None for the command line.
    """

    severity: Severity
    code: str
    cause: str
    fix: str | None = None
    advice: str = ""
    file: str | None = None
    line: int | None = None

    def lines(self) -> list[str]:
        """As text for people."""
        place = (self.file or "command") + (f":{self.line}" if self.line else "")
        fix = [f"    {line}" for line in self.fix.split("\n")] if self.fix else []
        return [f"{self.severity}: {place}: {self.cause}", *([f"  {self.advice}"] if self.advice else []), *fix]


def from_error(error: ShardwrightError, code: str, severity: Severity = "error") -> LaunchFinding:
    return LaunchFinding(severity, code, error.cause, advice=error.advice, file=error.file)


def resave(path: str, reader: str, severity: Severity) -> LaunchFinding:
    cause = f"is saved as UTF-8 with a byte order mark, which {reader} cannot read"
    return LaunchFinding(severity, "encoding", cause, advice="Save it as UTF-8 with no byte order mark.", file=path)


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is probably a slip for."""
    plain = name.lower().strip().replace("-", "_")[:100]
    return next(iter(get_close_matches(plain, sorted(known), n=1, cutoff=0.82)), None)
