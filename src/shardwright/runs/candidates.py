"""What a resume asks for, and the order in which it tries the saves that the job's disks and its mirror hold."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from shardwright.checkpoint.manifest import Lineage
from shardwright.runs.history import likely_step, number_in, oldest_first, trace

#: Where a save can be: a node's run folder, the links that it keeps for replicas, or the mirror.
Store = Literal["disk", "kept", "mirror"]


@dataclass(frozen=True)
class ResumeRequest:
    """A save by name, or the newest in a folder.

    Attributes:
        run: Where to look. Each rank has its own path, and perhaps its own disk.
        root: For frameworks, whose saves each have a folder in `run`: its name, or a pattern. None for an engine.
        tag: None means any.
        needs: The framework's files without which the save is not whole.
        weights_only: The optimizer's files need not be there.
        last: Roots that stand in for `latest`: the one saved most recently comes first, whatever its step.
    """

    run: Path
    root: str | re.Pattern[str] | None = None
    tag: str | None = None
    needs: tuple[str, ...] = ()
    weights_only: bool = False
    last: re.Pattern[str] | None = None

    @property
    def named(self) -> bool:
        return isinstance(self.root, str) or (self.root is None and self.tag is not None)

    def for_weights(self) -> ResumeRequest:
        return replace(self, needs=(), weights_only=True)

    @property
    def path(self) -> Path:
        name = self.tag if self.root is None else self.root
        return self.run / name if isinstance(name, str) else self.run


def is_plain_tag(tag: str) -> bool:
    """Whether it is the tidy path of a folder below the root."""
    return not {"", ".", ".."} & set(tag.split("/"))


class Location(NamedTuple):
    """A tag folder, or a framework's folder that has none yet.

    Attributes:
        ranks: Those that can read it.
        stored: Its root and tag under the names that they have in that store.
    """

    root: str
    tag: str
    id: str | None
    step: int | None
    created: float
    empty: bool
    store: Store
    ranks: tuple[int, ...]
    stored: tuple[str, str]
    keys: frozenset[str] = frozenset()
    lineage: Lineage | None = None
    thinned: bool = False


@dataclass(eq=False)
class Candidate:
    """One save in all its locations: known by its id, or by its name if it has no manifest."""

    root: str
    tag: str
    id: str | None
    locations: list[Location] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.root or self.tag

    @property
    def empty(self) -> bool:
        return all(seen.empty for seen in self.locations)

    @property
    def created(self) -> float:
        """Zero without a manifest that describes it."""
        return max(seen.created for seen in self.locations)

    @property
    def step(self) -> int | None:
        return max((seen.step for seen in self.locations if seen.step is not None), default=None)

    @property
    def keys(self) -> frozenset[str]:
        return frozenset(key for seen in self.locations for key in seen.keys)

    @property
    def lineage(self) -> Lineage | None:
        return next((seen.lineage for seen in self.locations if seen.lineage), None)

    @property
    def thinned(self) -> bool:
        return any(seen.thinned for seen in self.locations)

    def is_in(self, store: Store) -> bool:
        return any(seen.store == store for seen in self.locations)

    @property
    def visible(self) -> bool:
        return self.is_in("disk") and not self.empty


def rank_candidates(
    locations: Iterable[Location], latest: Collection[str], request: ResumeRequest
) -> tuple[list[Candidate], list[str]]:
    """The saves to try, and notes for the log. `latest` is what the nodes' files of that name say.

    Saves that were deleted or rolled back live on in the other stores. So those count by their time, not their step.
    """
    found: dict[tuple[str, str, str | None], Candidate] = {}
    for seen in locations:
        found.setdefault(seen[:3], Candidate(*seen[:3])).locations.append(seen)
    real = {each.name for each in found.values() if not each.empty}
    saves = oldest_first(each for each in found.values() if not (each.empty and each.name in real))[::-1]
    visible = [each for each in saves if each.visible]
    mirrored = _recent_first([each for each in saves if each.is_in("mirror")])
    torn = [each for each in saves if each.empty and each.is_in("disk")]

    absent = sorted(set(latest) - {each.tag for each in saves})
    notes = [f"Skipped {request.run / tag}, which latest names: it does not exist." for tag in absent]
    if len(latest) > 1:
        notes.append(f"The nodes' latest files differ: they name {', '.join(sorted(latest))}.")
    if request.named:
        return _of_one_name(saves, visible) if visible else _one_tag([*mirrored, *torn]), notes
    if not visible:
        return [*torn, *_line_to(mirrored[0], saves)] if mirrored else torn, notes

    pointed = [each for each in saves if each.tag in latest]
    pointed = _recent_first([each for each in pointed if each.is_in("disk")] or pointed)
    last = [each for each in visible if request.last and request.last.fullmatch(each.root)]
    history = trace(visible)
    if not pointed and (not last or request.last is request.root):  # nothing settles which run is meant
        history.require_one_run(request.run)
    if request.last is request.root and all(each.created for each in last):
        last = []  # every save counts as the last one, so the history decides
    top = (pointed or _recent_first(sorted(last, key=lambda each: -(number_in(each.name) or 0))) or history.line[-1:])[
        0
    ]
    rolled_back = any(likely_step(each) > likely_step(top) and each.created >= top.created for each in visible)
    newest = max(each.created for each in visible)
    ahead = [each for each in mirrored if each.created > newest and not rolled_back]
    if not ahead:
        notes += _passed_over(top, visible, request)
    ahead += [each for each in torn if not pointed and saves.index(each) < saves.index(top)]
    return list(dict.fromkeys([*ahead, top, *_line_to(top, saves)])), notes


def _line_to(top: Candidate, saves: list[Candidate]) -> list[Candidate]:
    """What a resume may fall back on, newest first: never a save that the run went back from, or another run's."""
    return trace(saves, tip=top).line[::-1]


def _recent_first(saves: list[Candidate]) -> list[Candidate]:
    """By the time of the save if all have one, and otherwise as given."""
    return sorted(saves, key=lambda each: -each.created) if all(each.created for each in saves) else saves


def _of_one_name(saves: list[Candidate], visible: list[Candidate]) -> list[Candidate]:
    """A name may have been saved to again, on these nodes or on others."""
    if not any(each.id for each in visible):
        return _one_tag(visible)
    newest = max(each.created for each in visible)
    saves = [each for each in saves if each.created <= newest or each.is_in("mirror")]
    return _one_tag(sorted(saves, key=lambda each: each.created, reverse=True))


def _one_tag(saves: list[Candidate]) -> list[Candidate]:
    return [each for each in saves if each.tag == saves[0].tag]


def _passed_over(top: Candidate, visible: list[Candidate], request: ResumeRequest) -> Iterator[str]:
    """Notes on the saves that a user might have expected in place of `top`."""
    further = [each for each in visible if likely_step(top) < likely_step(each) < math.inf]
    later = [each for each in visible if likely_step(each) < likely_step(top) and top.id and each.created > top.created]
    for others, how in ((further, "is at a later step"), (later, "was saved more recently")):
        if others:
            yield f"{request.run / others[0].name} {how} than {top.name}. To resume from that one, name it."
