"""The first half of a save, for which training waits: agree on it, and take the state."""

from __future__ import annotations

import contextlib
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

from shardwright.backends.deepspeed import persistent
from shardwright.checkpoint.manifest import Lineage, key_of
from shardwright.distributed import job
from shardwright.distributed.attachment import Attachment, Committed, main_channel
from shardwright.distributed.job import Disks
from shardwright.errors import ShardwrightError, UsageError
from shardwright.runs import commit, history, owners
from shardwright.runs.saves import checkpoints_in
from shardwright.storage import disk
from shardwright.storage.paths import LocalPath
from shardwright.storage.renames import make_folders
from shardwright.storage.scratch import SCRATCH_MARK
from shardwright.storage.sinks import writing
from shardwright.text import format_ranks, format_size
from shardwright.training import guards
from shardwright.training.saving import holds, taking
from shardwright.training.saving.committing import StagedSave, recover
from shardwright.training.saving.memory import Need, Shares, share_out

T = TypeVar("T")

#: What the folder given to `save_checkpoint` is. A "run" holds many saves. The others are one checkpoint each: a new
#: "hidden" one appears only when it is whole, and a new "visible" one at once, because callbacks write into it.
Kind = Literal["run", "hidden", "visible"]

_open: list[SaveTransaction] = []


class SaveTransaction:
    """One save, on one rank. Every rank makes the same calls."""

    def __init__(self, attachment: Attachment, root: str | os.PathLike[str], kind: Kind) -> None:
        self._attachment, self._kind, self._given = attachment, kind, Path(root)
        self._job = job.current()
        self._channel = main_channel(attachment)
        self._what = f"saving {root}"
        self._background = attachment.options.background and not _open  # there is one set of buffers
        #: Runs on one rank for each disk, once the save is durable on all.
        self.rotate: Callable[[], None] | None = None
        self.root = Path(os.path.abspath(root))
        self._channel.together(attachment.wait, self._what)
        holds.settle()
        self._started = time.monotonic()
        self._staged = self._begin()

    @property
    def folder(self) -> Path:
        """Where the framework must write its own files."""
        return self.root if self._staged.in_place else self._staged.staging

    def covers(self, folder: str | os.PathLike[str]) -> bool:
        return Path(os.path.abspath(folder)) in (self.root, self._staged.staging)

    def together(self, work: Callable[[], T]) -> T:
        """Run `work`, and raise on every rank if it raises on any."""
        return self._channel.together(work, self._what)

    def _begin(self) -> StagedSave:
        root, channel = self.root, self._channel
        if self._background:
            taking.buffers.reset()

        def look() -> tuple[bool, bool, bool]:
            job.look_again(root)
            # Only a folder that is empty or torn can be written in place, since a failure deletes it.
            used = self._kind == "visible" and root.is_dir() and any(root.iterdir()) and not commit.is_torn(root)
            left = commit.readiness(commit.leftovers([root]))
            begun = self._kind == "hidden" and owners.is_owned(commit.staged_whole(root))  # by another job
            return begun or os.path.lexists(root), used or any(left.values()), bool(left)

        def choose(looks: list[tuple[bool, bool, bool]]) -> tuple[str, float, list[bool]]:
            return uuid.uuid4().hex, time.time(), [any(answers) for answers in zip(*looks, strict=True)]

        save_id, created, (exists, used, interrupted) = channel.decide(look, choose, self._what)
        if interrupted:
            recover([root], channel)
            self.together(lambda: commit.withdraw(*commit.leftovers([root]).values()))
        hidden = self._kind == "hidden" and not exists and self._renames_folders(root.parent)
        in_place = self._kind == "visible" and not used
        staging = commit.staged_whole(root) if hidden else root / commit.staging_name(save_id)
        home = root.parent if hidden or (in_place and not exists) else root
        disks = self._attachment.disks = self._job.disks(home, channel, make=partial(self._make, home))

        def stage() -> None:
            with writing(self._given):
                torn = list(root.iterdir()) if in_place and commit.is_torn(root) else []
                for entry in [*sorted(torn, key=lambda entry: SCRATCH_MARK in entry.name), staging]:
                    disk.remove(entry)  # what shows the folder to be torn goes last
                commit.sweep(root)
                staged.owner = owners.claim(staging)  # other jobs may save here too
                make_folders(staging / commit.IN_PLACE if in_place else staging)

        lineage = self._lineage(disks)
        staged = StagedSave(save_id, created, self._attachment.framework.key, root, staging, disks, in_place, lineage)
        try:
            self.together(lambda: stage() if disks.is_leader else None)
        except Exception:
            staged.release()
            raise
        job.look_again(root)
        return staged

    def _lineage(self, disks: Disks) -> Lineage:
        """Before the first save into a folder, one rank on each disk looks at what is there."""
        attachment, run = self._attachment, self.root if self._kind == "run" else self.root.parent
        lineage = attachment.lineage
        if run in attachment.surveyed:
            return lineage

        def look() -> Lineage:
            with contextlib.suppress(ShardwrightError):  # saves that cannot be listed rank by their steps
                return history.among(
                    lineage, checkpoints_in(LocalPath(run)) if disks.is_leader else [], attachment.loaded_step
                )
            return lineage

        attachment.lineage = self._channel.decide(look, history.merged, self._what)
        attachment.surveyed.add(run)
        attachment.loaded_step = None
        return attachment.lineage

    def _renames_folders(self, home: Path) -> bool:
        def probe() -> bool:
            self._make(home)
            with writing(self._given):
                return disk.renames_folders(*(home / f"{owners.NEW}{os.urandom(4).hex()}-probe" for _ in range(2)))

        return self._channel.decide(lambda: self._job.rank > 0 or probe(), all, self._what)

    def _make(self, folder: Path) -> None:
        with writing(self._given):
            make_folders(folder)

    def add(self, engine: Any, tag: object, save_latest: bool, write: Callable[[str, str], object]) -> None:
        """Take an engine's state. `write(folder, tag)` calls DeepSpeed's own save."""
        staged = self._staged
        name = f"global_step{engine.global_steps}" if tag is None else str(tag)
        path = PurePosixPath(name)

        need: Need | None = None
        made: dict[str, Any] = {}

        def check() -> tuple[str, Need | None]:
            nonlocal need
            if path.is_absolute() or ".." in path.parts or not path.parts:
                raise UsageError(f"the tag {name!r} is not a folder's name", advice="Give a tag such as 'step100'.")
            if str(path) in staged.steps:
                raise UsageError(f"the tag {name!r} is saved twice in one checkpoint", advice="Use two tags.")
            with writing(self._given):
                commit.stage_tag(staged.staging, self.root, str(path), staged.id)
            made.update((topic, recorder(engine)) for topic, recorder in self._attachment.recorders.items())
            need = taking.need_of(engine) if self._background else None
            return name, need

        def choose(checked: list[tuple[str, Need | None]]) -> Shares:
            _same_tag([tag for tag, _ in checked])
            return share_out([each for _, each in checked if each])

        shares = self._channel.decide(check, choose, self._what)
        if need:
            taking.buffers.allow(shares.of(need))
        staged.steps[str(path)] = engine.global_steps
        staged.recorded[str(path)] = {topic: value for topic, value in made.items() if value is not None}
        staged.latest = name if save_latest else staged.latest
        state = taking.Taking(engine, staged, str(path), self._given, background=self._background)
        keeps = persistent.can_keep(engine)

        def take() -> int | None:
            state.run(lambda: write(str(staged.staging), name), keep_gathered=keeps)
            return persistent.checksum(engine) if keeps else None

        agreed = self._channel.decide(take, persistent.agree, self._what)
        if keeps:
            persistent.refresh(engine, agreed=agreed)

    def discard(self) -> None:
        self._staged.discard()

    def seal(self) -> Callable[[], None]:
        """End the taking of state. Returns what commits the save, or starts doing so in the background."""
        staged, attachment = self._staged, self._attachment

        def survey() -> bool:
            staged.list_foreign()
            return staged.stalled

        short = self._channel.decide(survey, lambda flags: [r for r, flag in enumerate(flags) if flag], self._what)
        if short:
            message = f"Host memory is too short for a background save on rank {format_ranks(short)}: writing directly."
            self._job.say(message, logging.WARNING)
        background = self._background
        path = self._given / next(iter(staged.steps)) if self._kind == "run" else self._given
        whole = Path(os.path.abspath(path))
        attachment.lineage = history.continued(staged.lineage, [key_of(staged.id)])
        attachment.saved_step = attachment.engine.global_steps
        attachment.last_used = self._given, attachment.engine.global_steps
        stall = time.monotonic() - self._started - sum(hold.waited for hold in staged.holds)
        channel = self._job.channel("save", attachment.options.timeout)

        guard = guards.FolderGuard(whole, self.root, staged.staging, staged.steps, self.rotate is not None)

        def finish() -> None:
            try:
                manifests = staged.commit(channel, background=background)
            except Exception:
                attachment.saved_step = None
                raise
            finally:
                staged.release()
            job.look_again(self.root)
            guard.published()
            self._channel.tidy()
            size = sum(entry.size for content in manifests.values() for entry in content.files.values())
            lost = stall + sum(hold.waited for hold in staged.holds)
            waited = f"; training waited {lost:.2f} s" if background else ""
            amount = f" ({format_size(size)})" if size else ""
            self._job.say(f"Saved {path}{amount} in {time.monotonic() - self._started:.2f} s{waited}.")
            for tag, content in manifests.items():
                for callback in attachment.on_commit:
                    callback(Committed(self.root, self.root / tag, whole, content, staged.disks))
            rotate, after_save = self.rotate, attachment.options.after_save
            if rotate:
                channel.together(lambda: rotate() if staged.disks.is_leader else None, f"rotating after {path}")
            channel.together(lambda: after_save(whole) if after_save else None, f"calling after_save for {path}")

        return partial(guard.run, finish) if background else finish


def _same_tag(tags: list[str]) -> None:
    if other := next((rank for rank, tag in enumerate(tags) if tag != tags[0]), None):
        cause = f"rank 0 saves with the tag {tags[0]!r} and rank {other} with {tags[other]!r}"
        raise UsageError(cause, advice="Give every rank the same tag.")


def open_save(folder: str | os.PathLike[str]) -> SaveTransaction | None:
    """The save into `folder` that the framework is in the middle of."""
    return next((save for save in _open if save.covers(folder)), None)


def saving_now() -> bool:
    """Whether the training thread is inside a checkpoint's save."""
    return bool(_open)


@contextlib.contextmanager
def saving(attachment: Attachment, root: str | os.PathLike[str], kind: Kind) -> Iterator[SaveTransaction]:
    """Make all that the block saves into `root` one commit. The block must end with `Save.add` or `Save.together`."""
    with main_channel(attachment).hurried():
        save = SaveTransaction(attachment, root, kind)
        _open.append(save)
        try:
            yield save
            finish = save.seal()
        except Exception:
            save.discard()
            raise
        finally:
            _open.remove(save)
    finish()
