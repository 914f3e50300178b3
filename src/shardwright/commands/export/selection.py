"""Which tensors an export holds, and under which names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from shardwright.checkpoint.names import own_names, under_prefix
from shardwright.checkpoint.state import CheckpointState
from shardwright.errors import MissingWeightsError, ShardwrightError, UsageError
from shardwright.huggingface.base import fill_from_base, perhaps_left_out
from shardwright.huggingface.names import ADAPTER
from shardwright.storage.paths import StoragePath
from shardwright.tensors import FP16, DType, Tensor
from shardwright.text import abbreviate, pluralize
from shardwright.transfer.casts import cast
from shardwright.transfer.finite import finite


@dataclass(frozen=True)
class Selection:
    """What an export holds, under the names that the output will have. Each step of planning makes a new one.

    Attributes:
        missing: Names that belong in the output and have no data.
        nameless_missing: Frozen parameters were left out, and the files do not say which.
        partial: Only some of the checkpoint is wanted.
        trained: Names that training may have changed.
        outside: What lies outside the model, in a wrapper, under its full names.
    """

    tensors: dict[str, Tensor]
    tied: dict[str, str]
    state: dict[str, dict[str, Tensor]]
    extras: dict[str, Any]
    missing: list[str]
    nameless_missing: bool
    partial: bool
    buffers: set[str] = field(default_factory=set)
    buffers_known: bool = True
    trained: set[str] = field(default_factory=set)
    outside: dict[str, Tensor] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def noted(self, *notes: str) -> Selection:
        return replace(self, notes=(*self.notes, *notes))

    def renamed(self, new: Callable[[str], str]) -> Selection:
        """The optimizer's state keeps the names that it had."""
        return replace(
            self,
            tensors={new(name): tensor for name, tensor in self.tensors.items()},
            tied={new(alias): new(owner) for alias, owner in self.tied.items()},
            missing=[*map(new, self.missing)],
            buffers=set(map(new, self.buffers)),
            trained=set(map(new, self.trained)),
        )

    def inner(self, prefix: str, outside: Callable[[str], object] = lambda _name: False) -> Selection:
        """The model under `prefix`, with all else set aside. A wrapper's frozen weights need not have been saved."""

        def inside(name: str) -> bool:
            return name.startswith(prefix) and not outside(name)

        names = sorted(filter(inside, [*self.tensors, *self.missing]), key=lambda name: name in self.tied)
        owners: dict[str, str] = {}
        tied = {name: owner for name in names if (owner := owners.setdefault(self.tied.get(name, name), name)) != name}
        held = {tensor for name, tensor in self.tensors.items() if inside(name)}
        aside = {name: tensor for name, tensor in self.tensors.items() if tensor not in held}
        within = replace(
            self,
            tensors={name: tensor for name, tensor in self.tensors.items() if inside(name)},
            tied=tied,
            missing=[*filter(inside, self.missing)],
            outside=self.outside | aside,
        )
        return within.renamed(lambda name: name.removeprefix(prefix))

    def converted(self, precision: DType, allow_nonfinite: bool, folder: StoragePath) -> Selection:
        """Tied names stay one tensor. Reading fails at a trained number that is not finite, or a weight's overflow."""
        made: dict[Tensor, Tensor] = {}
        for name, tensor in (*self.tensors.items(), *self.outside.items()):
            if tensor not in made:
                made[tensor] = cast(tensor, precision)
                narrowed = precision == FP16 and made[tensor] is not tensor
                if not allow_nonfinite and (name in self.trained or (narrowed and name not in self.buffers)):
                    made[tensor] = finite(
                        made[tensor], partial(_not_finite, name, narrowed, folder), masks=not self.buffers_known
                    )
        tensors, outside = ({name: made[t] for name, t in each.items()} for each in (self.tensors, self.outside))
        return replace(self, tensors=tensors, outside=outside)

    def without_extras(self, names: Collection[str]) -> Selection:
        extras = {name: value for name, value in self.extras.items() if name not in names}
        note = f"Left out {abbreviate(names)}: not tensors. A .ckpt file can hold them."
        return replace(self, extras=extras).noted(note) if names else self

    def only(self, wanted: Callable[[str], bool]) -> Selection:
        return replace(
            self,
            tensors={name: tensor for name, tensor in self.tensors.items() if wanted(name)},
            outside={name: tensor for name, tensor in self.outside.items() if wanted(name)},
            state={name: state for name, state in self.state.items() if wanted(name)},
            extras={name: value for name, value in self.extras.items() if wanted(name)},
            missing=list(filter(wanted, self.missing)),
            partial=True,
        )


def _not_finite(name: str, narrowed: bool, folder: StoragePath) -> ShardwrightError:
    cause = f"{name} has values that are NaN or infinite{', or too large for fp16' if narrowed else ''}"
    advice = "Export in bf16, or use an earlier checkpoint." if narrowed else "Use an earlier checkpoint."
    advice += " To write them all the same, add --allow-nonfinite."
    return ShardwrightError(cause, file=folder, advice=advice, code="weights-not-finite")


def select(contents: CheckpointState, strip_prefix: str | None) -> Selection:
    weights, every = contents.weights, own_names(contents)
    names = under_prefix(every, strip_prefix)
    owners: dict[str, str] = {}  # an owner outside the prefix hands over to its first alias inside
    for name in sorted(names, key=lambda name: name in weights.tied):
        owners.setdefault(weights.tied.get(name, name), names[name])
    still = weights.frozen | weights.buffers
    selection = Selection(
        tensors={names[name]: tensor for name, tensor in weights.tensors.items() if name in names},
        tied={names[a]: owners[o] for a, o in weights.tied.items() if a in names and owners[o] != names[a]},
        state={owners[name]: state for name, state in contents.optimizer.state.items() if name in owners},
        extras={names[name]: value for name, value in weights.extras.items() if name in names},
        missing=[names[name] for name in weights.missing if name in names],
        nameless_missing=weights.frozen_saved is False,
        partial=len(names) < len(every),
        buffers={names[name] for name in weights.buffers if name in names},
        buffers_known=weights.buffers_known,
        trained={
            names[name] for name in weights.tensors if name in names and weights.tied.get(name, name) not in still
        },
    )
    if outside := [every[name] for name in weights.tensors if name not in names]:
        return selection.noted(
            f"Left out {pluralize(len(outside), 'tensor')} outside {strip_prefix}: {abbreviate(outside)}."
        )
    return selection


def with_base(
    selection: Selection,
    contents: CheckpointState,
    base: StoragePath,
    needed: Callable[[str], bool] = lambda _name: True,
) -> Selection:
    """Take from the base model what the checkpoint never saved. It is an error if it lacks a name that is `needed`."""
    tensors, missing, frozen_saved = selection.tensors, selection.missing, contents.weights.frozen_saved
    if frozen_saved is None and not missing and not any(map(ADAPTER.search, tensors)):
        added = perhaps_left_out(tensors, selection.tied, base)
    else:
        optional = [name for name in missing if not needed(name)]
        added = fill_from_base(tensors, missing, not frozen_saved, selection.tied, base, optional)
    left = [name for name in missing if name not in added]
    selection = replace(selection, tensors=tensors | added, missing=left, nameless_missing=False)
    return (
        selection.noted(f"Took {pluralize(len(added), 'tensor')} from {base}: {abbreviate(added)}.")
        if added
        else selection
    )


@dataclass(frozen=True)
class Patterns:
    """Shell-style patterns, tried on each name with and without the stripped prefix."""

    include: Sequence[str]
    exclude: Sequence[str]
    prefix: str | None

    def wants(self, name: str) -> bool:
        return (not self.include or self._matches(name, self.include)) and not self._matches(name, self.exclude)

    def apply(self, selection: Selection) -> Selection:
        names = [*selection.tensors, *selection.outside, *selection.missing, *selection.extras]
        for pattern in (*self.include, *self.exclude):
            if not any(self._matches(name, [pattern]) for name in names):
                advice = f"A pattern must match a whole name, as '*.bias' does. The names are {abbreviate(names)}."
                if pattern in self.include:
                    raise UsageError(f"--include {pattern!r} matches no tensor", advice=advice)
                selection = selection.noted(f"--exclude {pattern!r} matches no tensor. {advice}")
        if self.include or self.exclude:
            selection = selection.only(self.wants)
            if not selection.tensors and not selection.missing:
                raise UsageError("the patterns leave no tensor", advice="Loosen --include or --exclude.")
        return selection

    def _matches(self, name: str, patterns: Sequence[str]) -> bool:
        whole = f"{self.prefix.rstrip('.')}.{name}" if self.prefix else name
        return any(p in (name, whole) or fnmatchcase(name, p) or fnmatchcase(whole, p) for p in patterns)


def account_for_missing(selection: Selection, folder: StoragePath, allow_missing: bool) -> Selection:
    """Weights that were left out are an error unless the user has said otherwise."""
    if selection.nameless_missing:
        cause = "was saved without its frozen parameters (exclude_frozen_parameters)"
    elif selection.missing:
        cause = f"has no data for {pluralize(len(selection.missing), 'tensor')}: {abbreviate(selection.missing)}"
    else:
        return selection
    if not allow_missing or not selection.tensors:
        advice = "Give --base MODEL to take them from the model that the run started from"
        raise MissingWeightsError(cause, file=folder, advice=f"{advice}, or --allow-missing to export the rest.")
    return selection.noted(f"The export is incomplete: the checkpoint {cause}.")
