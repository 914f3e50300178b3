"""What can be wrong with a save, and what the save is still good for then."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from shardwright.errors import DamagedError, ShardwrightError, UnsupportedError
from shardwright.storage.paths import UnreachableError
from shardwright.transfer.budget import SettingError

Severity = Literal["error", "warning", "note"]
GoodFor = Literal["resuming", "weights", "nothing"]

_USES: tuple[GoodFor, ...] = ("nothing", "weights", "resuming")
_SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

#: Every finding's code, and its usual severity. docs/troubleshooting.md explains each.
CODES: dict[str, Severity] = {
    "shards-missing": "error",
    "shards-mixed": "error",
    "replicas-differ": "error",
    "shards-stale": "warning",
    "step-mismatch": "warning",
    "save-unfinished": "error",
    "file-missing": "error",
    "file-empty": "error",
    "file-cut": "error",
    "file-zeroed": "error",
    "file-corrupt": "error",
    "file-changed": "error",
    "lfs-pointer": "error",
    "not-a-file": "error",
    "unreadable": "error",
    "over-limit": "error",
    "damaged": "error",
    "checksum-mismatch": "error",
    "unchecked": "note",
    "unsupported": "warning",
    "non-finite": "error",
    "masters-mismatch": "error",
    "manifest-damaged": "warning",
    "manifest-stale": "warning",
    "beside-changed": "warning",
    "latest-dangling": "error",
    "latest-missing": "warning",
    "world-size-mismatch": "error",
    "model-file-empty": "warning",
    "model-file-placeholders": "warning",
    "model-file-damaged": "warning",
    "model-file-is-folder": "warning",
    "pytorch-model-bin-missing": "note",
    "trainer-state-missing": "error",
    "scheduler-missing": "error",
    "rng-missing": "warning",
    "lightning-state-missing": "warning",
    "save-only-model": "warning",
    "thinned": "note",
    "model-folder": "note",
    "frozen-not-saved": "warning",
}


@dataclass(frozen=True)
class Finding:
    """One thing that the owner of a save should know.

    Attributes:
        code: A stable name for its kind.
        severity: Only an error is damage.
        command: A command that helps, ready for a shell.
        leaves: The most that the save can be good for, given this.
    """

    code: str
    severity: Severity
    file: str
    cause: str
    advice: str
    command: str
    leaves: GoodFor

    @property
    def summary(self) -> str:
        return f"{self.file}: {self.cause}"

    def as_error(self) -> ShardwrightError:
        """The same fault, for a caller that cannot go on."""
        kinds = {"unsupported": UnsupportedError, "over-limit": UnsupportedError, "unreadable": ShardwrightError}
        return kinds.get(self.code, DamagedError)(self.cause, file=self.file, advice=self.advice, code=self.code)


def finding(
    code: str,
    file: object,
    cause: str,
    advice: str,
    command: str = "",
    leaves: GoodFor = "resuming",
    severity: Severity | None = None,
) -> Finding:
    usual = CODES[code]
    return Finding(code, severity or usual, str(file), cause, advice, command, leaves)


def from_error(error: ShardwrightError, file: object, command: str, leaves: GoodFor) -> Finding:
    """A reader's refusal as damage. `file` stands in if the error names none."""
    if isinstance(error, UnreachableError | SettingError):
        raise error
    code = error.code if error.code in CODES else "file-corrupt" if error.code == "encoding" else "damaged"
    return finding(code, error.file or file, error.cause, error.advice, command, leaves, "error")


def good_for(findings: Iterable[Finding]) -> GoodFor:
    return min((each.leaves for each in findings), key=_USES.index, default="resuming")


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Without repeats, and otherwise in the order given."""
    return tuple(sorted(dict.fromkeys(findings), key=lambda each: _SEVERITIES.index(each.severity)))


def blocking_finding(findings: Iterable[Finding]) -> Finding | None:
    """The chief reason why the save cannot be resumed from."""
    return next((each for each in worst_first(findings) if each.leaves != "resuming"), None)
