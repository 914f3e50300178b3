"""What one rank of a split model holds: its own name for each tensor, and which part of which whole tensor that is.

The readers join the ranks' parts into whole tensors. This is the way back, for the writer and for a resume alike.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from shardwright.tensors import Shape, Tensor, row_major_strides
from shardwright.transfer.joins import concatenate
from shardwright.transfer.views import view

if TYPE_CHECKING:
    from shardwright.formats.deepspeed.contents import ZeroContents

T = TypeVar("T")


class Cut(NamedTuple):
    """Ranges of indices along one axis, which a rank keeps end to end."""

    axis: int
    ranges: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Holding:
    """The whole tensor called `name`, or what `cuts` leave of it, one after the other."""

    name: str
    cuts: Sequence[Cut] = ()

    def shape(self, whole: Shape) -> Shape:
        for axis, ranges in self.cuts:
            whole = (*whole[:axis], sum(stop - start for start, stop in ranges), *whole[axis + 1 :])
        return whole

    def of(self, whole: Tensor) -> Tensor:
        """This part of the weight, or of any of its optimizer's tensors."""
        for axis, ranges in self.cuts:
            shape, strides, parts = whole.shape, row_major_strides(whole.shape), []
            for start, stop in ranges or [(0, 0)]:
                if not 0 <= start <= stop <= shape[axis]:
                    raise ValueError(f"{self.name} has no indices {start} to {stop} along axis {axis} of {shape}")
                box = (*shape[:axis], stop - start, *shape[axis + 1 :])
                parts.append(view(whole.source, whole.dtype, start * strides[axis], box, strides))
            whole = concatenate(parts, axis)
        return whole


#: By the rank's own names, in the order of its state dict. A name that is not here is some other rank's.
Holdings = Mapping[str, Holding]


def held_tensors(whole: Mapping[str, Tensor], holdings: Holdings) -> dict[str, Tensor]:
    return {name: holding.of(whole[holding.name]) for name, holding in holdings.items() if holding.name in whole}


def held_shapes(whole: Mapping[str, Shape], holdings: Holdings) -> dict[str, Shape]:
    """In the order of `whole`, which for an optimizer's group matters."""
    place = {name: index for index, name in enumerate(whole)}
    names = sorted((name for name in holdings if holdings[name].name in whole), key=lambda n: place[holdings[n].name])
    return {name: holdings[name].shape(whole[holdings[name].name]) for name in names}


def held(contents: ZeroContents, holdings: Holdings) -> ZeroContents:
    """The save as if the model were only what one rank holds of it. Every group stays, though it may be empty."""
    weights, trained, model = contents.weights, contents.optimizer, contents.model
    owned = {
        name: replace(holding, name=weights.tied.get(holding.name, holding.name)) for name, holding in holdings.items()
    }
    tied = _ties(holdings, owned)
    owners = {name: holding for name, holding in owned.items() if name not in tied}

    def names(among: Iterable[str], of: Holdings = owners) -> list[str]:
        wanted = set(among)
        return [name for name, holding in of.items() if holding.name in wanted]

    def renamed(values: Mapping[str, T]) -> dict[str, T]:
        return {name: values[holdings[name].name] for name in names(values, holdings)}

    module = model.with_module(renamed(model.module))
    module.buffer_names = set(names(model.buffer_names, holdings))
    return replace(
        contents,
        model=module,
        weights=replace(
            weights,
            tensors=held_tensors(weights.tensors, owned),
            tied=tied,
            frozen=set(names(weights.frozen)),
            buffers=set(names(weights.buffers)),
            working=held_tensors(weights.working, owners),
            missing=names(weights.missing, holdings),
            extras=renamed(weights.extras),
        ),
        optimizer=replace(
            trained,
            masters=held_tensors(trained.masters, owners),
            state={
                name: {key: owners[name].of(tensor) for key, tensor in trained.state[owners[name].name].items()}
                for name in names(trained.state)
            },
            groups=[replace(group, shapes=held_shapes(group.shapes, owners)) for group in trained.groups],
        ),
    )


def _ties(holdings: Holdings, owned: Holdings) -> dict[str, str]:
    """Names of the same part of one tensor. The owner is the whole model's, if the rank has it, and else the first."""
    same: dict[str, list[str]] = {}
    for name in sorted(owned, key=lambda name: holdings[name].name != owned[name].name):
        same.setdefault(repr(owned[name]), []).append(name)
    return {alias: owner for owner, *aliases in same.values() for alias in aliases}
