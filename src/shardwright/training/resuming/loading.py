"""`engine.load_checkpoint`, agreed between ranks."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwright.backends.deepspeed.engine import batch_of
from shardwright.backends.deepspeed.facts import trains
from shardwright.backends.deepspeed.loading import load_save
from shardwright.backends.deepspeed.planner import Loaded, LoadOptions
from shardwright.backends.deepspeed.stock_errors import stock_classes
from shardwright.checkpoint.batches import batch_advice, saved_batch
from shardwright.checkpoint.conventions import LATEST
from shardwright.checkpoint.manifest import Lineage
from shardwright.checkpoint.position import UNCOUNTED
from shardwright.cluster.union import DistributedSave
from shardwright.distributed import job as jobs
from shardwright.distributed.attachment import Attachment, main_channel
from shardwright.distributed.wrapping import bind
from shardwright.errors import DamagedError, ShardwrightError, UnsupportedError
from shardwright.runs.candidates import ResumeRequest, is_plain_tag
from shardwright.runs.saves import holds_shards
from shardwright.storage.paths import LocalPath
from shardwright.training.resuming.choosing import agree, with_good_copies, with_whole_save
from shardwright.training.resuming.counting import SampleCounter
from shardwright.training.resuming.divergence import refuse_loaded
from shardwright.training.resuming.rates import Schedule


@dataclass(frozen=True)
class _Pin:
    path: str
    union: DistributedSave
    after: Callable[[Loaded], None]
    before: Callable[[], None]


_pins: list[_Pin] = []


@contextlib.contextmanager
def pinned(
    path: str, union: DistributedSave, after: Callable[[Loaded], None], before: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """In the block, an engine that is told to load `path` loads the save that has been agreed on."""
    _pins.append(_Pin(os.path.abspath(path), union, after, before))
    try:
        yield
    finally:
        _pins.pop()


@stock_classes()
def load_checkpoint(engine: Any, attachment: Attachment, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments = dict(bind(inner, args, kwargs).arguments)
    folder, tag = os.fspath(arguments.pop("load_dir")), arguments.pop("tag")
    tag = _untidy_latest(attachment, folder) if tag is None else str(tag)
    joined = None
    if tag is not None and not is_plain_tag(tag):  # DeepSpeed only joins the two, so "" and whole paths work
        joined = os.path.join(folder, tag)
        folder, tag = os.path.split(os.path.abspath(joined))
    pin = next((pin for pin in reversed(_pins) if pin.path == os.path.abspath(folder)), None)
    if engine.load_universal_checkpoint():
        jobs.current().say("The config has load_universal, so DeepSpeed loads this itself, with no checks.")
        result = inner(str(pin.union.root) if pin else folder, tag, **arguments)
        attachment.lineage, attachment.surveyed, attachment.loaded_step = Lineage(), set(), engine.global_steps
        return result
    if unknown := arguments.keys() - vars(LoadOptions()).keys():
        cause = f"this release of DeepSpeed has options for load_checkpoint that Shardwright lacks: {sorted(unknown)}"
        raise UnsupportedError(cause, advice="Upgrade Shardwright.", code="unsupported-release")
    wanted = LoadOptions(**arguments)

    def load(union: DistributedSave, _last: bool = True) -> Loaded:
        if pin and union.manifest and pin.union.manifest and union.manifest.id != pin.union.manifest.id:
            cause, advice = f"is from another save than {pin.union.tag}", "Use an earlier checkpoint."
            raise DamagedError(cause, file=union.folder, advice=advice, code="shards-mixed")
        return _load(engine, attachment, union, wanted, inner)

    if pin and tag in (None, pin.union.tag):
        pin.before()
        loaded = with_good_copies(pin.union, load)
        pin.after(loaded)
        return loaded.result
    if pin:  # another of an Accelerator's models
        request = ResumeRequest(pin.union.root.parent, pin.union.root.name, tag, weights_only=not wanted.optimizer)
    else:
        request = ResumeRequest(Path(folder), None, tag, weights_only=not wanted.optimizer)
    if found := with_whole_save(attachment, agree(attachment, request) or request, load):
        path, client_state = found.result
        if Path(path).is_relative_to(folder):  # spelt as the script spelt it
            inside = Path(path).relative_to(folder)
            path = os.path.join(joined, inside.name) if joined else os.path.join(folder, inside)
        return path, client_state
    jobs.current().say(f"No node has a save in {folder}, so nothing was loaded.", logging.WARNING)
    return None, None


def _untidy_latest(attachment: Attachment, folder: str) -> str | None:
    """Collective. What `latest` says, if that leads to a save which is not in a tag folder below it."""

    def look() -> str | None:
        with contextlib.suppress(OSError, ValueError, ShardwrightError):  # the search for saves reports it
            tag = Path(folder, LATEST).read_text().strip()
            if not is_plain_tag(tag.rstrip("/") or tag) and holds_shards(LocalPath(Path(folder, tag))):
                return tag
        return None

    job, channel = jobs.current(), main_channel(attachment)
    return channel.decide(lambda: look() if job.rank == 0 else None, lambda tags: tags[0], "reading latest")


def _load(
    engine: Any, attachment: Attachment, union: DistributedSave, wanted: LoadOptions, inner: Callable[..., Any]
) -> Loaded:
    schedule = Schedule(engine.lr_scheduler) if wanted.load_lr_scheduler_states else None
    loaded = load_save(engine, union, wanted, inner, attachment.options.fresh_state)
    if union.automatic:
        refuse_loaded(union, engine)
    if isinstance(attachment.tracker, SampleCounter) and engine is attachment.engine and not wanted.load_module_only:
        attachment.tracker.resume(union, schedule)
    if not wanted.load_module_only and trains(engine):
        attachment.lineage, attachment.surveyed, attachment.loaded_step = union.lineage, set(), None
        attachment.recorders.pop(UNCOUNTED, None)
        if uncounted := union.manifest and union.manifest.recorded.get(UNCOUNTED):
            attachment.recorders[UNCOUNTED] = lambda _engine: uncounted
    union.job.say(f"Loaded {union.folder}, saved at step {union.header.step:,}.")
    old = saved_batch(union.header) if wanted.optimizer else None
    if old and (advice := batch_advice(old, batch_of(engine), attachment.framework)):
        union.job.say(advice, logging.WARNING)
    return loaded
