"""Cuts shell source into words and operators.

This is by hand because tree-sitter-bash 0.25 splits `$A/$B/c.json` in two, and shlex drops the quotes that say which
shell expands a variable.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_OPERATOR = re.compile(r"&>>?|\d*(?:<<<|<<-?|>>|>&|<&|>\||[<>](?!\())|&&|\|\||\|&|;;|[;&|()\n]")
_GAP = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_PLAIN = re.compile(r"""[^ \t\n;&|()<>'"\\$`]+""")
_IN_QUOTES = re.compile(r'[^"\\$`]+')
_VARIABLE = re.compile(r"\$(?:[A-Za-z_]\w*|[\d@*#?$!-])", re.ASCII)
_MAX_NESTING = 32
_CLOSERS = {"(": ")", "{": "}"}


class UnclosedError(Exception):
    """A quote or a bracket that never ends. Its argument is the opener's offset."""


class Part(NamedTuple):
    """Letters, or the source of one expansion."""

    text: str
    quoted: bool
    expands: bool = False


@dataclass(frozen=True)
class Token:
    """A word if it has parts, else an operator."""

    source: str
    start: int
    parts: tuple[Part, ...] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.source)


def tokens(text: str) -> Iterator[Token]:
    """Comments and the bodies of here-documents are left out."""
    at, previous = 0, ""
    markers: list[str] = []
    while (gap := _GAP.match(text, at)) and (at := gap.end()) < len(text):
        if operator := _OPERATOR.match(text, at):
            token = Token(operator[0], at)
        else:
            parts, end = _word(text, at)
            token = Token(text[at:end], at, tuple(parts) or (Part("", True),))
            if previous.lstrip("0123456789") in ("<<", "<<-"):
                markers.append("".join(part.text for part in parts))
        yield token
        at, previous = token.end, token.source
        while token.source == "\n" and markers:
            last = re.compile(rf"^\t*{re.escape(markers.pop(0))}$", re.MULTILINE).search(text, at)
            at = last.end() if last else len(text)


def _word(text: str, at: int) -> tuple[list[Part], int]:
    parts: list[Part] = []
    opened: int | None = None
    while at < len(text):
        letter, quoted = text[at], opened is not None
        if plain := (_IN_QUOTES if quoted else _PLAIN).match(text, at):
            parts.append(Part(plain[0], quoted))
            at = plain.end()
        elif letter == '"':
            opened = None if quoted else at
            parts.append(Part("", True))
            at += 1
        elif letter == "'":
            end = _end(text, at)
            parts.append(Part(text[at + 1 : end - 1], True))
            at = end
        elif letter == "\\":
            after = text[at + 1 : at + 2]
            if after != "\n":
                parts.append(Part("\\" + after if quoted and after not in '"$`\\' else after, True))
            at += 2
        elif letter == "`" or text.startswith(("$(", "${", "<(", ">("), at):
            end = _end(text, at if letter == "`" else at + 1)
            parts.append(Part(text[at:end], quoted, expands=True))
            at = end
        elif letter == "$":
            variable = _VARIABLE.match(text, at)
            parts.append(Part(variable[0] if variable else "$", quoted, expands=bool(variable)))
            at += len(parts[-1].text)
        else:
            break
    if opened is not None:
        raise UnclosedError(opened)
    return parts, at


def _end(text: str, start: int) -> int:
    """The offset after whatever closes the quote or bracket at `start`."""
    waiting = [_CLOSERS.get(text[start], text[start])]
    at = start + 1
    while at < len(text):
        letter, closer = text[at], waiting[-1]
        if len(waiting) > _MAX_NESTING:
            raise RecursionError
        if letter == closer:
            waiting.pop()
            if not waiting:
                return at + 1
        elif letter == "\\" and closer != "'":
            at += 1
        elif closer == '"' and text.startswith("$(", at):
            waiting.append(")")
            at += 1
        elif closer == ")" and letter == "#" and text[at - 1].isspace():
            at += len(text[at:].partition("\n")[0])
        elif closer in ")}" and (letter in "'\"`" or _CLOSERS.get(letter) == closer):
            waiting.append(_CLOSERS.get(letter, letter))
        at += 1
    raise UnclosedError(start)
