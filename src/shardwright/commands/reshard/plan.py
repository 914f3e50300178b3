"""The whole output of a reshard: each save in its new layout, with the framework's files around them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from shardwright.checkpoint import position
from shardwright.checkpoint.compatibility import require_recuttable
from shardwright.checkpoint.conventions import LATEST, STEP_TAG, TRAINER_STATE
from shardwright.checkpoint.degrees import Degrees
from shardwright.checkpoint.format import Format
from shardwright.checkpoint.manifest import Lineage
from shardwright.checkpoint.position import Measure
from shardwright.checkpoint.resume_files import changes_for
from shardwright.checkpoint.schedules import for_groups
from shardwright.checkpoint.write_plan import WritePlan, WriteRequest
from shardwright.commands.reshard.continuing import plan_continuation
from shardwright.commands.reshard.read_back import in_memory
from shardwright.runs.auxiliary import auxiliary_files, new_tag
from shardwright.runs.history import continued
from shardwright.runs.opening import Opened, open_save
from shardwright.serialization.torch_reader import open_torch_file
from shardwright.serialization.torch_writer import torch_file
from shardwright.tensors import Source
from shardwright.text import pluralize
from shardwright.transfer.outputs import LazyFiles
from shardwright.transfer.sources import Raw


@dataclass(frozen=True)
class ReshardPlan:
    """Nothing has been written yet.

    Attributes:
        files: By path in the output.
        saves: By tag, with the chosen save first. A format without tags has one, under its folder or "".
        recorded: By tag, what the new manifest carries over of the live job's knowledge.
    """

    files: LazyFiles
    saves: Mapping[str, WritePlan]
    notes: Sequence[str]
    recorded: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    lineage: Lineage | None = None

    @property
    def chosen(self) -> WritePlan:
        return next(iter(self.saves.values()))


def plan_reshard(
    opened: Opened, format: Format, request: WriteRequest, global_batch: int | None, schedule: Measure | None
) -> ReshardPlan:
    if not format.writing.continues:
        plan = format.plan(opened.state, request)
        return ReshardPlan(plan.files, {plan.inside: plan}, plan.notes)

    assert request.world_size is not None
    if opened.state.partitioning.stage:
        require_recuttable(opened.state, same_cut=True, native=True)  # no other batch would get past this
    save, goes_on = opened.save, plan_continuation(opened, request, global_batch, schedule)
    plan, step = format.plan(opened.state, replace(request, revision=goes_on.revision)), goes_on.revision.step
    tag = f"global_step{step}" if step is not None and STEP_TAG.fullmatch(new_tag(save)) else new_tag(save)
    saves, notes = {tag: replace(plan, keep=[*plan.keep, *goes_on.keep])}, [*goes_on.notes, *plan.notes]
    others = [each for each in save.models() if each != save]
    for other in others:
        saves[other.tag] = format.plan(
            open_save(other.folder).state, replace(request, stage=None, config=None, degrees=Degrees())
        )
        notes.append(
            f"The model in {other.tag} keeps its stage and settings, on {pluralize(request.world_size, 'rank')}."
        )

    around = auxiliary_files([save, *others], request.framework, opened.report.check)
    changes = changes_for(save.root, request.world_size, plan.new_batch, goes_on.trainer_state)
    if best := changes.best_checkpoint:
        notes.append(
            f"The Trainer's best checkpoint is still {best}. For load_best_model_at_end, reshard that one too, and "
            f"give its new path in {TRAINER_STATE}."
        )
    files = {name: make for key, each in saves.items() for name, make in each.files.makers(key).items()}
    for name, make in around.files.items():
        if name not in changes.dropped and name not in goes_on.dropped:
            inside = name.removeprefix(f"{new_tag(save)}/")
            files[name if inside == name else f"{tag}/{inside}"] = make
    files |= changes.files | goes_on.files
    files |= regrouped_scheduler(files, request.framework.scheduler, plan)
    files[LATEST] = partial(Raw, os.fsencode(tag))
    recorded = {new_tag(each): each.manifest.recorded for each in others if each.manifest}
    recorded[tag] = dict(save.manifest.recorded) if save.manifest else {}
    if goes_on.position:
        recorded[tag][position.TOPIC] = goes_on.position.encode()
    return ReshardPlan(LazyFiles(files), saves, [*notes, *around.notes], recorded, continued(save.lineage, save.keys))


def regrouped_scheduler(
    files: Mapping[str, Callable[[], Source]], name: str, plan: WritePlan
) -> dict[str, Callable[[], Source]]:
    """The framework's file `name` among `files`, for the plan's optimizer groups. Empty if it suits them as it is."""
    if not plan.origins or name not in files:
        return {}
    state = open_torch_file(in_memory(name, files[name]())).value
    return {name: partial(torch_file, for_groups(state, plan.origins))}
