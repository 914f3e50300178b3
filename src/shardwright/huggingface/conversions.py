"""A model's tensors under the names and layouts of its files, and back. No value is read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwright.errors import UnsupportedError
from shardwright.huggingface.rules import Direction, Match, Pass, Rule, Spelling, natural
from shardwright.tensors import Shape, Tensor, row_major_strides
from shardwright.transfer.joins import concatenate
from shardwright.transfer.views import view

ONE_FILE = "Export to a .safetensors file instead, and load that with load_state_dict."


def as_saved(tensors: Mapping[str, Tensor], spelling: Spelling, config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Live tensors as `save_pretrained` writes them. Every element of each is in the result."""
    if spelling.problem:
        raise _refusal(spelling.problem)
    saving, results, groups = Pass(spelling.rules, saving=True), {}, _Groups()
    for name in natural(tensors):
        if name in spelling.names:
            results[name] = {spelling.names[name]: tensors[name]}
        elif kind := saving.unknown(name):
            raise _refusal(f"it renames {name} by the rule {kind}")
        elif converter := saving.converter(name):
            groups.add(name, tensors[name], *converter)
        else:
            results[name] = {saving.renamed(name): tensors[name]}
    for group in groups.values():
        try:
            results[next(iter(group.members))] = {saving.renamed(n): t for n, t in group.converted(config).items()}
        except (ValueError, LookupError, TypeError, ArithmeticError) as error:
            raise _refusal(f"its conversion of {next(iter(group.members))} fails here: {error}") from error
    saved: dict[str, Tensor] = {}
    for name in tensors:
        for new, tensor in results.get(name, {}).items():
            if saved.setdefault(new, tensor) != tensor:
                raise _refusal(f"it would give two tensors the name {new}")
    return saved


def as_loaded(tensors: Mapping[str, Tensor], rules: Sequence[Rule], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """A folder's tensors as the live model holds them. One that cannot be converted here stays as it is."""
    loading, loaded, groups = Pass(rules, saving=False), {}, _Groups()
    for name in natural(tensors):
        renamed = loading.renamed(name)
        if converter := loading.converter(renamed):
            groups.add(name, tensors[name], *converter)
        else:
            loaded[renamed] = tensors[name]
    for group in groups.values():
        try:
            loaded |= group.converted(config)
        except (ValueError, LookupError, TypeError, ArithmeticError):
            loaded |= {name: tensors[name] for name in group.members}
    return loaded


def rules_used(names: Iterable[str], rules: Sequence[Rule]) -> tuple[Rule, ...]:
    """Those that loading a folder with these names applies. `save_pretrained` undoes just these."""
    loading = Pass(rules, saving=False)
    for name in natural(names):
        loading.unknown(name)
        loading.converter(loading.renamed(name))
    return tuple(rule for at, rule in enumerate(rules) if at in loading.used)


def _refusal(cause: str) -> UnsupportedError:
    cause = f"Shardwright cannot write this model as save_pretrained does: {cause}"
    return UnsupportedError(cause, advice=ONE_FILE, code="not-loadable")


@dataclass(frozen=True)
class _View:
    """Part of a tensor, by strides. Several steps in turn often come to one plain stretch of bytes."""

    whole: Tensor
    offset: int
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, tensor: Tensor, shape: Shape | None = None) -> _View:
        shape = tensor.shape if shape is None else shape
        if math.prod(shape) != tensor.numel:
            raise ValueError(f"{list(tensor.shape)} cannot be taken for {list(shape)}")
        return cls(tensor, 0, shape, row_major_strides(shape))

    def tensor(self) -> Tensor:
        if self == _View.of(self.whole):
            return self.whole
        return view(self.whole.source, self.whole.dtype, self.offset, self.shape, self.strides)

    def chunks(self, count: int, axis: int) -> list[_View]:
        """As `torch.chunk`."""
        axis, length = axis % len(self.shape), self.shape[axis]
        step = -(-length // count)
        return [
            replace(
                self,
                offset=self.offset + start * self.strides[axis],
                shape=_put(self.shape, axis, min(step, length - start)),
            )
            for start in range(0, length, step)
        ]

    def unbound(self, axis: int) -> list[_View]:
        shape, strides = _put(self.shape, axis), _put(self.strides, axis)
        return [replace(each, shape=shape, strides=strides) for each in self.chunks(self.shape[axis], axis)]

    def transposed(self, one: int, other: int) -> _View:
        shape, strides = (_put(_put(s, one, s[other]), other, s[one]) for s in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def shuffled(self, axis: int, *sizes: int) -> _View:
        """With an axis taken for several of these sizes, the last two of which change places."""
        last = axis % len(self.shape) + len(sizes) - 1
        spread = _View.of(self.tensor(), _put(self.shape, axis, *sizes))
        return _View.of(replace(spread.transposed(last - 1, last).tensor(), shape=self.shape))


def _put(values: Shape, axis: int, *new: int) -> Shape:
    axis %= len(values)
    return (*values[:axis], *new, *values[axis + 1 :])


#: The tensors that go with each of a rule's patterns: one, or one for each index.
_Slots = dict[str, list[_View]]


class _Group:
    """The tensors that one rule turns into others together, such as one layer's experts."""

    def __init__(self, way: Direction, match: Match) -> None:
        self._way, self._match = way, match
        self._slots: _Slots = {source: [] for source in way.sources}
        self.members: list[str] = []

    def add(self, name: str, tensor: Tensor, match: Match) -> None:
        self.members.append(name)
        self._slots[self._way.sources[match.source]].append(_View.of(tensor))

    def converted(self, config: Mapping[str, Any]) -> dict[str, Tensor]:
        slots, targets = {source: views for source, views in self._slots.items() if views}, self._way.targets
        if len(slots) < len(self._slots):
            raise ValueError(f"it needs all of {', '.join(self._slots)}")
        for operation in self._way.operations:
            if operation["op"] not in _OPERATIONS:
                raise ValueError(f"the step {operation['op']} is not one that Shardwright has")
            slots = _OPERATIONS[operation["op"]](slots, operation, targets, config)
        result: dict[str, Tensor] = {}
        for target, views in zip(targets, slots.values(), strict=True):
            names = [target.replace("*", str(index)) for index in range(len(views))] if "*" in target else [target]
            result |= {self._match.name(n.removesuffix("$")): v.tensor() for n, v in zip(names, views, strict=True)}
        return result


class _Groups(dict[str, _Group]):
    def add(self, name: str, tensor: Tensor, way: Direction, match: Match) -> None:
        key = match.name(way.targets[0])
        if key not in self:
            self[key] = _Group(way, match)
        self[key].add(name, tensor, match)


_Settings = Mapping[str, Any]


def _chunk(slots: _Slots, op: _Settings, targets: Sequence[str], config: _Settings) -> _Slots:
    ((whole,),) = slots.values()
    if key := op.get("num_shards_attribute"):
        return {targets[0]: whole.chunks((config.get("text_config") or config)[key], op["dim"])}
    return {target: [part] for target, part in zip(targets, whole.chunks(len(targets), op["dim"]), strict=True)}


def _joined(parts: Sequence[Tensor], axis: int) -> _View:
    return _View.of(concatenate(parts, axis % len(parts[0].shape)))


def _concatenate(slots: _Slots, op: _Settings, targets: Sequence[str], config: _Settings) -> _Slots:
    return {targets[0]: [_joined([each.tensor() for views in slots.values() for each in views], op["dim"])]}


def _stack(slots: _Slots, op: _Settings, targets: Sequence[str], config: _Settings) -> _Slots:
    def stacked(parts: Iterable[Tensor], axis: int) -> _View:
        return _joined([replace(part, shape=(*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)

    return {label: [stacked(map(_View.tensor, views), op["dim"])] for label, views in slots.items()}


def _unstack(slots: _Slots, op: _Settings, targets: Sequence[str], config: _Settings) -> _Slots:
    return {label: whole.unbound(op["dim"]) for label, (whole,) in slots.items()}


def _transpose(slots: _Slots, op: _Settings, targets: Sequence[str], config: _Settings) -> _Slots:
    if op.get("check_dims"):  # the loader takes either way round, and the live one is what is saved
        return slots
    return {label: [whole.transposed(op["dim0"], op["dim1"])] for label, (whole,) in slots.items()}


def _interleave(slots: _Slots, op: _Settings, targets: Sequence[str], config: _Settings) -> _Slots:
    ((label, (whole,)),) = slots.items()
    sizes = (whole.shape[op["dim"]] // 2, 2)
    return {label: [whole.shuffled(op["dim"], *(sizes[::-1] if op["inverse"] else sizes))]}


def _permute_for_rope(slots: _Slots, op: _Settings, targets: Sequence[str], config: _Settings) -> _Slots:
    heads = config.get(op.get("subconfig_key", ""), config)["num_attention_heads"]
    result = dict(slots)
    for label, (whole,) in slots.items():
        if any(part in label for part in op.get("permute_layer_names", [""])) and len(whole.shape) < 3:
            sizes = (whole.shape[0] // heads // 2, 2)
            result[label] = [whole.shuffled(0, heads, *(sizes[::-1] if op["inverse"] else sizes))]
    return result


def _split_modalities(slots: _Slots, op: _Settings, targets: Sequence[str], config: _Settings) -> _Slots:
    """The text experts and then the vision experts, numbered through."""
    parts = [whole.chunks(len(targets), op["concat_dim"]) for (whole,) in slots.values()]
    return {
        target: [expert for each in parts for expert in each[index].unbound(op["stack_dim"])]
        for index, target in enumerate(targets)
    }


_OPERATIONS: dict[str, Callable[[_Slots, _Settings, Sequence[str], _Settings], _Slots]] = {
    "Chunk": _chunk,
    "Concatenate": _concatenate,
    "MergeModulelist": _stack,
    "SplitModulelist": _unstack,
    "Transpose": _transpose,
    "Interleave": _interleave,
    "PermuteForRope": _permute_for_rope,
    "ErnieSplitAndDecoupleTextVisionExperts": _split_modalities,
}
