"""Chooses the `Placement` for a save and the degrees that are asked of it."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.checkpoint.format import WriteRequest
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
    new = request.degrees.after(contents.parallel)
    split = {
        "expert": "experts" in contents.kinds or new.expert > 1,
        "pipeline": "pipeline" in contents.kinds or new.pipeline > 1 or bool(request.degrees.parts),
        "tensor": new.tensor > 1,
    }
    if (
        [*filter(split.get, split)] in ([], ["expert"])
        and contents.parallel.tensor == 1
        and concerns_experts(contents, request)
    ):
        return expert_placement(contents, groups, job, request)
    if [*filter(split.get, split)] == ["pipeline"] and contents.parallel.tensor == 1:
        return pipeline_placement(contents, groups, job, request.degrees)
    if [*filter(split.get, split)] == ["tensor"] and not concerns_experts(contents, request):
        return tensor_placement(contents, groups, job, request)
    split["expert"], split["tensor"] = (
        concerns_experts(contents, request),
        max(new.tensor, contents.parallel.tensor) > 1,
    )
    if len(ways := [name for name, asked in split.items() if asked]) > 1:
        raise UnsupportedError(
            f"cannot be resharded for {' and '.join(ways)} parallelism together",
            file=contents.model.path.parent,
            advice="Resume it on the ranks that wrote it, or take its weights with `shardwright export`.",
        )
    placement = Placement(contents, groups, job, new)
    placement.keep = ["no longer tensor_parallel.autotp_size above 1"] * (contents.parallel.tensor > 1)
    return placement
