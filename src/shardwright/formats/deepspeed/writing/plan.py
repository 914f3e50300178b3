"""The plan of a tag folder that an unmodified DeepSpeed job resumes from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwright.checkpoint.compatibility import require_recuttable
from shardwright.checkpoint.conventions import ENGINE
from shardwright.checkpoint.schedules import for_groups
from shardwright.checkpoint.state import CheckpointState, Partitioning
from shardwright.checkpoint.write_plan import Expected, WritePlan, WriteRequest
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.muon import saved_scale, scale_of, uses_muon
from shardwright.formats.deepspeed.optimizers import rank_files
from shardwright.formats.deepspeed.writing import target
from shardwright.formats.deepspeed.writing.adopting import adopted, kept_groups
from shardwright.formats.deepspeed.writing.files import NativeFiles
from shardwright.formats.deepspeed.writing.groups import (
    MASTER,
    fitted,
    handovers,
    parameter_groups,
    used_round_robin,
)
from shardwright.formats.deepspeed.writing.moments import rescaled, with_loss_scale
from shardwright.formats.deepspeed.writing.placement import Placement
from shardwright.formats.deepspeed.writing.placing import placement_for
from shardwright.formats.deepspeed.writing.target import TargetJob, saved_config
from shardwright.serialization.pickled_tensors import as_number
from shardwright.serialization.torch_reader import interpreting
from shardwright.text import abbreviate
from shardwright.transfer.outputs import LazyFiles


def plan_zero(source: CheckpointState, request: WriteRequest) -> WritePlan:
    if not isinstance(source.native, ZeroContents):
        plan = plan_zero(adopted(source, request.framework), request)
        return replace(plan, origins=plan.origins or kept_groups(source, request.framework))
    contents, folder, world_size, config = source.native, source.folder, request.data_ranks(source), request.config
    assert isinstance(contents, ZeroContents)
    if contents.layout == "plain":
        same = ", at the same degree of expert parallelism" if contents.experts else ""
        same = ", with the same pipeline stages" if contents.pipeline.stages else same
        advice = f"DeepSpeed loads it on any number of ranks as it is{same}. For the weights, use `shardwright export`."
        raise UnsupportedError("was saved without ZeRO, so it has no partitions", file=folder, advice=advice)
    require_recuttable(source, same_cut=world_size == contents.world_size, native=True)
    model, revision = contents.model, request.revision
    if config and request.framework is not ENGINE:
        config = target.filled_in(config)
    with interpreting(model.path):
        saved = saved_config(model)
        configured = saved.round_robin_gradients is True if saved else None
        first = contents.pipeline.stages[0].part if contents.pipeline.stages else contents
        round_robin = used_round_robin(first, rank_files(contents, folder), configured)
        groups = fitted(parameter_groups(contents, round_robin), config or saved)
        notes, keep, scale = [], [], revision.gradient_scale
        if scale != 1:
            groups = [rescaled(group, scale, folder) for group in groups]
            notes.append(f"This accumulation multiplies the gradients by {scale}, so Adam's state is scaled too.")
            if saved and (limit := as_number(saved.get("gradient_clipping"))):
                keep.append(f"gradient clipping at {float(limit * scale):g}, where it was {limit:g}")
        if saved and config:
            notes += handovers(len(groups), saved, config, request.framework)
        job = target.new_job(contents, saved, round_robin, world_size, request.stage, config)
        job = target.with_config(job, config or saved, revision.new_batch)
        if contents.stage == 0:  # recent releases cannot load these files at stage 0, not even their own
            keep.append(f"zero_optimization.stage: {job.stage}")
        scaler, note = target.loss_scaler(contents, job, config or saved)
        if uses_muon(contents.optimizer.groups):
            factor = (1 if job.offloads else scale_of(scaler)) / (saved_scale(contents) or 1)
            groups = [with_loss_scale(group, factor) for group in groups]
            keep += target.kept_for_muon(job)
        replaced = revision.entries | ({} if revision.step is None else {"global_steps": revision.step})
        placement, clipping = placement_for(contents, groups, job, request), config is None and scale == 1
        if (sharing := placement.parallel.tensor) * contents.parallel.tensor > 1 and source.header.samples:
            replaced["global_samples"] = source.header.samples * sharing  # as a job of that degree counts them
        regroups = placement.origins != [*range(len(groups))]
        replaced |= _regrouped(model.state | replaced, placement.origins) if regroups else {}
        parts = [
            NativeFiles(placement, mp_rank, folder, scaler=scaler, replaced=replaced, keep_clipping=clipping)
            for mp_rank in range(placement.parallel.model_ranks)
        ]
        native = parts[0]
        require_recuttable(source, same_cut=native.same_cut, native=True)
        expected = _expected(placement, parts, source.step if revision.step is None else revision.step)
        files = {name: make for part in parts for name, make in part.files().items()}
    return WritePlan(
        files=LazyFiles(files),
        expected=expected,
        precision=job.precision,
        keep=[*target.must_keep(job, None if config else saved, native.elastic), *placement.keep, *keep],
        notes=[*notes, *filter(None, [note]), *_caveats(contents, job, native)],
        batch=revision.batch,
        new_batch=revision.new_batch,
        origins=placement.origins if regroups else None,
    )


def _regrouped(state: Mapping[str, Any], origins: Sequence[int]) -> dict[str, Any]:
    """The engine's scheduler, and Lightning's."""
    entries = {"lr_scheduler": for_groups(state.get("lr_scheduler"), origins)}
    if isinstance(lightnings := state.get("lr_schedulers"), list):
        entries["lr_schedulers"] = [for_groups(each, origins) for each in lightnings]
    return entries


def _expected(placement: Placement, parts: list[NativeFiles], step: int | None) -> Expected:
    weights, groups, job = placement.contents.weights, placement.groups, placement.job
    tensors = {(key, name): t for group in groups for key, named in group.tensors.items() for name, t in named.items()}
    frozen = [name for part in parts for name in part.module.frozen if name in weights.tensors]
    tensors |= {(MASTER, name): weights.tensors[name] for name in [*frozen, *weights.buffers]}
    return Expected(
        Partitioning(job.world_size, job.stage, placement.kinds, placement.parallel),
        step,
        tensors,
        [(set(group.shapes), as_number(group.scalars.get("step", group.settings.get("step")))) for group in groups],
        {alias: owner for alias, owner in weights.tied.items() if owner in placement.contents.optimizer.masters},
    )


def _caveats(contents: ZeroContents, job: TargetJob, native: NativeFiles) -> list[str]:
    model, weights, notes = contents.model, contents.weights, list(contents.optimizer.notes)
    if native.elastic:
        notes.append(
            "This is an elastic save, with no optimizer settings: the job uses its own learning rate and so on."
        )
    if weights.frozen_saved is False or weights.missing:
        which = f" ({abbreviate(weights.missing)})" if weights.missing else ""
        notes.append(f"The source lacks its frozen weights{which}. The job must supply them, as it did before.")
    if native.module.strays and job.stage == 3 > contents.stage:
        notes.append(
            f"Neither trained nor frozen, and so written whole: {abbreviate(native.module.strays)}. Stage 3 "
            "cannot load "
            "such parameters: if these are any, freeze them, save again and reshard that."
        )
    if native.ranks_differ and job.stage < 3:
        notes.append("Below stage 3 there is one model file, so all ranks get rank 0's buffers and client state.")
    if native.module.frozen and job.stage == 3 and model.release < (0, 9, 1):
        notes.append("At stage 3, DeepSpeed restores frozen weights only from release 0.9.1 on.")
    if model.release < (0, 6) and (job.stage == 3 or model.release < (0, 5, 10)):
        notes.append("The result needs DeepSpeed 0.6 or later: earlier releases lay their files out differently.")
    if contents.stage == 0 and job.bf16_optimizer:
        notes.append("Releases up to 0.18.4 also load the result at stage 0 in bf16, as the source was written.")
    return notes
