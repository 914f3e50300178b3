"""Which saves the job's disks and its mirror hold between them, in the order in which a resume tries them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from shardwright.errors import DamagedError, ShardwrightError
from shardwright.runs import manifest
from shardwright.runs.choose import read_latest
from shardwright.runs.saves import Save, holds_shards
from shardwright.storage.addresses import locate
from shardwright.storage.places import LocalPlace, Place
from shardwright.training.channel import Channel
from shardwright.training.job import Job, node_name

#: With replicas: hard links to the newest save that has all its copies, which outlive its rotation or replacement.
KEPT = ".shardwright-kept"
#: Ends the name of a save in the mirror when an earlier one has the plain name.
AGAIN = re.compile(r"@step\d+-[0-9a-f]{8}$")

_STEP_TAG = re.compile(r"global_step(\d{1,18})")


@dataclass(frozen=True)
class Request:
    """What a resume asks for.

    Attributes:
        run: Where to look. Each rank has its own path, and perhaps its own disk.
        root: For frameworks, whose saves each have a folder in `run`: its name, or a pattern. None for an engine.
        tag: None means any.
        needs: The framework's files without which the save is not whole.
        weights_only: The optimizer's files need not be there.
    """

    run: Path
    root: str | re.Pattern[str] | None = None
    tag: str | None = None
    needs: tuple[str, ...] = ()
    weights_only: bool = False

    @property
    def named(self) -> bool:
        return isinstance(self.root, str) or (self.root is None and self.tag is not None)

    def for_weights(self) -> Request:
        return replace(self, needs=(), weights_only=True)

    @property
    def path(self) -> Path:
        name = self.tag if self.root is None else self.root
        return self.run / name if isinstance(name, str) else self.run


class Sighting(NamedTuple):
    """A tag folder, or a framework's folder that has none yet.

    Attributes:
        store: "disk", "kept" or "mirror".
        ranks: Those that can read it.
        stored: Its root and tag under the names that they have in that store.
    """

    root: str
    tag: str
    id: str | None
    step: int | None
    created: float
    empty: bool
    store: str
    ranks: tuple[int, ...]
    stored: tuple[str, str]


@dataclass
class Candidate:
    """The sightings of one save: by its id, or by its name if it has no manifest."""

    root: str
    tag: str
    id: str | None
    sightings: list[Sighting] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.root or self.tag

    @property
    def empty(self) -> bool:
        return all(seen.empty for seen in self.sightings)

    @property
    def created(self) -> float:
        return self.sightings[0].created

    @property
    def age(self) -> tuple[float, float, int]:
        """Rises with time. A save whose step cannot be read counts as the newest, so that it is reported."""
        step = max((seen.step for seen in self.sightings if seen.step is not None), default=math.inf)
        return step, self.created, int(["0", *re.findall(r"\d{1,18}", self.name)][-1])

    def is_in(self, store: str) -> bool:
        return any(seen.store == store for seen in self.sightings)


class Survey(NamedTuple):
    """`notes` are for the log. `expected` says that something has been saved, so that finding nothing is an error."""

    candidates: list[Candidate]
    notes: list[str]
    expected: bool


def is_plain_tag(tag: str) -> bool:
    """Whether it is the tidy path of a folder below the root."""
    return not {"", ".", ".."} & set(tag.split("/"))


def kept_folder(run: Path, nested: bool) -> Path:
    """`nested` means a framework's run. Accelerate takes everything in its `checkpoints` folder for a checkpoint."""
    run = Path(os.path.abspath(run))
    return (run.parent if nested and run.name == "checkpoints" else run) / KEPT


def base_of(store: str, request: Request, mirror: str | None) -> Place:
    if store == "mirror":
        return locate(mirror or "")
    return LocalPlace(kept_folder(request.run, request.root is not None) if store == "kept" else request.run)


def survey(job: Job, channel: Channel, request: Request, mirror: str | None) -> Survey:
    """Collective, and writes nothing. One rank on each node looks, for all that have the same folder."""
    what = "looking for saves"
    keys = channel.gather((node_name(), os.path.realpath(request.run)), what)
    ranks = tuple(rank for rank, key in enumerate(keys) if key == keys[job.rank])

    def look() -> _Report:
        report = _Report([], None, [])
        if job.rank == ranks[0]:
            for store in ("disk", "kept"):
                report.sightings.extend(_sight(base_of(store, request, None), request, store, ranks))
            if request.root is None and request.tag is None:
                report = report._replace(latest=read_latest(LocalPlace(request.run)))
                if report.latest and "/" in report.latest and is_plain_tag(report.latest):  # too deep for the listing
                    deep = replace(request, tag=report.latest)
                    report.sightings.extend(_sight(LocalPlace(request.run), deep, "disk", ranks))
        if mirror and job.rank == 0:
            try:
                found = _sight(locate(mirror), request, "mirror", tuple(range(job.world_size)))
                report.sightings.extend(seen for seen in found if seen.id)  # the manifest is uploaded last
            except ShardwrightError as error:
                report.failures.append(error)
        return report

    return channel.decide(look, lambda reports: _order(reports, request), what)


class _Report(NamedTuple):
    sightings: list[Sighting]
    latest: str | None
    failures: list[ShardwrightError]


def _sight(base: Place, request: Request, store: str, ranks: tuple[int, ...]) -> Iterator[Sighting]:
    def folders(parent: Place, wanted: str | re.Pattern[str] | None) -> dict[str, str]:
        """The plain name of each matching folder, by its stored name."""
        if isinstance(wanted, str) and (store != "mirror" or "/" in wanted):
            return {wanted: wanted} if (parent / wanted).is_dir() else {}
        entries = [entry for entry in (parent.iterdir() if parent.is_dir() else ()) if entry.is_dir()]
        names = {entry.name: AGAIN.sub("", entry.name) for entry in entries if not entry.name.startswith(".")}
        pattern = re.escape(wanted) if isinstance(wanted, str) else wanted or ".*"
        return {stored: name for stored, name in names.items() if re.fullmatch(pattern, name)}

    roots = {"": ""} if request.root is None else folders(base, request.root)
    for stored_root, root in roots.items():
        parent, any_tag = base / stored_root if root else base, False
        for stored_tag, tag in folders(parent, request.tag).items():
            folder = parent / stored_tag
            if facts := _facts(folder, tag, expected=tag == request.tag):
                any_tag = True
                yield Sighting(root, tag, *facts, store, ranks, (stored_root, stored_tag))
        if root and not any_tag:
            yield Sighting(root, "", None, None, 0, True, store, ranks, (stored_root, ""))


def _facts(folder: Place, tag: str, expected: bool) -> tuple[str | None, int | None, float, bool] | None:
    """(id, step, created, empty), or None for a folder that has nothing to do with saves."""
    try:
        if found := manifest.read(folder):
            return found.id, found.step, found.created, False
    except DamagedError:
        pass  # it is reported if this save's turn comes
    numbered = _STEP_TAG.fullmatch(tag)
    try:
        empty = not holds_shards(folder)
    except ShardwrightError:  # such as lost+found
        empty = not (numbered or expected)
    if empty and not (numbered or expected):
        return None
    return None, int(numbered[1]) if numbered else Save.at(folder).step, 0, empty


def _order(reports: list[_Report], request: Request) -> Survey:
    found: dict[tuple[str, str, str | None], Candidate] = {}
    for seen in (seen for report in reports for seen in report.sightings):
        found.setdefault(seen[:3], Candidate(*seen[:3])).sightings.append(seen)
    real = {each.name for each in found.values() if not each.empty}
    saves = [each for each in found.values() if not (each.empty and each.name in real)]
    saves.sort(key=lambda each: (each.created, each.age) if request.named else each.age, reverse=True)
    visible = [each for each in saves if each.is_in("disk") and not each.empty]

    notes = []
    for error in (error for report in reports for error in report.failures):
        if not visible:  # starting afresh would write over the run
            raise error
        notes.append(f"The mirror was left out: {error.summary}")
    latest = {report.latest for report in reports if report.latest}
    pointed = [each for each in saves if each.tag in latest]
    for tag in sorted(latest - {each.tag for each in pointed}):
        notes.append(f"Skipped {request.run / tag}, which latest names: it does not exist.")
    if len(latest) > 1:
        notes.append(f"The nodes' latest files differ: they name {', '.join(sorted(latest))}.")

    # Saves that have been deleted or rolled back live on in the other stores, and must not come first again.
    if not visible:
        saves = [each for each in saves if each.is_in("disk") or each.is_in("mirror")]
    elif not request.named:
        top = (pointed or visible)[0]
        rolled_back = top.age[0] < visible[0].age[0]
        newest = max(each.created for each in visible)
        ahead = [each for each in saves if each.is_in("mirror") and each.created > newest and not rolled_back]
        ahead += [each for each in saves if each.empty and not pointed and each.age > top.age]
        behind = [each for each in saves if each.age[0] <= top.age[0]]
        saves = list({id(each): each for each in [*ahead, top, *behind]}.values())
    if request.named:
        saves = [each for each in saves if each.tag == saves[0].tag]
    return Survey(saves, notes, bool(latest) or any(not each.empty for each in saves))
