"""Which saves the job's disks and its mirror hold between them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardwright.checkpoint.conventions import STEP_TAG
from shardwright.cluster.stores import base_of, plain_name, read_origin, run_name
from shardwright.distributed.channel import Channel
from shardwright.distributed.job import Job, node_name
from shardwright.errors import NotFoundError, ShardwrightError
from shardwright.runs.candidates import Candidate, Location, ResumeRequest, Store, is_plain_tag, rank_candidates
from shardwright.runs.saves import Save, holds_shards, read_latest
from shardwright.runs.union import read_manifest
from shardwright.storage.paths import DeniedError, StoragePath
from shardwright.storage.union import in_parallel
from shardwright.text import abbreviate


class Listing(NamedTuple):
    """The saves to try, in order. `notes` are for the log. `expected` says that something has been saved, so that
    finding nothing is an error.
    """

    candidates: list[Candidate]
    notes: list[str]
    expected: bool


@dataclass
class _NodeListing:
    """What one rank saw. `failure` is the mirror's."""

    locations: list[Location] = field(default_factory=list)
    latest: str | None = None
    failure: ShardwrightError | None = None


def list_candidates(job: Job, channel: Channel, request: ResumeRequest, mirror: str | None) -> Listing:
    """Collective, and writes nothing. One rank on each node looks, for all that have the same folder."""
    what = "looking for saves"
    firsts = channel.decide(lambda: (node_name(), os.path.realpath(request.run)), _first_with_each, what)
    ranks = tuple(rank for rank, first in enumerate(firsts) if first == job.rank)

    def look() -> _NodeListing:
        report = _on_node(request, ranks) if ranks else _NodeListing()
        if mirror and job.rank == 0:
            try:
                report.locations += _in_mirror(request, mirror, tuple(range(job.world_size)))
            except ShardwrightError as error:
                report.failure = error
        return report

    return channel.decide(look, lambda reports: _conclude(reports, request), what)


def _first_with_each(keys: list[tuple[str, str]]) -> list[int]:
    firsts: dict[tuple[str, str], int] = {}
    return [firsts.setdefault(key, rank) for rank, key in enumerate(keys)]


def _conclude(reports: list[_NodeListing], request: ResumeRequest) -> Listing:
    latest = {report.latest for report in reports if report.latest}
    saves, notes = rank_candidates((seen for report in reports for seen in report.locations), latest, request)
    if failure := reports[0].failure:
        if not any(each.visible for each in saves):  # starting afresh would write over the run
            raise failure
        if failure.code != "other-run":
            notes.append(f"The mirror was left out: {failure.summary}")
    return Listing(saves, notes, bool(latest) or any(not each.empty for each in saves))


def _on_node(request: ResumeRequest, ranks: tuple[int, ...]) -> _NodeListing:
    disk, kept = base_of("disk", request, None), base_of("kept", request, None)
    report = _NodeListing([*_locations(disk, request, "disk", ranks), *_locations(kept, request, "kept", ranks)])
    if request.root is None and request.tag is None:
        report.latest = latest = read_latest(disk)
        if latest and ("/" in latest or latest[0] == ".") and is_plain_tag(latest):  # the listing leaves it out
            report.locations += _locations(disk, replace(request, tag=latest), "disk", ranks)
    return report


def _in_mirror(request: ResumeRequest, mirror: str, ranks: tuple[int, ...]) -> list[Location]:
    base, wanted = base_of("mirror", request, mirror), run_name(request.run)
    whole = [seen for seen in _locations(base, request, "mirror", ranks) if seen.id]  # the manifest is uploaded last
    origins = in_parallel(lambda seen: read_origin(base / "/".join(filter(None, seen.stored))) or wanted, whole)
    if whole and wanted not in origins:
        cause = f"holds saves of the folder {abbreviate(sorted(set(origins)))}, and none of {wanted}"
        advice = "To resume that run, give its folder the same name. For a new run, use another mirror."
        raise NotFoundError(cause, file=base, advice=advice, code="other-run")
    return [seen for seen, origin in zip(whole, origins, strict=True) if origin == wanted]


def _locations(base: StoragePath, request: ResumeRequest, store: Store, ranks: tuple[int, ...]) -> list[Location]:
    def folders(parent: StoragePath, wanted: str | re.Pattern[str] | None) -> list[tuple[str, str]]:
        """The stored and the plain name of each matching folder."""
        if isinstance(wanted, str) and (store != "mirror" or "/" in wanted):
            return [(wanted, wanted)] if (parent / wanted).is_dir() else []
        entries = [entry for entry in (parent.iterdir() if parent.is_dir() else ()) if entry.is_dir()]
        names = [(entry.name, plain_name(entry.name)) for entry in entries if not entry.name.startswith(".")]
        pattern = re.escape(wanted) if isinstance(wanted, str) else wanted or ".*"
        return [(stored, name) for stored, name in names if re.fullmatch(pattern, name)]

    def in_root(names: tuple[str, str]) -> list[Location]:
        stored_root, root = names
        parent = base / stored_root if root else base
        try:
            tags = folders(parent, request.tag)
        except DeniedError:
            if not root or request.named:
                raise
            tags = []  # it is reported if its turn comes

        def look(tag: tuple[str, str]) -> Location | None:
            blank = Location(root, tag[1], None, None, 0, False, store, ranks, (stored_root, tag[0]))
            return _described(blank, Save.at(parent / tag[0]), expected=tag[1] == request.tag)

        found = list(filter(None, in_parallel(look, tags)))
        return (
            found if found or not root else [Location(root, "", None, None, 0, True, store, ranks, (stored_root, ""))]
        )

    roots = [("", "")] if request.root is None else folders(base, request.root)
    return [seen for found in in_parallel(in_root, roots) for seen in found]


def _described(location: Location, save: Save, expected: bool) -> Location | None:
    """The location with what its folder tells of the save. None if it has nothing to do with saves."""
    # Nodes that hold parts of one save must agree on its id, even one whose own shards are all damaged.
    if found := save.manifest or read_manifest([save.folder]).manifest:
        location = location._replace(id=found.id)
    else:
        expected = expected or bool(STEP_TAG.fullmatch(location.tag))
        try:
            empty = not holds_shards(save.folder)
        except ShardwrightError:  # such as lost+found
            empty = not expected
        if empty and not expected:
            return None
        location = location._replace(empty=empty)
    return location._replace(
        keys=save.keys, step=save.step, created=save.created, lineage=save.lineage, thinned=save.thinned
    )
