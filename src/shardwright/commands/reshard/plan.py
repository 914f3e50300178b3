"""The whole output of a reshard: each save in its new layout, with the framework's files around them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from shardwright.checkpoint.conventions import LATEST, TRAINER_STATE
from shardwright.checkpoint.format import Format, WritePlan, WriteRequest
from shardwright.checkpoint.manifest import Lineage
from shardwright.checkpoint.resume_files import changes_for
from shardwright.commands.reshard.auxiliary import auxiliary_files, new_tag
from shardwright.runs.history import continued
from shardwright.runs.opening import Opened, open_save
from shardwright.text import pluralize
from shardwright.transfer.outputs import LazyFiles
from shardwright.transfer.sources import Raw


@dataclass(frozen=True)
class ReshardPlan:
    """Nothing has been written yet.

    Attributes:
        files: By path in the output.
        saves: By tag, with the chosen save first. A format without tags has one, under "".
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


def plan_reshard(opened: Opened, format: Format, request: WriteRequest) -> ReshardPlan:
    save, plan = opened.save, format.plan(opened.state, request)
    if not format.tagged:
        return ReshardPlan(plan.files, {"": plan}, plan.notes)

    assert request.world_size is not None
    saves, notes = {new_tag(save): plan}, list(plan.notes)
    others = [each for each in save.models() if each != save]
    for other in others:
        saves[other.tag] = format.plan(open_save(other.folder).state, replace(request, stage=None, config=None))
        notes.append(
            f"The model in {other.tag} keeps its stage and settings, on {pluralize(request.world_size, 'rank')}."
        )

    around = auxiliary_files([save, *others], request.framework, opened.report.check)
    changes = changes_for(save.root, opened.state.header, request.world_size, plan.new_batch)
    if best := changes.best_checkpoint:
        notes.append(
            f"The Trainer's best checkpoint is still {best}. For load_best_model_at_end, reshard that one too, and "
            f"give its new path in {TRAINER_STATE}."
        )
    files = {name: make for tag, each in saves.items() for name, make in each.files.makers(tag).items()}
    files |= {name: make for name, make in around.files.items() if name not in changes.dropped} | changes.files
    files[LATEST] = partial(Raw, os.fsencode(new_tag(save)))
    recorded = {new_tag(each): each.manifest.recorded for each in (save, *others) if each.manifest}
    return ReshardPlan(
        LazyFiles(files), saves, [*notes, *changes.notes, *around.notes], recorded, continued(save.lineage, save.keys)
    )
