"""Shell words whose values may be known only in part.

What only the running job can know, such as `$(hostname)`, stays in a value as its own source text, moved into one of
Unicode's private planes. There it passes through variables, splitting and `bash -c` as plain letters.
"""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass

_UNKNOWN = 0xF0000
_EARLY = 0x100000
_HIDDEN = re.compile("([\U000f0000-\U0010ffff]+)")
_HIDDEN_EARLY = re.compile("[\U00100000-\U0010ffff]+")


def hide(source: str, *, early: bool = False) -> str:
    """The value of an expansion that we cannot work out. `early` marks a task's rank read before srun has set it."""
    plane = _EARLY if early else _UNKNOWN
    return "".join(chr(plane + ord(letter)) if ord(letter) < 0xFFFE else letter for letter in source)


def show(value: str) -> str:
    return "".join(chr(ord(letter) & 0xFFFF) if ord(letter) >= _UNKNOWN else letter for letter in value)


def is_known(value: str) -> bool:
    return not _HIDDEN.search(value)


def is_early(value: str) -> bool:
    return bool(_HIDDEN_EARLY.search(value))


def number(value: object) -> int | None:
    """A count or an index, if that is what the value is."""
    return int(str(value)) if re.fullmatch(r"[0-9]{1,9}", str(value)) else None


def quote(value: str) -> str:
    """Source text that gives the value again."""
    parts = [part for part in _HIDDEN.split(value) if part]
    if len(parts) > 1:  # "$NAME" must not run into the letters after it
        parts = [_braced(part) if re.match(r"\w", after, re.ASCII) else part for part, after in _with_next(parts)]
    return "".join(shlex.quote(part) if is_known(part) else part for part in parts) or "''"


def double_quote(source: str) -> str:
    """One word that hands `source` to an inner shell. Only what is hidden is left for the outer shell to expand."""
    return '"' + re.sub(r'(["$`\\])', r"\\\1", source) + '"'


def _with_next(parts: list[str]) -> list[tuple[str, str]]:
    return list(zip(parts, [*parts[1:], ""], strict=True))


def _braced(part: str) -> str:
    return part if is_known(part) else hide(re.sub(r"\$(\w+)$", r"${\1}", show(part)))


@dataclass(frozen=True, eq=False)
class Word:
    """An argument as the program receives it, and as it was or could be written."""

    value: str
    source: str

    @classmethod
    def of(cls, value: str) -> Word:
        return cls(value, quote(value))

    @property
    def name(self) -> str:
        """The program that it names, without the folder."""
        return self.value.rpartition("/")[2]
