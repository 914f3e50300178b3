"""Where a job with DeepSpeed MoE or AutoEP keeps its experts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwright.checkpoint.degrees import Parallel
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed import autoep
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.expert_layers import ExpertLayer, ExpertRanks
from shardwright.formats.deepspeed.files import expert_file_name
from shardwright.formats.deepspeed.writing.expert_groups import only, share_of
from shardwright.formats.deepspeed.writing.groups import ParameterGroup
from shardwright.formats.deepspeed.writing.placement import PlacedGroup, Placement
from shardwright.formats.deepspeed.writing.target import TargetJob
from shardwright.serialization.inert import Call, as_dict, is_dict
from shardwright.serialization.pickled_tensors import as_tensor, pickled_tensor
from shardwright.tensors import Tensor
from shardwright.transfer.sources import Slice


class ExpertPlacement(Placement):
    """`contents` has the new job's layers and its order of ranks, and `groups` are that job's.

    With `zero_init`, the model is partitioned before AutoEP makes its routers, and so over another process group.
    """

    def __init__(
        self, contents: ZeroContents, groups: Sequence[ParameterGroup], job: TargetJob, zero_init: bool
    ) -> None:
        layers = self._layers = contents.experts
        self._apart = autoep.routers(contents.optimizer.masters, layers) if zero_init else set()
        super().__init__(_with_every_frozen(contents), groups, job, Parallel(expert=layers.degree))
        self.kinds = ("experts", "autoep") if layers.stacked else ("experts",)
        self.own_model_files = job.stage == 3
        self._frozen = [name for name in contents.weights.frozen if layers.of(name)]
        if job.stage == 3 and (self._frozen or not all(layer.stacked for layer in layers)):
            what = "frozen experts" if self._frozen and layers.stacked else "DeepSpeed's own MoE layers"
            cause, advice = f"has {what}, which DeepSpeed cannot checkpoint at stage 3", "Choose --stage 1 or 2."
            raise UnsupportedError(cause, file=contents.model.path.parent, advice=advice)

    def held(self, mp_rank: int) -> tuple[ZeroContents, list[PlacedGroup]]:
        """At stage 3, those of a group's parameters that are cut over one process group get their own flat buffers."""
        placed = []
        for number, group in enumerate(self.groups):
            kinds: dict[tuple[int, bool], list[str]] = {}
            for name in group.shapes:
                degree = layer.degree if (layer := self._layers.of(name)) else 0
                kinds.setdefault((degree, name in self._apart), []).append(name)
            for (degree, _), names in kinds.items() or [((0, False), [])]:
                part, count = only(group, names), degree or 1
                shares = [part.held(share_of(part, self._layers, share)) for share in range(count)]
                placed.append(PlacedGroup(number, shares, self.job.world_size // count, self.contents.data_first))
        return self.contents, placed

    def model_file(self, mp_rank: int, rank: int, state: dict[Any, Any]) -> dict[Any, Any]:
        module = state["module"]
        dense = {name: value for name, value in as_dict(module).items() if not self._layers.of(name)}
        entries = [self._entry(number, layer, rank) for number, layer in enumerate(self._layers) if layer.stacked]
        state = state | {
            "module": replace(module, entries=dense) if isinstance(module, Call) else dense,
            "num_experts": [layer.experts for layer in self._layers],
            autoep.LAYERS: entries or None,
        }
        if entries:
            patterns = {"expert_parameter_patterns": [r".*\.experts\.w[123]$"], autoep.LAYERS: entries}
            state["universal_checkpoint_info"] = {"universal_checkpoint_version": 0.4} | patterns
        if self._frozen:  # with these, DeepSpeed would give every rank the frozen experts of rank 0
            state["frozen_param_fragments"] = None
        return state

    def _entry(self, number: int, layer: ExpertLayer, rank: int) -> dict[str, Any]:
        ranks = self._ranks(layer.degree)
        share, partitioned = ranks.share_of(rank), self.job.stage == 3
        return {
            "moe_layer_id": number,
            "module_path": autoep.block_prefix(layer).rstrip("."),
            "expert_key_prefix": layer.prefix.rstrip("."),
            "num_experts": layer.experts,
            "num_local_experts": layer.per_share,
            "checkpoint_format": autoep.PARTITIONED if partitioned else autoep.IN_FILES,
            "checkpoint_format_version": 1 if partitioned else None,
            "ep_size": layer.degree,
            "ep_group_name": f"ep_size_{layer.degree}",
            "ep_rank": share,
            "expert_data_parallel_rank": ranks.holders(share).index(rank),
            "expert_data_parallel_world_size": ranks.copies,
            "global_expert_start": share * layer.per_share,
            "global_expert_end": (share + 1) * layer.per_share,
        }

    def sub_group_entries(self, sub_groups: Sequence[PlacedGroup], rank: int) -> dict[str, Any]:
        """The job compares these with its own, and refuses files that were cut for other ranks."""
        entries = []
        for number, placed in enumerate(sub_groups):
            ranks = self._ranks(len(placed.shares))
            holders = [*ranks.holders(ranks.share_of(rank))]
            experts = self._layers.of(next(iter(placed.shares[0].shapes)))
            entries.append(
                {
                    "sub_group": number,
                    "partition_count": len(holders),
                    "partition_rank": holders.index(rank),
                    "partition_ranks": holders,
                    "families": ["autoep_expert" if experts else "replicated"],
                    "group_names": [f"ep_size_{ranks.degree}" if experts else "replicated"],
                }
            )
        return {autoep.PARTITION_GROUPS: entries}

    def _ranks(self, degree: int) -> ExpertRanks:
        return ExpertRanks(self.job.world_size, degree, self.contents.data_first)

    def other_files(self, mp_rank: int, module: Mapping[str, Any]) -> dict[str, Any]:
        files: dict[str, dict[str, Any]] = {}
        numbers = {layer: number for number, layer in enumerate(self._layers)}
        for name, value in module.items() if self.job.stage < 3 else ():
            if layer := self._layers.of(name):
                own = _each_expert(name, as_tensor(value)) if layer.stacked else [(layer.number(name)[0], name, value)]
                for expert, key, entry in own:
                    files.setdefault(expert_file_name(numbers[layer], expert), {})[key] = entry
        return files


def _each_expert(name: str, stack: Tensor) -> list[tuple[int, str, Any]]:
    count, size = stack.shape[0], stack.nbytes // stack.shape[0]
    matrices = (Tensor(stack.dtype, stack.shape[1:], Slice(stack.source, e * size, size)) for e in range(count))
    return [(expert, f"{name}.{expert}", pickled_tensor(matrix)) for expert, matrix in enumerate(matrices)]


def _with_every_frozen(contents: ZeroContents) -> ZeroContents:
    """The model file lists the frozen experts of rank 0 alone. The others' are frozen parameters too."""
    model, layers = contents.model, contents.experts
    if not is_dict(listed := model.state.get("frozen_param_shapes")):
        return contents
    numbered = {name: layer for name in contents.weights.frozen if (layer := layers.of(name)) and not layer.stacked}
    firsts = {name: f"{layer.prefix}0.{layer.number(name)[1]}" for name, layer in numbered.items()}
    shapes = as_dict(listed)
    model = model.with_module(model.module)
    model.state = model.state | {
        "frozen_param_shapes": shapes | {n: shapes[f] for n, f in firsts.items() if f in shapes}
    }
    return replace(contents, model=model)
