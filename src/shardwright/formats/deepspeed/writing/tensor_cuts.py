"""Where a new AutoTP job will cut each parameter: from the save's own record, or from transformers' plan."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.splits import Slicing, UnknownSplitError
from shardwright.huggingface.adapters import PART
from shardwright.huggingface.architectures import Config, within
from shardwright.huggingface.tensor_plans import TensorPlan, tensor_plan
from shardwright.serialization.inert import dig

#: A config's names for the number of key and value heads, and then for that of all heads.
_HEADS = (
    *("num_key_value_heads", "num_kv_heads", "multi_query_group_num", "n_head_kv", "kv_n_heads"),
    *("num_attention_heads", "n_heads", "attention_heads", "n_head", "num_heads"),
)
_HEAD_MODULES = ("lm_head", "embed_out")
#: A module with one of these in its name is cut without regard to the attention heads.
_FEED_FORWARD = ("mlp", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


@dataclass(frozen=True)
class Choices:
    """The settings of a `tensor_parallel` section that decide which parameters are cut."""

    partition_config: Any = None
    preset_model: Any = None
    vocab_parallel_lm_head: Any = None
    vocab_parallel_embedding: bool = False

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> Choices:
        return cls(
            section.get("partition_config") or None,
            section.get("preset_model") or None,
            section.get("vocab_parallel_lm_head"),
            bool(section.get("vocab_parallel_embedding")),
        )

    @property
    def custom(self) -> bool:
        return bool(self.partition_config or self.preset_model)


def grain_of(section: Mapping[str, Any]) -> int:
    grain = dig(section, "tp", "tp_grain_size") or dig(section, "tensor_parallel", "tp_grain_size")
    return grain if type(grain) is int and grain > 0 else 1


def widths(size: int, ranks: int, unit: int) -> list[int]:
    """Each rank's share of `size` indices, in whole units. The first ranks get the odd ones, and the last the rest."""
    unit = unit if 0 < unit <= size else 1
    units, rest = divmod(size, unit)
    shares = [(units // ranks + (rank < units % ranks)) * unit for rank in range(ranks)]
    return [*shares[:-1], shares[-1] + rest]


class Cutter:
    """AutoTP's arithmetic for one job.

    Args:
        by_full_names: It goes by a plan. Otherwise it guesses, and then it is not known which cuts follow the heads.
    """

    def __init__(self, model: Config, section: Mapping[str, Any], ranks: int, by_full_names: bool) -> None:
        text = within(model, ["text_config"])
        heads = next((text[key] for key in _HEADS if text.get(key) is not None), None)
        if type(heads) is not int or heads < 1:
            raise UnknownSplitError("the model's config does not give its number of attention heads")
        self._heads, self._ranks, self._by_full_names = heads, ranks, by_full_names
        self._grain, self._choices = grain_of(section), Choices.of(section)

    def cut(self, names: Sequence[str], axis: int, sizes: Sequence[int]) -> Slicing:
        """`names` are all of one parameter's, and `sizes` those of its parts along the axis, such as q, k and v."""
        module = names[0].rpartition(".")[0]
        vocabulary = any(name.rpartition(".")[0] in _HEAD_MODULES for name in names) or (
            self._choices.vocab_parallel_embedding and axis == 0 and "embed" in module.rpartition(".")[2]
        )
        by_heads = not vocabulary and not any(word in module for word in _FEED_FORWARD)
        parts = []
        for size in sizes:
            plain = widths(size, self._ranks, self._grain)
            headed = plain if size % self._heads else widths(size, self._ranks, size // self._heads)
            if plain != headed and not self._by_full_names:
                raise UnknownSplitError(f"{names[0]} does not divide evenly, and the model has no plan that says how")
            parts.append(headed if by_heads else plain)
        return Slicing(axis, parts)


def as_recorded(contents: ZeroContents) -> dict[str, Slicing]:
    """For each parameter that the saved job cut."""
    found = {}
    for name, split in contents.splits.items():
        try:
            if split.axis is not None:
                found[name] = split.slicing(contents.parallel.tensor)
        except UnknownSplitError as error:
            raise UnknownSplitError(f"{name} {error}") from None
    return found


def like_recorded(
    contents: ZeroContents, model: Config, old: Mapping[str, Any], new: Mapping[str, Any], ranks: int
) -> dict[str, Slicing]:
    """The same axes and parts for other ranks, if the arithmetic gives the saved job's own cuts too."""
    planned = Choices.of(old).custom or tensor_plan(model, contents.weights.tensors) is not None
    before, after = Cutter(model, old, contents.parallel.tensor, planned), Cutter(model, new, ranks, planned)
    found = {}
    for name, saved in as_recorded(contents).items():
        names, sizes = _names(contents, name), [*map(sum, saved.widths)]
        if before.cut(names, saved.axis, sizes) != saved:
            raise UnknownSplitError(f"{name} was not cut where the model's config would have it")
        found[name] = after.cut(names, saved.axis, sizes)
    return found


def as_planned(contents: ZeroContents, model: Config, section: Mapping[str, Any], ranks: int) -> dict[str, Slicing]:
    """For a save that was not cut, or was cut by other settings."""
    tensors, choices = contents.weights.tensors, Choices.of(section)
    if choices.custom:
        raise UnknownSplitError("the config has a partition_config or preset_model that the saved job did not have")
    if (plan := tensor_plan(model, tensors)) is None or any(map(PART.fullmatch, tensors)):
        kind = str(model.get("model_type"))[:100]
        raise UnknownSplitError(f"it is not a plain causal language model with a tp_plan of transformers' ({kind})")
    cutter, found = Cutter(model, section, ranks, True), {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        weight = tensors.get(f"{module}.weight")
        if name in contents.weights.tied or kind not in ("weight", "bias") or not weight or len(weight.shape) != 2:
            continue
        names = _names(contents, name)
        axis = _axis(plan, choices, _names(contents, contents.weights.tied.get(f"{module}.weight", f"{module}.weight")))
        if axis is not None and (kind == "weight" or axis == 0):
            found[name] = cutter.cut(names, axis, [tensor.shape[axis]])
    return found


def _axis(plan: TensorPlan, choices: Choices, names: Collection[str]) -> int | None:
    """For a matrix with these names."""
    if plan.embedding in names and plan.head in names:
        asked = choices.vocab_parallel_lm_head
        return 0 if (plan.splits_tied if asked is None else asked) else None
    if plan.embedding in names:
        return 0 if choices.vocab_parallel_embedding else None
    if plan.head in names and choices.vocab_parallel_lm_head:
        return 0
    axes = {plan.axis(name.removesuffix(".weight")) for name in names}
    if len(names) > 1 and axes != {None}:
        raise UnknownSplitError(f"{min(names)} is tied to another layer's weight")
    return axes.pop()


def _names(contents: ZeroContents, name: str) -> list[str]:
    return [name, *(alias for alias, owner in contents.weights.tied.items() if owner == name)]
