"""All ranks settle on one save. Only an automatic resume goes on to an older one, and it says what it skipped."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from shardwright.cluster.assembly import INCOMPLETE, assemble
from shardwright.cluster.discovery import list_candidates
from shardwright.cluster.union import DistributedSave, verify_checksums
from shardwright.distributed import job as jobs
from shardwright.distributed.attachment import Attachment, main_channel
from shardwright.errors import DamagedError, NotFoundError, UsageError
from shardwright.runs.candidates import ResumeRequest
from shardwright.runs.history import with_any_numbers
from shardwright.text import abbreviate
from shardwright.training.resuming.converting import in_deepspeeds_format
from shardwright.training.resuming.divergence import refuse_marked

T = TypeVar("T")


def agree(attachment: Attachment, request: ResumeRequest | None, default: Path | None = None) -> ResumeRequest | None:
    """Collective. Scripts often pick the newest folder that they can see, so ranks may ask for different saves.

    A rank that asks for none follows the others, and looks in `default` or else where they do.
    """
    job, channel = jobs.current(), main_channel(attachment)

    def distinct(requests: list[ResumeRequest | None]) -> list[ResumeRequest]:
        return list({(each.root, each.tag): each for each in reversed(requests) if each}.values())

    asked = channel.decide(lambda: request, distinct, "agreeing on a save")
    if not asked:
        return None
    request = request or replace(asked[0], run=default if default and not asked[0].run.is_dir() else asked[0].run)
    if len(asked) == 1:
        return request
    names = sorted(each.path.name for each in asked)
    families = set(map(with_any_numbers, names))
    if len(families) > 1 or not all(each.named for each in asked):
        raise UsageError(
            f"the ranks ask for different saves: {abbreviate(names)}", advice="Give all ranks the same one."
        )
    job.say(
        f"The ranks ask for different saves ({abbreviate(names)}), so the newest whole one is taken. "
        "The script must take its step from the engine, and not from the name.",
        logging.WARNING,
    )
    return replace(request, tag=None) if request.root is None else replace(request, root=families.pop())


def named(path: str | os.PathLike[str], tag: str | None = None, needs: tuple[str, ...] = ()) -> ResumeRequest:
    """For a framework's folder."""
    folder = Path(os.path.expanduser(path))
    folder = folder.resolve() if folder.name in ("", "..") else folder
    return ResumeRequest(folder.parent, folder.name, tag, needs)


def with_whole_save(
    attachment: Attachment, request: ResumeRequest, use: Callable[[DistributedSave, bool], T]
) -> T | None:
    """Collective. Returns `use(union, last)` for the first save that is whole, or None if nothing was ever saved.

    `use` must raise on all ranks or on none. `last` tells it that there is no other save to go on to.
    """
    job, channel, options = jobs.current(), main_channel(attachment), attachment.options
    request = in_deepspeeds_format(attachment, request)
    candidates, notes, expected = list_candidates(job, channel, request, options.mirror)
    for note in notes:
        job.say(note, logging.WARNING)
    failures: list[DamagedError] = []
    for candidate in candidates:
        last, union = request.named or candidate is candidates[-1], None
        try:
            union = assemble(job, channel, request, candidate, options.mirror)
            if not request.named:
                union.automatic = True
                refuse_marked(union)
            if not any(union.local_path(name) or not union.pieces[at[0]].mirror for name, at in union.copies.items()):
                job.say(f"No node has {union.folder}, so it is read from the mirror.")
            return with_good_copies(union, lambda union: use(union, last))  # noqa: B023 (called at once)
        except DamagedError as error:
            failures.append(error)
            # A name can mean an earlier save too, but only while its replacement has not reached every node.
            if request.named and (union or error.code not in INCOMPLETE or candidate is candidates[-1]):
                raise failures[0] from None
            step = f" (step {candidate.step})" if request.named else ""
            job.say(f"Skipped {request.run / candidate.name}{step}: {error.summary}", logging.WARNING)
    if request.named:
        raise NotFoundError("is not on any node", file=request.path, advice="Check the path.")
    if expected:
        why = f". The newest: {failures[0].summary}" if failures else ""
        advice = failures[0].advice if failures else "Delete `latest` to start from the beginning."
        raise DamagedError(f"holds no whole save{why}", file=request.run, advice=advice, code="no-whole-save")
    return None


def with_good_copies(union: DistributedSave, use: Callable[[DistributedSave], T]) -> T:
    """Collective. After damage, try again without the bad copies, if there are others."""
    with union.serving():
        before = sum(map(len, union.copies.values()))
        try:
            return use(union)
        except DamagedError:
            if before == len(union.copies):
                raise
            verify_checksums(union)
            if sum(map(len, union.copies.values())) == before:
                raise
    return with_good_copies(union, use)
