"""The whole output of a reshard that moves a run from FSDP to DeepSpeed, or to FSDP."""

from __future__ import annotations

import os
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from shardwright.checkpoint import position
from shardwright.checkpoint.batches import Batch, saved_batch
from shardwright.checkpoint.conventions import ACCELERATE, LATEST, LIGHTNING
from shardwright.checkpoint.format import Format
from shardwright.checkpoint.position import Measure
from shardwright.checkpoint.resume_files import changes_for
from shardwright.checkpoint.write_plan import Revision, WriteRequest
from shardwright.commands.reshard.continuing import Continuation, plan_continuation
from shardwright.commands.reshard.continuing.script import ScriptRun
from shardwright.commands.reshard.plan import ReshardPlan, regrouped_scheduler
from shardwright.errors import UnsupportedError
from shardwright.runs.auxiliary import files_to_move
from shardwright.runs.history import continued
from shardwright.runs.opening import Opened
from shardwright.serialization.inert import as_dict, dig
from shardwright.transfer.outputs import LazyFiles
from shardwright.transfer.sources import Raw


def plan_move(
    opened: Opened, format: Format, request: WriteRequest, global_batch: int | None, schedule: Measure | None
) -> ReshardPlan:
    save, framework, ranks = opened.save, request.framework, request.world_size
    assert ranks is not None
    if save.models()[1:] or opened.state.other_models:
        advice = "Take each model's weights with `shardwright export`."
        raise UnsupportedError("holds several models, and only one can be moved", file=save.root, advice=advice)
    goes_on = _continuation(opened, request, global_batch, schedule, format.writing.zero)
    if framework is LIGHTNING:
        entries = goes_on.revision.entries
        entries |= _epoch_begun(entries.get("loops", opened.state.header.client_state.get("loops")))
    plan = format.plan(opened.state, replace(request, revision=goes_on.revision))
    tag = format.tag_for(framework, plan.expected.step)
    changes = changes_for(save.root, ranks, plan.new_batch, goes_on.trainer_state)
    dropped = changes.dropped | goes_on.dropped
    files = plan.files.makers(tag) | {
        name: make for name, make in files_to_move(opened.report).items() if name not in dropped
    }
    files |= changes.files | goes_on.files | ({LATEST: partial(Raw, os.fsencode(tag))} if tag else {})
    files |= regrouped_scheduler(files, framework.scheduler, plan)
    notes = [*goes_on.notes, *plan.notes]
    if changes.best_checkpoint:
        notes.append(f"The Trainer's best checkpoint is still {changes.best_checkpoint}, in the old format.")
    recorded = {tag: {position.TOPIC: goes_on.position.encode()}} if goes_on.position else {}
    if plan.batch is None and plan.expected.step:
        recorded = {tag: {position.UNCOUNTED: {"version": 1}}}
    saves = {tag: replace(plan, keep=[*plan.keep, *goes_on.keep])}
    return ReshardPlan(LazyFiles(files), saves, notes, recorded, continued(save.lineage, save.keys))


def _continuation(
    opened: Opened, request: WriteRequest, global_batch: int | None, schedule: Measure | None, to_engine: bool
) -> Continuation:
    header, root, ranks = opened.state.header, opened.save.root, request.world_size or 1
    from_engine = opened.state.partitioning.stage is not None
    known = from_engine or saved_batch(header, request.micro_batch)
    result = plan_continuation(opened, request, global_batch, schedule)
    if request.framework is LIGHTNING and not from_engine:
        # With the accumulation as it was, Lightning's counts of batches hold on any number of ranks.
        batches = dig(header.client_state, "loops", "fit_loop", "epoch_loop.batch_progress", "total", "ready")
        accumulation = max(-(-batches // header.step), 1) if type(batches) is int and header.step else 1
        new = result.revision.new_batch
        accumulation = new.accumulation if new else accumulation
        result.keep += [f"accumulate_grad_batches={accumulation}"] * (not new)
        result.revision = replace(result.revision, gradient_scale=Fraction(1, accumulation if to_engine else 1))
    elif request.framework is ACCELERATE and not known and (old := header.processes):
        # Any two batches of one size serve to recount a schedule that is stepped once for each process.
        run, new = ScriptRun(root, header, Batch(ranks, 1, old), None, schedule), Batch(old, 1, ranks)
        if obstacle := run.obstacle(new):
            advice = f"Use --world-size {old}, or a save from the end of an epoch."
            raise UnsupportedError(f"cannot go on with other ranks, because {obstacle}", file=root, advice=advice)
        moved = run.continued(new)
        result = replace(moved, revision=Revision(), notes=[*result.notes, *moved.notes])
    return result


def _epoch_begun(loops: Any) -> dict[str, Any]:
    """A job that resumed from the end of an epoch does not count the next as begun (Lightning 2.6). A resume from a
    save inside that epoch would then run it again.
    """
    epochs, batches = dig(loops, "fit_loop", "epoch_progress"), dig(loops, "fit_loop", "epoch_loop.batch_progress")
    inside = dig(batches, "current", "ready") != dig(batches, "current", "completed")
    if not epochs or not inside or dig(epochs, "current", "started") != dig(epochs, "current", "processed"):
        return {}
    begun = {span: each | dict.fromkeys(("ready", "started"), each["started"] + 1) for span, each in epochs.items()}
    return {"loops": as_dict(loops) | {"fit_loop": as_dict(loops["fit_loop"]) | {"epoch_progress": begun}}}
