"""Trainer's two optimizer groups, for a run that had only one under DeepSpeed."""

from __future__ import annotations

import re
from dataclasses import replace

from shardwright.checkpoint.state import CheckpointState, OptimizerGroup
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.writing.target import saved_config

#: By name. Trainer also spares the weights of any `nn.LayerNorm`, which only their shape can suggest.
_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def trainers_groups(source: CheckpointState) -> list[OptimizerGroup] | None:
    """The groups with and without weight decay. None if the source has them already, or the script made its own.

    DeepSpeed drops an empty group, as LoRA's second is, and makes only one for an optimizer from its config.
    """
    if not isinstance(source.native, ZeroContents) or len(source.optimizer.groups) != 1:
        return None
    (group,), config = source.optimizer.groups, saved_config(source.native.model)
    named = set(filter(_NO_DECAY.search, group.shapes))
    spared = named | {name for name, shape in group.shapes.items() if len(shape) == 1 and name.endswith(".weight")}
    if config and config.get("optimizer") is not None:  # both keep its weight decay, so the run goes on as it was
        halves = [{n: shape for n, shape in group.shapes.items() if (n in spared) == each} for each in (False, True)]
        return [replace(group, shapes=half) if half else _empty(group) for half in halves]
    if len(spared) == len(group.shapes) and not group.settings.get("weight_decay"):
        return [_empty(group), group]
    return None if named else [group, _empty(group)]


def _empty(like: OptimizerGroup) -> OptimizerGroup:
    return OptimizerGroup({}, {key: value for key, value in like.settings.items() if key != "step"}, {})
