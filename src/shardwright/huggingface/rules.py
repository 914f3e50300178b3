"""transformers' rules for turning a file's tensors into a live model's and back, as plain data."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Direction:
    """One way of a rule.

    Attributes:
        regex: Finds any of `sources`, the one at index N in the group gN.
        targets: What takes its place. A `*` stands for an index, such as an expert's.
        operations: What is done to the values, each as its class's name under "op" and its settings.
    """

    regex: str
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    operations: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class Rule:
    """One of transformers' weight transforms.

    Attributes:
        kind: Its class's name.
        scopes: It applies below the first of these prefixes that a name has.
    """

    kind: str
    load: Direction
    save: Direction
    scopes: tuple[str, ...] = ("",)


@dataclass(frozen=True)
class Spelling:
    """How `save_pretrained` writes one model.

    Attributes:
        rules: In the order of loading.
        names: Live names whose saved ones are known outright.
        problem: Why Shardwright cannot write the model in that way, if it cannot.
    """

    rules: tuple[Rule, ...] = ()
    names: dict[str, str] = field(default_factory=dict)
    problem: str | None = None


class Match(NamedTuple):
    """A name cut around the part that a rule's source number `source` matches. `captured` are its groups."""

    head: str
    tail: str
    source: int
    captured: tuple[str, ...]

    def name(self, target: str) -> str:
        return self.head + re.sub(r"\\(\d)", lambda group: self.captured[int(group[1]) - 1], target) + self.tail


RENAMINGS = ("WeightRenaming", "PrefixChange", "GroupWeightRename")
CONVERTER = "WeightConverter"


class Pass:
    """Rules as they apply to one state dict, in one direction. Give it the names in their `natural` order.

    Attributes:
        used: The places in `rules` of those that have matched a name.
    """

    def __init__(self, rules: Sequence[Rule], *, saving: bool) -> None:
        ways = [(at, rule, rule.save if saving else rule.load) for at, rule in enumerate(rules)]
        self._ways = [(at, rule, way, re.compile(way.regex)) for at, rule, way in (ways[::-1] if saving else ways)]
        self.used: set[int] = set()

    def renamed(self, name: str) -> str:
        """After every renaming, each of which sees the result of the one before."""
        for at, rule, way, regex in self._ways:
            if rule.kind in RENAMINGS and (match := _match(name, rule, regex)):
                grouped = rule.kind == "GroupWeightRename"  # its first member shows whether the others are meant
                if not grouped or not match.source or at in self.used:
                    self.used.add(at)
                    name = match.name(way.targets[match.source if grouped else 0])
        return name

    def converter(self, name: str) -> tuple[Direction, Match] | None:
        """The first rule that changes this tensor's values."""
        for at, rule, way, regex in self._ways:
            if rule.kind == CONVERTER and (match := _match(name, rule, regex)):
                self.used.add(at)
                return way, match
        return None

    def unknown(self, name: str) -> str | None:
        """The kind of a rule for this name that is neither."""
        for at, rule, _, regex in self._ways:
            if rule.kind not in (*RENAMINGS, CONVERTER) and _match(name, rule, regex):
                self.used.add(at)
                return rule.kind
        return None


def _match(name: str, rule: Rule, regex: re.Pattern[str]) -> Match | None:
    scope = next(filter(name.startswith, rule.scopes), None)
    found = None if scope is None else regex.search(name[len(scope) :])
    if scope is None or found is None:
        return None
    group = next(key for key, text in found.groupdict().items() if text is not None)
    head, _, tail = found.string.partition(found[0]) if found[0] else ("", "", found.string)
    return Match(scope + head, tail, int(group[1:]), found.groups("")[regex.groupindex[group] :])


def natural(names: Iterable[str]) -> list[str]:
    """Sorted with expert 2 before expert 10."""
    return sorted(names, key=lambda name: [(0, int(p), "") if p.isdecimal() else (1, 0, p) for p in name.split(".")])


def describe(transform: Any) -> Rule:
    """A `WeightTransform` of transformers 5, as data."""
    scope, base = getattr(transform, "scope_prefix", None), getattr(transform, "base_model_prefix", None)
    inner = f"{scope}." if scope else ""
    scopes = ("",) if scope is None else (f"{base}.{inner}" if base else inner, inner)
    return Rule(type(transform).__name__, _direction(transform), _direction(transform.reverse_transform()), scopes)


def _direction(transform: Any) -> Direction:
    operations = tuple(
        {"op": type(op).__name__} | {key: v for key, v in vars(op).items() if isinstance(v, int | str | list)}
        for op in getattr(transform, "operations", ())
    )
    sources, targets = tuple(transform.source_patterns), tuple(transform.target_patterns)
    return Direction(transform.compiled_sources.pattern, sources, targets, operations)
