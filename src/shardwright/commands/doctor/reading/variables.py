"""A shell's variables, and the expansions that can be worked out without running anything."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping

from shardwright.commands.doctor.reading.tokens import Token, tokens
from shardwright.commands.doctor.reading.words import Word, hide, is_early, number, quote

#: srun gives each task its own. In the batch script itself they are 0.
RANKS = ("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID")
_MAX_VALUE = 100_000
_PARAMETER = re.compile(r"\$(?:(\w+)|\{(\w+)(\[[@*]\])?(?::?([-=])(.*))?\})", re.DOTALL)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}


class Variables:
    """`in_task` says whether this shell is one that srun started."""

    def __init__(self, environment: Mapping[str, str], *, in_task: bool = False) -> None:
        self.values = {name: [value] for name, value in environment.items() if name not in RANKS}
        self.exported = set(self.values)
        self.in_task = in_task

    @property
    def environment(self) -> dict[str, str]:
        return {name: " ".join(self.values[name]) for name in self.exported if name in self.values}

    def words(self, token: Token) -> list[Word]:
        """What the token becomes as arguments: unquoted expansions are split at spaces."""
        fields: list[str | None] = [None]
        for part in token.parts:
            pieces = self._expand(part.text) if part.expands else [part.text]
            split = part.expands and not part.quoted
            for index, piece in enumerate(re.split(r"[ \t\n]+", " ".join(pieces)) if split else pieces):
                if index:
                    fields.append(None)
                if piece or not split:
                    fields[-1] = (fields[-1] or "") + piece
        values = [field for field in fields if field is not None]
        return [Word(values[0], token.source)] if len(values) == 1 else [Word(v, quote(v)) for v in values]

    def value(self, token: Token) -> str:
        """What the token becomes in an assignment."""
        value = "".join(" ".join(self._expand(part.text)) if part.expands else part.text for part in token.parts)
        return value if len(value) <= _MAX_VALUE else token.source.partition("=")[0] + "=" + hide("$TOO_LONG")

    def _expand(self, source: str) -> list[str]:
        if match := _PARAMETER.fullmatch(source):
            name = match[1] or match[2]
            if name in self.values and (self.values[name] != [""] or not match[4]):
                return self.values[name] if match[3] else self.values[name][:1]
            # The default holds unless the scheduler sets the variable.
            if match[4] and not name.startswith("SLURM_"):
                default = " ".join(self.value(token) for token in tokens(match[5]))
                if match[4] == "=":
                    self.values[name] = [default]
                return [default]
            return [hide(source, early=name in RANKS and not self.in_task)]
        if match := re.fullmatch(r"\$\(\((.*)\)\)|\$\(\s*expr (.*)\)|`expr (.*)`", source, re.DOTALL):
            formula = re.sub(r"""[\\"']""", "", match[1] or match[2] or match[3] or "")
            formula = re.sub(r"\$?\{?([A-Za-z_]\w*)\}?", lambda name: " ".join(self._expand(f"${name[1]}")), formula)
            result = _calculate(formula.strip())
            return [hide(source, early=is_early(formula)) if result is None else str(result)]
        return [hide(source)]


def _calculate(formula: str) -> int | None:
    def value(node: ast.expr) -> int:
        if isinstance(node, ast.Constant) and (constant := number(node.value)) is not None:
            return constant
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise ValueError(formula)

    try:
        return value(ast.parse(formula, mode="eval").body) if re.fullmatch(r"[\d\s()*/%+-]{1,200}", formula) else None
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None
