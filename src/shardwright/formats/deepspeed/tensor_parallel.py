"""Tensor parallelism: each "mp" rank saved a slice of the large parameters, and a copy of the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from shardwright.errors import DamagedError
from shardwright.formats.deepspeed.contents import ZeroContents, ZeroOptimizerState
from shardwright.formats.deepspeed.files import mixed, unknown_layout
from shardwright.formats.deepspeed.splits import Split, Splits, UnknownSplitError, along
from shardwright.serialization.torch_reader import interpreting
from shardwright.tensors import Tensor
from shardwright.transfer.joins import Agreed, concatenate
from shardwright.transfer.samples import sample
from shardwright.transfer.sources import Zeros
from shardwright.transfer.views import view


def join_ranks(ranks: Sequence[ZeroContents]) -> ZeroContents:
    """Whole tensors, from what each tensor-parallel rank holds."""
    first = ranks[0]
    for other in ranks[1:]:
        _check_same_save(first, other)
    with interpreting(first.model.path):
        joiner = _Joiner(ranks)
        tensors = joiner.join([rank.weights.tensors for rank in ranks], skip=first.weights.tied)
        trained = ZeroOptimizerState(
            masters={name: tensors[name] for name in first.optimizer.masters if name in tensors},
            state_problem=next((rank.optimizer.state_problem for rank in ranks if rank.optimizer.state_problem), None),
            rank_setting=next(filter(None, (rank.optimizer.rank_setting for rank in ranks)), None),
            wrapper=first.optimizer.wrapper,
            notes=list(dict.fromkeys(note for rank in ranks for note in rank.optimizer.notes)),
        )
        for name, state in first.optimizer.state.items():
            if all(state.keys() == rank.optimizer.state.get(name, {}).keys() for rank in ranks):
                trained.state[name] = {
                    key: joiner.whole(name, [rank.optimizer.state[name][key] for rank in ranks], f"{key} of {name}")
                    for key in state
                }
            else:
                trained.state_problem = trained.state_problem or f"not every rank has state for {name}"
        trained.groups = [
            replace(group, shapes={name: tensors[name].shape for name in group.shapes})
            for group in first.optimizer.groups
        ]
        owners = {name: first.weights.tied.get(name, name) for name in first.weights.tensors}
        lost = [name for name, owner in owners.items() if owner not in tensors]
        weights = replace(
            first.weights,
            tensors={name: tensors[owner] for name, owner in owners.items() if owner in tensors},
            working=joiner.join([rank.weights.working for rank in ranks]),
            missing=[*first.weights.missing, *lost],
        )
    return replace(
        first,
        weights=weights,
        optimizer=trained,
        defects=[defect for rank in ranks for defect in rank.defects],
        kinds=(*first.kinds, "tensor-parallel"),
        parallel=replace(first.parallel, tensor=len(ranks)),
        splits=joiner.splits,
    )


def _check_same_save(first: ZeroContents, other: ZeroContents) -> None:
    def facts(contents: ZeroContents) -> dict[str, object]:
        names = {*contents.weights.tensors, *contents.weights.missing}
        return {"step": contents.model.step, "world size": contents.world_size, "number of tensors": len(names)}

    for (what, here), there in zip(facts(other).items(), facts(first).values(), strict=True):
        if here != there:
            raise mixed(other.model.path, what, here, there, first.model.path)
    for ours, theirs in zip(other.optimizer.groups, first.optimizer.groups, strict=False):
        if ours.step != theirs.step:
            raise mixed(other.model.path, "optimizer step", ours.step, theirs.step, first.model.path)
    for rank in (first, other):  # a rank's 16-bit weights cannot be joined to another's masters
        if rank.defects and bool(first.optimizer.masters) != bool(other.optimizer.masters):
            raise rank.defects[0]


class _Joiner:
    def __init__(self, ranks: Sequence[ZeroContents]) -> None:
        self._ranks, self._first = ranks, ranks[0]
        self._record = Splits(self._first.model.state.get("universal_checkpoint_info"))
        self.splits: dict[str, Split] = {}
        if not self._record:
            what = "slices of a tensor-parallel model, with no record of how they were cut"
            raise unknown_layout(self._first.model.path.parent, what)

    def join(self, held: Sequence[Mapping[str, Tensor]], skip: Mapping[str, str] | None = None) -> dict[str, Tensor]:
        """The names that every rank has."""
        names = [name for name in held[0] if name not in (skip or ()) and all(name in each for each in held)]
        return {name: self.whole(name, [each[name] for each in held], name) for name in names}

    def whole(self, name: str, slices: Sequence[Tensor], label: str) -> Tensor:
        split, dtype = self._split(name), slices[0].dtype
        if any(each.dtype != dtype for each in slices):
            if self._first.stage or name not in self._first.weights.tensors:
                raise ValueError(f"its ranks hold {label} in different types")
            raise unknown_layout(self._first.model.path, f"masters that cannot be told apart for slices of {name}")
        if split.axis is None:
            return self._agreed(dict(enumerate(slices)), label)
        axis, parts = split.axis, []
        size = split.shape[axis]
        cuts = sorted({0, size, *(min(edge, size) for piece in split.pieces for edge in (piece.start, piece.stop))})
        for start, stop in pairwise(cuts):
            shape = (*split.shape[:axis], stop - start, *split.shape[axis + 1 :])
            copies = {
                rank: view(slices[rank].source, dtype, offset + (start - low) * strides[axis], shape, strides)
                for rank, low, high, offset, strides in split.pieces
                if low <= start and stop <= high
            }
            if not copies:
                raise ValueError(f"no rank holds indices {start} to {stop} of {name}")
            parts.append(self._agreed(copies, label))
        return concatenate(parts, axis) if parts else Tensor(dtype, split.shape, Zeros(0))

    def _split(self, name: str) -> Split:
        if name not in self.splits:
            slices = [rank.weights.tensors[name] for rank in self._ranks]
            try:
                saved = self._first.saved_names.get(name, name)
                self.splits[name] = self._record.recorded(saved, [each.shape for each in slices]) or self._unlisted(
                    name, slices
                )
            except UnknownSplitError as error:
                what = f"a tensor-parallel model in which {name} {error}"
                raise unknown_layout(self._first.model.path, what) from error
        return self.splits[name]

    def _unlisted(self, name: str, slices: Sequence[Tensor]) -> Split:
        shapes = [each.shape for each in slices]
        if name in self._first.weights.buffers:
            return Split(shapes[0])
        if self._record.rest_are_columns:
            # Some records leave out the copies too, so the convention holds only for slices that do differ.
            if len(shapes[0]) == 2 and len({(each.shape, sample(each)) for each in slices}) > 1:
                return along(0, shapes)
            weight = f"{name.removesuffix('bias')}weight"
            if name.endswith(".bias") and weight in self._first.weights.tensors and self._split(weight).axis == 0:
                return along(0, shapes)
        raise UnknownSplitError("is not recorded as either cut or copied")

    def _agreed(self, copies: Mapping[int, Tensor], label: str) -> Tensor:
        ranks, tensors = list(copies), list(copies.values())

        def differs(index: int) -> DamagedError:
            return DamagedError(
                f"tensor-parallel ranks {ranks[0]} and {ranks[index]} should hold the same {label}, and do not",
                file=self._first.model.path.parent,
                advice="A file was altered or is from another save, or the job let the copies drift apart. "
                "Run `shardwright verify`; --exclude leaves a tensor out of an export.",
                code="replicas-differ",
            )

        for index, tensor in enumerate(tensors):
            if tensor.shape != tensors[0].shape:
                raise differs(index)
        if len(tensors) == 1:
            return tensors[0]
        return replace(tensors[0], source=Agreed([tensor.source for tensor in tensors], differs))
