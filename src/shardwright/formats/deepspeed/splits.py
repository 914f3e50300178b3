"""How tensor parallelism cut each parameter, as `universal_checkpoint_info` records it. No axis is ever guessed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardwright.formats.deepspeed.holdings import Cut
from shardwright.serialization.inert import as_dict, as_int, dig
from shardwright.serialization.pickled_tensors import as_shape
from shardwright.tensors import Shape, row_major_strides

_LITERAL = re.compile(r"\^((?:\w|\\\W)*)\$")
_REPEATED_GROUP = re.compile(r"\)[*+{]")  # such a pattern can take for ever to match


class UnknownSplitError(Exception):
    """The record does not say how this parameter was cut. The message says what it lacks."""


class RankSlice(NamedTuple):
    """Where a rank keeps indices `start` to `stop` of the cut axis: an offset and strides into its slice."""

    rank: int
    start: int
    stop: int
    offset: int
    strides: Shape


@dataclass(frozen=True)
class Slicing:
    """A plain cut along `axis`. `widths` has, for each part such as q, k and v, how much of it each rank holds."""

    axis: int
    widths: Sequence[Sequence[int]]

    def cut(self, rank: int) -> Cut:
        ranges, start = [], 0
        for part in self.widths:
            ranges.append((start + sum(part[:rank]), start + sum(part[: rank + 1])))
            start += sum(part)
        return Cut(self.axis, [(start, stop) for start, stop in ranges if start < stop])


@dataclass(frozen=True)
class Split:
    """`pieces` cover `axis` of `shape`, and overlap where ranks hold copies. No axis means that each rank has all."""

    shape: Shape
    axis: int | None = None
    pieces: Sequence[RankSlice] = ()

    def cut(self, rank: int) -> Cut:
        """What a rank keeps of a parameter that has an axis."""
        assert self.axis is not None
        own = sorted((p for p in self.pieces if p.rank == rank and p.start < p.stop), key=lambda piece: piece.offset)
        shape = (*self.shape[: self.axis], sum(p.stop - p.start for p in own), *self.shape[self.axis + 1 :])
        strides, filled = row_major_strides(shape), 0
        for piece in own:
            if (piece.offset, piece.strides) != (filled * strides[self.axis], strides):
                raise UnknownSplitError("is cut into pieces that a rank does not keep end to end")
            if piece.stop > self.shape[self.axis]:
                raise UnknownSplitError("is padded where it is cut")
            filled += piece.stop - piece.start
        return Cut(self.axis, [(piece.start, piece.stop) for piece in own])

    def slicing(self, ranks: int) -> Slicing:
        """A new part begins wherever the ranks start again."""
        assert self.axis is not None
        widths: list[list[int]] = []
        last = ranks
        for piece in sorted((p for p in self.pieces if p.start < p.stop), key=lambda piece: piece.start):
            widths += [[0] * ranks] if piece.rank <= last else []
            widths[-1][piece.rank], last = piece.stop - piece.start, piece.rank
        slicing = Slicing(self.axis, widths)
        if any(slicing.cut(rank) != self.cut(rank) for rank in range(ranks)):
            raise UnknownSplitError("has pieces that several ranks hold, or that are out of order")
        return slicing


class _Patterns:
    """Regular expressions, each with a value. AutoTP writes one for each name, so those are looked up."""

    def __init__(self, items: Iterable[tuple[str, Any]]) -> None:
        self._names: dict[str, Any] = {}
        self._others: list[tuple[re.Pattern[str], Any]] = []
        for pattern, value in items:
            if literal := _LITERAL.fullmatch(pattern):
                self._names[re.sub(r"\\(\W)", r"\1", literal[1])] = value
                continue
            try:
                if _REPEATED_GROUP.search(pattern):
                    raise re.error("a repeated group")
                self._others.append((re.compile(pattern), value))
            except re.error as error:
                raise ValueError(f"the name pattern {pattern!r} has {error}") from error

    def __bool__(self) -> bool:
        return bool(self._names or self._others)

    def get(self, name: str) -> Any:
        return self._names.get(name) or next((value for pattern, value in self._others if pattern.match(name)), None)


class Splits:
    """The record of one save: AutoTP's map of every slice, or the lists of name patterns that came before it."""

    def __init__(self, saved: Any) -> None:
        info = as_dict(saved)

        def listed(*keys: str) -> _Patterns:
            return _Patterns((pattern, True) for key in keys for pattern in info.get(key) or ())

        known_map = dig(info, "affine_map", "version") in (None, 1)
        self._newer = not known_map
        self._maps = _Patterns(as_dict(dig(info, "affine_map", "params")).items() if known_map else ())
        self._unsupported = _Patterns(as_dict(info.get("autotp_unsupported_parameter_patterns")).items())
        self._copies = listed("tp_replicated_parameter_patterns", "parameter_to_average_patterns")
        self._rows = listed("parameter_with_row_parallelism_patterns")
        self._vocabulary = listed("vocabulary_parameter_patterns")
        self._halves = listed("parameter_with_2_sub_params_cat_dim_0")
        self._vocabulary_size = info.get("original_vocab_size")
        widths = as_dict(info.get("sub_param_shard_widths"))
        self._fused = _Patterns(
            (pattern, (entry["shape"], entry["partition_dim"], widths.get(pattern)))
            for entry in map(as_dict, info.get("parameter_with_sub_params") or ())
            for pattern in entry["patterns"]
        )

    def __bool__(self) -> bool:
        return bool(self._newer or self._maps or self._rows or self._copies)

    def recorded(self, name: str, shapes: Sequence[Shape]) -> Split | None:
        """`shapes` are those of each rank's slice. None for a name that the record does not mention."""
        if self._newer:
            raise UnknownSplitError("is described in a newer form than Shardwright knows")
        if reason := self._unsupported.get(name):
            raise UnknownSplitError(f"was cut in a way that DeepSpeed did not record ({str(reason)[:200]})")
        if found := self._maps.get(name):
            return _mapped(as_dict(found), shapes)
        if self._copies.get(name):
            return Split(shapes[0])
        if self._halves.get(name):
            return along(0, shapes, [[shape[0] // 2 for shape in shapes]] * 2)
        if found := self._fused.get(name):
            return _fused(shapes, *found)
        if self._rows.get(name):
            return along(1, shapes)
        if self._vocabulary.get(name):  # padded so that it divides evenly
            split = along(0, shapes)
            size = min(split.shape[0], self._vocabulary_size or split.shape[0])
            return Split((size, *split.shape[1:]), 0, split.pieces)
        return None

    def shapes(self, name: str) -> list[Shape] | None:
        """Of each rank's slice, if the map has them."""
        ranks = as_dict(dig(self._maps.get(name), "ranks"))
        return [as_shape(dig(ranks[rank], "shard_shape")) for rank in sorted(ranks, key=int)] or None

    @property
    def rest_are_columns(self) -> bool:
        """The lists name the row-parallel matrices, and by their convention any other is cut along axis 0."""
        return bool(self._rows) and not self._maps


def along(axis: int, shapes: Sequence[Shape], widths: Sequence[Sequence[int]] | None = None) -> Split:
    """`widths` has, for each part of a fused parameter such as q, k and v, how much of it each rank holds."""
    widths = widths or [[shape[axis] for shape in shapes]]
    used, pieces, start = [0] * len(shapes), [], 0
    for part in widths:
        for rank, (width, shape) in enumerate(zip(part, shapes, strict=True)):
            strides = row_major_strides(shape)
            pieces.append(RankSlice(rank, start, start + width, used[rank] * strides[axis], strides))
            used[rank], start = used[rank] + width, start + width
    before, after = shapes[0][:axis], shapes[0][axis + 1 :]
    if any(shape != (*before, width, *after) for shape, width in zip(shapes, used, strict=True)):
        raise ValueError(f"slices of shapes {list(shapes)} do not join along axis {axis}")
    return Split((*before, start, *after), axis, pieces)


def _fused(shapes: Sequence[Shape], spec: Sequence[Any], axis: int, widths: Any) -> Split:
    if len(spec) != len(shapes[0]):
        raise UnknownSplitError("was cut along an axis that it does not have when it is saved")
    if widths is None:  # older records give the parts' sizes or their count, and cut each evenly
        total, parts = sum(shape[axis] for shape in shapes), spec[axis]
        sizes = parts if isinstance(parts, tuple | list) else [total // parts] * parts
        widths = [[size // len(shapes)] * len(shapes) for size in sizes]
    return along(axis, shapes, widths)


def _mapped(entry: dict[str, Any], shapes: Sequence[Shape]) -> Split:
    """Each piece of the map is a box of the whole. They must all be whole along every axis but one."""
    whole, ranks = as_shape(entry["logical_shape"]), as_dict(entry["ranks"])
    strides = row_major_strides(whole)
    boxes = []
    for rank, shape in enumerate(shapes):
        held = as_dict(ranks[rank] if rank in ranks else ranks[str(rank)])
        pieces = [piece for piece in map(as_dict, held["pieces"]) if math.prod(as_shape(piece["shape"]))]
        covered = sum(math.prod(as_shape(piece["shape"])) for piece in pieces)
        if len(ranks) != len(shapes) or covered != math.prod(shape):
            raise ValueError(f"its map of slices does not fit a slice of shape {shape}")
        for piece in pieces:
            if piece.get("scale", 1) != 1:
                raise UnknownSplitError("was scaled when it was cut")
            if len(piece["shape"]) != len(whole) or as_shape(piece["source"][1]) != strides:
                raise UnknownSplitError("was cut into pieces that are not blocks of it")
            boxes.append((rank, as_shape(piece["shape"]), as_int(piece["source"][0]), piece["dest"]))
    axes = {axis for _, box, _, _ in boxes for axis, size in enumerate(box) if size != whole[axis]}
    if not axes and all(shape == whole for shape in shapes):
        return Split(whole)
    empty = (axis for shape in shapes for axis, size in enumerate(shape[: len(whole)]) if size != whole[axis])
    axis = min(axes or empty, default=0)  # one rank may have all, and the others nothing
    if len(axes) > 1 or any(offset % strides[axis] for _, _, offset, _ in boxes):
        raise UnknownSplitError("was cut along several axes")
    found = [
        RankSlice(rank, offset // strides[axis], offset // strides[axis] + box[axis], as_int(at), as_shape(steps))
        for rank, box, offset, (at, steps) in boxes
    ]
    return Split(whole, axis, found)
