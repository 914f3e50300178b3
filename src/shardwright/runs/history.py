"""The history of a run: which save is the newest, and which others it continues.

Commands, rotation and a job's resume all take it from here. Steps alone cannot tell, since a run may go back to an
earlier save, and another run may share its folder. A file's own time is lost in a copy, so it is never used.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from shardwright.checkpoint import conventions
from shardwright.checkpoint.manifest import Lineage
from shardwright.errors import NotFoundError

if TYPE_CHECKING:
    from shardwright.runs.saves import Save


class Ranked(Protocol):
    """What the history needs to know of a save.

    Attributes:
        created: When a job saved it. 0 without a manifest, and for what `reshard` made of an earlier save.
        keys: What later saves know it by. One without a manifest has a key for each disk that holds part of it.
        thinned: It has lost its manifest with its optimizer state, and so is no run's newest.
    """

    @property
    def name(self) -> str: ...
    @property
    def step(self) -> int | None: ...
    @property
    def created(self) -> float: ...
    @property
    def keys(self) -> frozenset[str]: ...
    @property
    def lineage(self) -> Lineage | None: ...
    @property
    def thinned(self) -> bool: ...


S = TypeVar("S", bound=Ranked)


def with_any_numbers(name: str) -> re.Pattern[str]:
    """The pattern of the names that differ from this one only in their numbers."""
    return re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", name))))


def number_in(name: str) -> int | None:
    """The number in a save's name, which is usually the step. `name` is its folder and its tag, or either."""
    for part in reversed(name.split("/")):
        numbers = re.findall(r"step[=_-]?(\d{1,18})", part) or re.findall(r"\d{1,18}", part)
        if numbers and not conventions.is_model_tag(part):
            return int(numbers[-1])
    return None


def step_in(name: str) -> int | None:
    """The number in a save's name, if the name shows that it is a step."""
    return number_in(name) if "step" in name or "checkpoint-" in name else None


def likely_step(save: Ranked) -> float:
    """Its step, or the one in its name. With neither it counts as the furthest, so that it is reported."""
    if save.step is not None:
        return save.step
    step = step_in(save.name)
    return math.inf if step is None else step


def oldest_first(saves: Iterable[S]) -> list[S]:
    """By step. A save whose step cannot be read must not slip behind older ones, so then the names decide."""
    saves = list(saves)
    if len(saves) < 2:
        return saves
    numbers = {save.name: number_in(save.name) for save in saves}
    if any(save.step is None for save in saves) and None not in numbers.values():
        return sorted(saves, key=lambda save: (numbers[save.name], save.step or 0, save.name))
    return sorted(saves, key=lambda save: (likely_step(save), numbers[save.name] or 0, save.created, save.name))


@dataclass(frozen=True)
class History(Generic[S]):
    """The saves of one folder, each part oldest first.

    Attributes:
        line: The newest save, last, and those that it continues.
        abandoned: Those that the run went back from. Each shares an ancestor with the line.
        others: Those of other runs, and those that cannot be shown to be this run's.
        rival: Another run's save that is at a higher step than the newest, so that either could be meant.
    """

    line: list[S]
    abandoned: list[S]
    others: list[S]
    rival: S | None

    def require_one_run(self, folder: object) -> None:
        if self.rival:
            tip, rival = self.line[-1], self.rival
            cause = f"holds two runs: {tip.name} was saved most recently, and {rival.name} is at a higher step"
            advice = "Name the checkpoint that you mean, or move the other run's to another folder."
            raise NotFoundError(cause, file=folder, advice=advice, code="several-runs")


def trace(saves: Iterable[S], *, tip: S | None = None, named: S | None = None) -> History[S]:
    """The line that leads to `tip`, or else to the newest save. `named` is the one in `latest`, which picks the run."""
    ordered = oldest_first(saves)
    if not ordered:
        return History([], [], [], None)
    history = _from(tip or _newest(ordered), ordered)
    if named is None or tip:
        return history
    if any(named is each for each in history.others):
        own = _from(named, ordered)
        history = _from(_newest(oldest_first([*own.line, *own.abandoned])), ordered)
    return replace(history, rival=None)


def _newest(ordered: Sequence[S]) -> S:
    """The one saved last, unless a save without a time is at a higher step and may have come after it."""
    ordered = [each for each in ordered if not each.thinned] or ordered
    timed = sorted((each for each in ordered if each.created), key=lambda each: each.created)
    if not timed:
        return ordered[-1]
    recent = timed[-1]
    for each in timed:  # another node's clock may be behind
        recent = each if each.lineage and not recent.keys.isdisjoint(each.lineage.follows) else recent
    lineage = recent.lineage or Lineage()
    earlier = {*lineage.follows, *lineage.abandoned, *lineage.unrelated}
    untimed = [each for each in ordered if not each.created and each.keys.isdisjoint(earlier)]
    # What `reshard` made of an abandoned save is no newer than that.
    untimed = [each for each in untimed if not each.lineage or not recent.keys.isdisjoint(each.lineage.follows)]
    # A folder whose step cannot be read, and whose name gives none, is later only if its number is.
    untimed = [each for each in untimed if likely_step(each) < math.inf or not _numbered_before(each, recent)]
    return max(
        [recent, *untimed[-1:]],
        key=lambda each: (likely_step(each), not each.lineage or each is recent, number_in(each.name) or 0),
    )


def _numbered_before(save: Ranked, other: Ranked) -> bool:
    first, second = number_in(save.name), number_in(other.name)
    return first is not None and second is not None and first < second


def _from(tip: S, ordered: Sequence[S]) -> History[S]:
    line = _line(tip, ordered)
    on_line = {id(each) for each in line}
    lineages = [each.lineage for each in line if each.lineage]
    ancestors = {key for each in line for key in each.keys} | set(lineages[-1].follows if lineages else ())
    left = set(lineages[-1].abandoned if lineages else ())

    def is_abandoned(save: S) -> bool:
        if save.lineage:
            return bool(save.created) and not ancestors.isdisjoint(save.lineage.follows)
        if not save.keys.isdisjoint(left):
            return True
        # With only times to go by, it shares the saves that came before it at lower steps.
        return any(
            not each.lineage and 0 < each.created < save.created and likely_step(each) < likely_step(save)
            for each in line
        )

    rest = [each for each in ordered if id(each) not in on_line]
    abandoned = [each for each in rest if is_abandoned(each)]
    gone = {id(each) for each in abandoned}
    others = [each for each in rest if id(each) not in gone]
    unrelated = set(lineages[-1].unrelated if lineages else ())
    rivals = [
        each
        for each in others
        if likely_step(each) > likely_step(tip) and each.step is not None and not each.thinned
        if (each.created and (tip.lineage or each.lineage)) or not each.keys.isdisjoint(unrelated)
    ]
    return History(line, abandoned, others, rivals[-1] if rivals else None)


def _line(tip: S, ordered: Sequence[S]) -> list[S]:
    """What a save continues: as its manifest has it, or else what came before it at no higher step."""
    position = {id(each): index for index, each in enumerate(ordered)}
    line, rest, save = [tip], [each for each in ordered if each is not tip], tip
    while rest:
        if save.lineage:
            known = {*save.lineage.follows, *save.keys}
            found = [each for each in rest if not each.keys.isdisjoint(known)]
            line += found
            # Where its record starts at a save that could not tell its own past, that one's is inferred.
            starts = [each for each in found if each.created and not each.lineage]
            if not starts:
                break
            known |= {*save.lineage.abandoned, *save.lineage.unrelated}
            save, rest = starts[0], [each for each in rest if each.keys.isdisjoint(known)]
        rest = [each for each in rest if position[id(each)] < position[id(save)] and _may_precede(each, save)]
        if not any(each.created for each in rest):
            line += rest
            break
        save = _newest(rest)
        line.append(save)
        rest = [each for each in rest if each is not save]
    return [*sorted(line[1:], key=lambda each: position[id(each)]), tip]


def _may_precede(earlier: Ranked, save: Ranked) -> bool:
    if earlier.lineage and not save.keys.isdisjoint((*earlier.lineage.abandoned, *earlier.lineage.unrelated)):
        return False  # `save` was there before it
    return not 0 < save.created < earlier.created


def continued(lineage: Lineage | None, keys: Iterable[str]) -> Lineage:
    """The lineage of a save that comes next after one with this lineage and these keys."""
    lineage = lineage or Lineage()
    return replace(lineage, follows=(*lineage.follows, *sorted(set(keys) - set(lineage.follows))))


def among(lineage: Lineage, saves: Sequence[Save], loaded_step: int | None = None) -> Lineage:
    """A job's lineage, with its relation to the saves that are in its folder before it writes there.

    A save that has no manifest, or loses it, can only be ranked by step. So it is recorded now that it was there first.
    `loaded_step` is for a job that was loaded out of our sight: it is taken to continue the save at that step.
    """
    if parents := [each for each in saves if loaded_step is not None and each.step == loaded_step]:
        parent = _newest(oldest_first(parents))
        lineage = continued(parent.lineage, parent.keys)
    ours = [each for each in oldest_first(saves) if not each.keys.isdisjoint(lineage.follows)]
    own = trace(saves, tip=ours[-1]) if ours else History([], [], list(saves), None)
    before = trace(saves)
    left = [*own.abandoned, *([*before.line, *before.abandoned] if set(before.line) & set(own.line) else ())]
    known = {*lineage.follows, *lineage.abandoned, *lineage.unrelated}

    def new(keys: Iterable[str]) -> tuple[str, ...]:
        found = tuple(key for key in dict.fromkeys(keys) if key not in known)
        known.update(found)
        return found

    follows = new(key for each in own.line for key in each.keys) + lineage.follows
    abandoned = lineage.abandoned + new(each.digest for each in left if each not in own.line)
    return Lineage(follows, abandoned, lineage.unrelated + new(each.digest for each in saves if each not in own.line))


def merged(lineages: Iterable[Lineage]) -> Lineage:
    """One lineage from what each disk made of it."""
    parts = [(each.follows, each.abandoned, each.unrelated) for each in lineages]
    return Lineage(*(tuple(dict.fromkeys(chain(*keys))) for keys in zip(*parts, strict=True)))
