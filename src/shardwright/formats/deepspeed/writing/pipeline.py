"""Where a pipeline-parallel job keeps each layer: a file for its weights, and its stage's optimizer for the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwright.checkpoint.degrees import Degrees, Parallel
from shardwright.checkpoint.schedules import for_groups
from shardwright.errors import UnsupportedError, UsageError
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.files import layer_file_name
from shardwright.formats.deepspeed.holdings import Holding, held
from shardwright.formats.deepspeed.stages import free_number, key_of, layer_of, within_layer
from shardwright.formats.deepspeed.writing.groups import MASTER, ParameterGroup
from shardwright.formats.deepspeed.writing.placement import ATTACH, PlacedGroup, Placement
from shardwright.formats.deepspeed.writing.stage_cuts import (
    NewStage,
    UnknownCutError,
    as_they_were,
    cut_at,
    fewest_layers,
)
from shardwright.formats.deepspeed.writing.target import TargetJob
from shardwright.serialization.inert import Call, as_dict
from shardwright.text import pluralize


def pipeline_placement(
    contents: ZeroContents, groups: Sequence[ParameterGroup], job: TargetJob, degrees: Degrees
) -> Placement:
    """Without `parts`, the stages stay as they were, or become one."""
    pipeline, folder = contents.pipeline, contents.model.path.parent
    if not pipeline.stages:
        advice = "Leave out --pipeline-parallel and --pipeline-parts, and pipeline.stages in the config."
        raise UnsupportedError("is not a pipeline's, so it has no layers to divide", file=folder, advice=advice)
    if not pipeline.files:
        advice = "Reshard the checkpoint that it was converted from."
        raise UnsupportedError("is a pipeline's universal checkpoint, with no layer files", file=folder, advice=advice)
    if job.stage > 1:
        cause = f"is a pipeline's, and DeepSpeed cannot run one at ZeRO stage {job.stage}"
        raise UnsupportedError(cause, file=folder, advice="Choose stage 1.")
    before, after, parts = len(pipeline.stages), degrees.pipeline or len(pipeline.stages), degrees.parts
    if parts is None and after not in (1, before):
        raise UsageError(
            f"has {pluralize(before, 'stage')}, and does not show where a job with {after} will cut its layers",
            file=folder,
            advice="Add --pipeline-parts with the new job's PipelineModule.parts, as in 0,3,5.",
        )
    try:
        if parts is None and after == before:
            stages = as_they_were(pipeline, groups)
            keep = [f"{pluralize(after, 'pipeline stage')}, with the layers that they had"]
        else:
            stages = cut_at(contents, groups, parts or (0, fewest_layers(pipeline)))
            keep = [f"pipeline stages cut at {','.join(map(str, parts))}" if parts else "1 pipeline stage"]
    except UnknownCutError as error:
        cause = f"does not show what each new stage's optimizer will hold: {error}"
        raise UnsupportedError(cause, file=folder, advice=f"Keep the stages as they were. Or: {ATTACH}") from error
    placement = PipelinePlacement(contents, stages, job)
    placement.keep, placement.origins = keep, [*range(len(groups))]  # each stage picks from the whole scheduler
    return placement


class PipelinePlacement(Placement):
    """Each stage is an "mp" rank."""

    kinds = ("pipeline",)

    def __init__(self, saved: ZeroContents, stages: Sequence[NewStage], job: TargetJob) -> None:
        self._saved, self._stages, self._files = saved, stages, saved.pipeline.files
        self._holdings = [*map(self._holdings_of, stages)]
        super().__init__(*self._as_read(), job, Parallel(pipeline=len(stages)))

    def _holdings_of(self, stage: NewStage) -> dict[str, Holding]:
        """The optimizer's names, and the layer files'. All layers of one tied module have the same tensors."""
        found = {own: Holding(name) for own, name in stage.names.items()}
        keys = {layer: key for key, layers in stage.tied.items() for layer in layers}
        trained = {(key_of(own), within_layer(own)): name for own, name in stage.names.items()}
        for layer in sorted(self._files.keys() & stage.layers):
            for inner in as_dict(self._files[layer]):
                key = keys.get(layer)
                source = trained.get((key, inner), f"{stage.tied[key][0]}.{inner}") if key else f"{layer}.{inner}"
                found[f"{layer}.{inner}"] = Holding(source)
        return found

    def _as_read(self) -> tuple[ZeroContents, list[ParameterGroup]]:
        """A reader names each stage's copy of a tied module after a layer."""
        saved, groups, ties, taken = self._saved, [], dict[str, str](), set(self._files)
        held_layers = [
            {layer for name in (*stage.names, *self._buffer_names(stage)) if (layer := layer_of(name)) is not None}
            for stage in self._stages
        ]
        for number, stage in enumerate(self._stages):
            layers: dict[str, Sequence[int]] = {}
            for key in filter(None, dict.fromkeys(key_of(name) for group in stage.groups for name in group.shapes)):
                layers[key] = stage.tied[key] or [free_number(held_layers, taken, number)]
                taken.update(layers[key])
            read: dict[str, Holding] = {}
            for own in stage.names:
                tied = layers.get(key_of(own) or "", ())
                owner, *aliases = [f"{layer}.{within_layer(own)}" for layer in tied] or [own]
                read[owner] = Holding(own)
                ties |= dict.fromkeys(aliases, owner)
            groups += [group.held(read) for group in stage.groups]
        own_buffers = {
            name for each in self._holdings for name in each.keys() & saved.weights.buffers if each[name].name == name
        }
        weights = replace(saved.weights, tied=ties, buffers=own_buffers)
        masters = {name: master for group in groups for name, master in group.tensors[MASTER].items()}
        return replace(saved, weights=weights, optimizer=replace(saved.optimizer, masters=masters)), groups

    def _buffer_names(self, stage: NewStage) -> list[str]:
        names = (name for old in self._saved.pipeline.stages for name in old.part.model.state.get("buffer_names") or ())
        return [name for name in dict.fromkeys(names) if key_of(name) in stage.tied or layer_of(name) in stage.layers]

    def held(self, mp_rank: int) -> tuple[ZeroContents, list[PlacedGroup]]:
        holdings, module = self._holdings[mp_rank], self._saved.model.module
        contents = held(self._saved, holdings)
        model = contents.model.with_module({name: module[name] for name in holdings if name in module})
        return replace(contents, model=model), self.undivided(self._stages[mp_rank].groups)

    def model_file(self, mp_rank: int, rank: int, state: dict[Any, Any]) -> dict[Any, Any]:
        stage, saved = self._stages[mp_rank], self._saved
        like = saved.pipeline.like(mp_rank, len(self._stages)).part.model
        return saved.model.with_client_state(like, state) | {
            **dict.fromkeys(("module", "frozen_param_shapes", "frozen_param_fragments")),
            "buffer_names": self._buffer_names(stage),
            "shared_params": {},
            "lr_scheduler": for_groups(state.get("lr_scheduler"), stage.origins),
            "checkpoint_parallel_dimensions": {"pp_degree": len(self._stages), "tp_degree": 1},
        }

    def other_files(self, mp_rank: int, module: Mapping[str, Any]) -> dict[str, Any]:
        """A layer with nothing in its state dict has a file too, and DeepSpeed looks for it."""
        files = {}
        for layer in sorted(self._files.keys() & self._stages[mp_rank].layers):
            saved = self._files[layer]
            entries = {inner: module[f"{layer}.{inner}"] for inner in as_dict(saved)}
            files[layer_file_name(layer)] = replace(saved, entries=entries) if isinstance(saved, Call) else entries
        return files
