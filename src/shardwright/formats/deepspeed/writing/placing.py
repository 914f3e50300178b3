"""Chooses the `Placement` for a save and the degrees that are asked of it."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.checkpoint.write_plan import WriteRequest
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.writing.expert_jobs import concerns_experts, expert_placement
from shardwright.formats.deepspeed.writing.groups import ParameterGroup
from shardwright.formats.deepspeed.writing.pipeline import pipeline_placement
from shardwright.formats.deepspeed.writing.placement import Placement
from shardwright.formats.deepspeed.writing.target import TargetJob
from shardwright.formats.deepspeed.writing.tensor_parallel import tensor_placement


def placement_for(
    contents: ZeroContents, groups: Sequence[ParameterGroup], job: TargetJob, request: WriteRequest
) -> Placement:
    old, new = contents.parallel, request.degrees.after(contents.parallel)
    experts = concerns_experts(contents, request)
    pipeline = "pipeline" in contents.kinds or new.pipeline > 1 or bool(request.degrees.parts)
    split = {"expert": experts, "pipeline": pipeline, "tensor": max(old.tensor, new.tensor) > 1}
    if len(ways := [name for name, asked in split.items() if asked]) > 1:
        raise UnsupportedError(
            f"cannot be resharded for {' and '.join(ways)} parallelism together",
            file=contents.model.path.parent,
            advice="Resume it on the ranks that wrote it, or take its weights with `shardwright export`.",
        )
    if experts:
        return expert_placement(contents, groups, job, request)
    if pipeline:
        return pipeline_placement(contents, groups, job, request.degrees)
    if new.tensor > 1:
        return tensor_placement(contents, groups, job, request)
    placement = Placement(contents, groups, job, new)
    placement.keep = ["no longer tensor_parallel.autotp_size above 1"] * (old.tensor > 1)
    return placement
