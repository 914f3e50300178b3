"""What a reshard says and records when its result lacks working weights that were not the masters, rounded."""

from __future__ import annotations

from dataclasses import replace

from shardwright.checkpoint.working_copy import LOST_COPY, copied_in, without_copy
from shardwright.commands.reshard.plan import ReshardPlan
from shardwright.huggingface.record import TOPIC
from shardwright.runs.opening import Opened
from shardwright.serialization.inert import dig


def noting_lost_copy(plan: ReshardPlan, opened: Opened) -> ReshardPlan:
    """The same files. With its manifest, an export of the result asks for a choice, as one of the source does."""
    state, manifest, chosen = opened.state, opened.save.manifest, plan.chosen
    working, has_room = state.weights.working, chosen.expected.partitioning.stage in (1, 2)
    dropped = any(not has_room or each.dtype != chosen.precision for each in working.values())
    if state.optimizer.averaged or not (dropped or without_copy(state)):
        return plan
    recorded = manifest.recorded if manifest else {}
    if not (LOST_COPY in recorded or dig(recorded, TOPIC, "masters_differ") or copied_in(state.weights)):
        return plan
    note = "The model held other weights than the optimizer's masters, such as an average. The result has the masters."
    tag = next(iter(plan.saves))
    topics = {**plan.recorded.get(tag, {}), LOST_COPY: {"version": 1}}
    return replace(plan, notes=[*plan.notes, note], recorded={**plan.recorded, tag: topics})
