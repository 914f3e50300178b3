"""The commands in shell source, in order, with their variables filled in as far as they can be known."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from shardwright.commands.doctor.reading.tokens import Token, UnclosedError, tokens
from shardwright.commands.doctor.reading.variables import Variables
from shardwright.commands.doctor.reading.words import Word, hide, show
from shardwright.errors import ShardwrightError, UnsupportedError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_KEYWORDS = ("if", "then", "elif", "else", "while", "until", "do", "!", "{", "}", "fi", "done", "esac")
_MAX_WORDS, _MAX_STATEMENTS = 50_000, 3000


@dataclass(frozen=True)
class Command:
    """One simple command.

    Attributes:
        words: Leading assignments, then the program and its arguments.
        environment: What the program inherits, those assignments included.
        redirects: The files that its output goes to or comes from.
        span: Where it stands in the source, without its redirections.
        unexported: The variables that are set, but that the program does not inherit.
    """

    words: list[Word]
    environment: dict[str, str]
    redirects: tuple[str, ...] = ()
    line: int = 1
    span: tuple[int, int] = (0, 0)
    unexported: frozenset[str] = frozenset()


def is_assignment(word: Word) -> bool:
    return bool(_ASSIGNMENT.match(word.value))


def read_commands(text: str, variables: Variables, file: str | None) -> list[Command]:
    """Both sides of every branch are read. A variable that a branch sets is unknown after it."""
    reader = _Reader(text, variables, file)
    try:
        return [command for statement in _statements(text) for command in reader.read(*statement)]
    except UnclosedError as error:
        line = text.count("\n", 0, error.args[0]) + 1
        cause = f"a quote or bracket on line {line} is never closed"
        raise ShardwrightError(cause, file=file, advice="Close it.", code="syntax") from None
    except RecursionError:
        raise UnsupportedError("is nested too deeply", file=file, advice="Check the path.") from None


def _statements(text: str) -> Iterator[tuple[list[Token], bool]]:
    """Each statement's tokens, and whether it runs only if the one before failed or succeeded."""
    statement: list[Token] = []
    in_array = conditional = False
    for token in tokens(text):
        if in_array or (token.source == "(" and statement and statement[-1].source.endswith("=")):
            in_array = token.source != ")"
            statement.append(token)
        elif token.parts or "<" in token.source or ">" in token.source:
            statement.append(token)
        else:
            yield statement, conditional
            statement, conditional = [], token.source in ("&&", "||")
    yield statement, conditional


class _Reader:
    def __init__(self, text: str, variables: Variables, file: str | None) -> None:
        self.text, self.variables, self.file = text, variables, file
        self.blocks: list[set[str]] = []
        self.export_all = False
        self.line, self.at, self.count, self.statements = 1, 0, 0, 0

    def read(self, statement: list[Token], conditional: bool) -> Iterator[Command]:
        while statement and statement[0].source in _KEYWORDS:
            self._keyword(statement.pop(0).source)
        if not statement:
            return
        self.statements += 1
        if self.statements > _MAX_STATEMENTS:
            raise UnsupportedError(f"has over {_MAX_STATEMENTS:,} commands", file=self.file, advice="Check the path.")
        first = statement[0].source
        if first in ("for", "case"):
            self.blocks.append(set())
            if first == "for" and len(statement) > 1:
                self._forget(statement[1].source)
            return
        if conditional:
            self.blocks.append(set())
        yield from self._simple(statement)
        if conditional and self.blocks:
            self._keyword("fi")

    def _keyword(self, keyword: str) -> None:
        if keyword in ("if", "while", "until"):
            self.blocks.append(set())
        elif keyword in ("else", "elif", "fi", "done", "esac") and self.blocks:
            for name in self.blocks[-1] if keyword in ("else", "elif") else self.blocks.pop():
                self._forget(name)

    def _simple(self, statement: list[Token]) -> Iterator[Command]:
        first = statement[0].source
        if first in ("export", "declare", "local", "readonly", "typeset"):
            self._assign(statement[1:], export=first == "export" or "-x" in (token.source for token in statement))
            return
        if _ASSIGNMENT.match(first) and (
            statement[-1].source == ")" or all(_ASSIGNMENT.match(token.source) for token in statement)
        ):
            self._assign(statement, export=False)
            return
        words: list[Word] = []
        redirects: list[str] = []
        environment = self.variables.environment
        start, end, leading = statement[0].start, 0, True
        for previous, token in zip([None, *statement], statement, strict=False):
            if previous is not None and not previous.parts:
                redirects.append(show(self.variables.value(token)))
            elif token.parts:
                end = token.end
                if leading := leading and bool(_ASSIGNMENT.match(token.source)):
                    words.append(Word(self.variables.value(token), token.source))
                    name, _, environment[name] = words[-1].value.partition("=")
                else:
                    words += self._words(token)
        self._builtin([word.value for word in words])
        self.line += self.text.count("\n", self.at, start)
        self.at = start
        unexported = frozenset(self.variables.values.keys() - environment.keys())
        yield Command(words, environment, tuple(redirects), self.line, (start, end), unexported)

    def _builtin(self, values: list[str]) -> None:
        if values[:1] == ["unset"]:
            for name in values[1:]:
                self._set(name, [""])
        elif values[:1] == ["read"]:
            for name in values[1:]:
                self._forget(name)
        elif values[:1] == ["set"]:
            self.export_all |= any(re.fullmatch(r"-\w*a\w*|allexport", value) for value in values[1:])

    def _assign(self, statement: list[Token], *, export: bool) -> None:
        rest = iter(statement)
        name, kept = "", list[str]()
        for token in rest:
            if token.source == "(":
                items = [word.value for item in iter(lambda: _next_item(rest), None) for word in self._words(item)]
                self._set(name, kept + items)
            elif match := _ASSIGNMENT.match(self.variables.value(token)):
                name = match[1]
                kept = self.variables.values.get(name, []) if match[2] else []
                self._set(name, ["".join(kept[:1]) + match[3], *kept[1:]])
            else:
                name = token.source
            if export or self.export_all:
                self.variables.exported.add(name)

    def _words(self, token: Token) -> list[Word]:
        words = self.variables.words(token) if token.parts else []
        self.count += len(words)
        if self.count > _MAX_WORDS:
            raise UnsupportedError(f"expands to over {_MAX_WORDS:,} words", file=self.file, advice="Check the path.")
        return words

    def _set(self, name: str, values: list[str]) -> None:
        if self.blocks and self.variables.values.get(name) != values:
            self.blocks[-1].add(name)
        self.variables.values[name] = values

    def _forget(self, name: str) -> None:
        self._set(name, [hide(f"${name}")])


def _next_item(rest: Iterator[Token]) -> Token | None:
    token = next(rest, None)
    return None if token is None or token.source == ")" else token
