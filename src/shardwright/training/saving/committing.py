"""The second half of a save, which needs nothing from training: write, agree, publish."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardwright import formats
from shardwright.backends.deepspeed.saving import swap_folder
from shardwright.checkpoint import conventions, finiteness, manifest
from shardwright.checkpoint.conventions import FRAMEWORKS, LATEST
from shardwright.checkpoint.manifest import FileEntry, Lineage, Manifest
from shardwright.distributed import phases
from shardwright.distributed.channel import Channel
from shardwright.distributed.job import Disks, log
from shardwright.errors import ShardwrightError
from shardwright.runs import commit, owners, rotation
from shardwright.runs.commit import write_staged
from shardwright.storage import disk
from shardwright.storage.commit import write_file
from shardwright.storage.renames import make_folders, sync_parents
from shardwright.storage.scratch import relative_files
from shardwright.storage.sinks import writing
from shardwright.tensors import Source
from shardwright.text import format_ranks
from shardwright.training.saving import files
from shardwright.training.saving.holds import Hold

_SMALL = 4 << 20


class _RankFiles(NamedTuple):
    """What one rank made durable, by path from the root. The rest is as in `StagedSave`."""

    written: dict[str, FileEntry]
    adopted: dict[str, FileEntry]
    small: dict[str, bytes]
    finite: Mapping[str, bool] = {}
    uncopied: bool = False

    @property
    def entries(self) -> dict[str, FileEntry]:
        return self.written | self.adopted


class _Orders(NamedTuple):
    """What the leader of a disk needs to commit.

    Attributes:
        written: For each rank, its files' names, and whether each is the one that the manifest describes.
        small: The framework's files that only rank 0 wrote.
    """

    manifests: dict[str, Manifest]
    written: list[dict[str, bool]]
    small: dict[str, bytes]


@dataclass
class StagedSave:
    """One rank's view of a save that is not yet committed.

    Attributes:
        root: Absolute, like `staging`, in case the script changes folder meanwhile.
        in_place: The framework's own files are already in `root`, which held no save before.
        owner: What tells other jobs in the folder that this save is under way.
        steps: The engine's step for each tag, and `recorded` what the attachment's recorders gave on this rank.
        waiting: Files that are copied to host memory and not yet written, each as a function that lays it out.
        holds: Those of the files that have still to be copied.
        finite: For each tag, whether this rank's weights are.
        stalled: Host memory was so short that a file was written while training waited.
        uncopied: It was too short for all that was held, and the rest is written from the live tensors.
    """

    id: str
    created: float
    framework: str
    root: Path
    staging: Path
    disks: Disks
    in_place: bool = False
    lineage: Lineage | None = None
    owner: owners.Claim | None = None
    latest: str | None = None
    steps: dict[str, int] = field(default_factory=dict)
    recorded: dict[str, dict[str, Any]] = field(default_factory=dict)
    waiting: dict[str, Callable[[], Source]] = field(default_factory=dict)
    holds: list[Hold] = field(default_factory=list)
    finite: dict[str, bool] = field(default_factory=dict)
    stalled: bool = False
    uncopied: bool = False
    written: dict[str, FileEntry] = field(default_factory=dict)
    foreign: dict[str, Path] = field(default_factory=dict)

    def list_foreign(self) -> None:
        """Note the files that DeepSpeed or the framework wrote by itself and that this rank answers for."""
        rank, mine = self.disks.rank, set(self.disks.mine)
        for folder in (self.root, self.staging) if self.in_place else (self.staging,):
            if self.disks.is_leader:
                names = list(relative_files(folder))
                names += [
                    f"{tag}/{name}"
                    for tag in self.steps
                    if (folder / tag).is_symlink()
                    for name in relative_files(folder / tag)
                ]
            else:  # by name, so that a thousand ranks do not each list a thousand files
                names = [each.rng.format(rank) for each in FRAMEWORKS.values() if each.rng]
                for offloaded in (f"{tag}/{swap_folder(rank)}" for tag in self.steps):
                    names += [f"{offloaded}/{name}" for name in relative_files(folder / offloaded)]
            for name in names:
                writer = self._writer_of(name)
                if (writer if writer in mine else min(mine)) == rank and name != LATEST and (folder / name).is_file():
                    self.foreign[name] = folder / name

    def commit(self, channel: Channel, *, background: bool) -> dict[str, Manifest]:
        """Returns each tag's manifest, once the save is durable on every disk.

        Checksums go to rank 0, and from there to the leaders of other disks. The rest learn only of their own files.
        """
        what, rank = f"saving {self.root}", self.disks.rank
        mine: _RankFiles
        orders: _Orders | None = None

        def write() -> _RankFiles:
            nonlocal mine
            mine = self._write(phase)
            return mine

        def collect(reports: list[_RankFiles]) -> dict[str, int]:
            nonlocal orders
            self._take_note(reports)
            orders = self._orders(reports)
            return _contested(reports)

        try:
            with phases.phase(f"writing {self.root}", background=background) as phase:
                winners = channel.decide(write, collect, what)
                if not self.disks.shared:
                    orders = channel.tell(orders, what, listens=self.disks.is_leader)
        except Exception:
            self.discard()
            raise
        with phases.phase(f"committing {self.root}", background=background):
            try:
                channel.together(lambda: self._prepare(orders, mine) if orders else None, what)
            except ShardwrightError as error:
                if error.code not in ("ranks-lost", "ranks-late"):  # else the next job decides, from the markers
                    with contextlib.suppress(ShardwrightError):
                        channel.together(lambda: commit.withdraw(self.staging), what)
                        self.discard()
                raise
            channel.together(lambda: self._publish() if self.disks.is_leader else None, what)
        if orders:
            return orders.manifests
        return self._manifests({name: entry for name, entry in mine.entries.items() if winners.get(name, rank) == rank})

    def discard(self) -> None:
        """Give back the space of a save that failed before any disk published it."""
        for hold in self.holds:
            hold.cancel()
        self.waiting.clear()
        self.release()  # NFS cannot delete a folder with an open file
        if self.disks.is_leader:
            if self.in_place:
                rotation.try_to_delete(self.root)
            with contextlib.suppress(OSError):
                commit.remove_staging(self.staging)

    def release(self) -> None:
        if self.owner:
            self.owner.release()
            self.owner = None

    def _write(self, phase: phases.Phase) -> _RankFiles:
        rank = self.disks.rank
        try:
            for hold in self.holds:
                hold.finish()
        finally:  # after a failure no file may still be under way, since the leader deletes the folder
            for hold in self.holds:
                hold.cancel()
        sources = {name: lay_out() for name, lay_out in self.waiting.items()}
        self.written |= files.write(sources, self.staging, self.root, rank, phase.progress)
        self.waiting.clear()
        found = {name: files.adopt(path, rank) for name, path in self.foreign.items()}
        adopted = {name: entry for name, entry in found.items() if entry}
        small = {}
        if rank == 0 and not self.disks.shared:
            for name, entry in adopted.items():
                if entry.size <= _SMALL and self._writer_of(name) is None and self._tag_of(name) is None:
                    small[name] = self.foreign[name].read_bytes()
        return _RankFiles(self.written, adopted, small, self.finite, self.uncopied)

    def _tag_of(self, name: str) -> str | None:
        return next((tag for tag in self.steps if name.startswith(f"{tag}/")), None)

    def _writer_of(self, name: str) -> int | None:
        """The rank that writes a file, if each has its own."""
        if (tag := self._tag_of(name)) is None:
            return conventions.rng_rank(name)
        role = formats.role_of(name[len(tag) + 1 :])
        return role.rank if role else None

    def _take_note(self, reports: list[_RankFiles]) -> None:
        """On rank 0, of what the ranks found as they wrote."""
        for tag in self.finite:
            finite = all(report.finite[tag] for report in reports)
            self.recorded[tag][finiteness.TOPIC] = finiteness.encode(finite)
            if not finite:
                log.warning("The weights of step %s are not finite: the run has diverged.", f"{self.steps[tag]:,}")
        if short := [rank for rank, report in enumerate(reports) if report.uncopied]:
            text = "Host memory is too short to copy all the state on rank %s, so the next step waits for the disk."
            log.warning(text, format_ranks(short))

    def _orders(self, reports: list[_RankFiles]) -> _Orders:
        """Where two ranks wrote one name, the lower rank's stands."""
        entries: dict[str, FileEntry] = {}
        first: dict[str, FileEntry] = {}
        for report in reversed(reports):
            entries |= report.entries
            first |= report.written
        written = [{name: entry.crcs == first[name].crcs for name, entry in each.written.items()} for each in reports]
        return _Orders(self._manifests(entries), written, reports[0].small)

    def _manifests(self, entries: dict[str, FileEntry]) -> dict[str, Manifest]:
        inside: dict[str | None, dict[str, FileEntry]] = {tag: {} for tag in (*self.steps, None)}
        for name, entry in entries.items():
            tag = self._tag_of(name)
            if not conventions.is_script(name):  # every save in a run folder replaces it
                inside[tag][name if tag is None else name[len(tag) + 1 :]] = entry
        return {
            tag: Manifest(
                self.id,
                step,
                sum(map(len, self.disks.groups)),
                self.created,
                inside[tag],
                inside[None],
                self.framework,
                lineage=self.lineage,
                tags=tuple(self.steps),
                recorded=self.recorded.get(tag, {}),
            )
            for tag, step in self.steps.items()
        }

    def _prepare(self, orders: _Orders, mine: _RankFiles) -> None:
        with writing(self.root):
            for rank in self.disks.mine:
                for name, stands in orders.written[rank].items():
                    own = files.own_name(self.staging / name, rank)
                    if stands:
                        disk.rename(own, self.staging / name)
                    else:
                        disk.remove(own)
            for name, data in orders.small.items():
                if name not in mine.adopted:
                    target = (self.root if self.in_place else self.staging) / name
                    make_folders(target.parent)
                    write_file(target, data)
            if self.in_place:
                for folder in {(self.root / name).parent for name in relative_files(self.root)} - {self.root}:
                    sync_parents(folder, self.root)
        for tag, content in orders.manifests.items():
            write_staged(self.staging / tag / manifest.NAME, content.encode(), self.root / tag / manifest.NAME)
        if self.latest is not None:
            write_staged(self.staging / LATEST, self.latest.encode(), self.root / LATEST)
        commit.mark_ready(self.staging, list(self.steps), self.root)

    def _publish(self) -> None:
        commit.publish_staged(self.staging, self.root, self.id)


def _contested(reports: list[_RankFiles]) -> dict[str, int]:
    """The names that several ranks wrote, each with the lowest of those."""
    first: dict[str, int] = {}
    names = ((rank, name) for rank, report in enumerate(reports) for name in report.entries)
    return {name: first[name] for rank, name in names if first.setdefault(name, rank) != rank}


def recover(roots: Iterable[Path], channel: Channel) -> None:
    """Finish the commits into `roots` that a crash interrupted. Every rank calls it; usually nothing is written."""
    stagings, what = commit.leftovers(roots), "finishing an interrupted save"
    chosen, claim = channel.decide(
        lambda: commit.readiness(stagings), lambda states: (commit.finishable(states), os.urandom(4).hex()), what
    )

    def finish() -> None:
        for save_id in sorted(chosen & stagings.keys()):
            if commit.finish(stagings[save_id], save_id, claim):
                log.info("Finished the interrupted save in %s.", stagings[save_id].parent)

    if chosen:
        channel.together(finish, what)
