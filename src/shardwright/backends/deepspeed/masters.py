"""Whether a live engine's working weights are its masters, rounded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, starmap
from typing import Any

import torch

from shardwright.backends.deepspeed.engine import master_pieces, masters_of, without_autocast
from shardwright.backends.deepspeed.facts import is_stage_1_or_2
from shardwright.backends.deepspeed.tensors import in_memory, local_pair, optimized
from shardwright.errors import UnsupportedError

_RUNS, _RUN = 16, 64  # the runs in a parameter's sample, and the elements in each
_BLOCK = 4 << 20  # elements that are compared at a time

#: The same elements of a master and of its working copy.
_Pair = tuple[Any, Any]


def holds_its_masters(engine: Any, *, sample: bool = False) -> bool | None:
    """Whether this rank's part of each parameter that has a master is that, rounded. An average copied in is not.

    None if the script has replaced a parameter's memory at stage 1 or 2, so that its master cannot be found.
    """
    zero = engine.optimizer
    swaps = getattr(zero, "swap_optimizer", False)
    if sample and swaps:
        return True  # it would read all of them from NVMe
    if engine.zero_optimization_stage() == 3 and masters_of(zero) and not swaps:
        pairs = _stripes(zero, sample)
    else:
        once_trained = set(map(id, optimized(engine)))
        parameters = (each for each in engine.module.parameters() if each.requires_grad or id(each) in once_trained)
        pairs = filter(None, (local_pair(engine, each) for each in parameters))
    try:
        with torch.no_grad(), without_autocast(engine):
            return all(starmap(_rounds_to, _samples(pairs) if sample else _blocks(pairs)))
    except UnsupportedError:
        return None if is_stage_1_or_2(zero) else True


def _rounds_to(master: Any, working: Any) -> bool:
    rounded = master.to(working.device, working.dtype)
    return bool(torch.equal(rounded, working) or ((rounded == working) | (rounded.isnan() & working.isnan())).all())


def _blocks(pairs: Iterable[_Pair]) -> Iterator[_Pair]:
    for master, working in pairs:
        yield from zip(master.split(_BLOCK), working.split(_BLOCK), strict=True)


def _samples(pairs: Iterable[_Pair]) -> Iterator[_Pair]:
    """Short runs, spread over each flat pair up to its end. They are joined, so that a device is waited for once."""
    runs: dict[tuple[Any, ...], list[_Pair]] = defaultdict(list)
    for master, working in pairs:
        if master.dim() == 1 and (count := len(master)) > _RUN * _RUNS:
            runs[1, master.device, working.device, working.dtype].append((master[-_RUN:], working[-_RUN:]))
            master, working = (each.unfold(0, _RUN, count // _RUNS) for each in (master, working))
        runs[master.dim(), master.device, working.device, working.dtype].append((master, working))
    for alike in runs.values():
        masters, workings = zip(*alike, strict=True)
        yield torch.cat(masters), torch.cat(workings)


def _stripes(zero: Any, sample: bool) -> Iterator[_Pair]:
    """ZeRO-3's. A sample of those that still lie in their group's flat buffer is taken from that, in one go."""
    flats = {id(pair[0]): pair for pair in zip(masters_of(zero), zero.fp16_partitioned_groups_flat, strict=True)}
    for key, pieces in groupby(master_pieces(zero), lambda piece: id(piece.flat)):
        master, flat = flats[key]
        rows: list[int] = []
        edges: list[int] = []
        base, width = (flat.data_ptr(), flat.element_size()) if sample and flat is not None else (0, 0)
        for piece in pieces:
            parameter, _, offset, numel = piece
            stripe = parameter.ds_tensor
            if base and numel >= _RUN and stripe.data_ptr() == base + offset * width:
                rows += range(-(-offset // _RUN), (offset + numel) // _RUN, max(numel // _RUN // _RUNS, 1))
                edges += offset, offset + numel - _RUN
            elif in_memory(parameter) and stripe.numel():
                yield piece.values(), stripe[:numel]
        if edges:
            places = [torch.tensor(each, dtype=torch.int64, device="cpu") for each in (rows, edges)]
            yield _runs(master, *places), _runs(flat, *places)


def _runs(flat: Any, rows: Any, edges: Any) -> Any:
    """The runs that start at `edges`, and the `rows` of the buffer cut into runs, which are ten times as quick."""
    aligned = flat.unfold(0, _RUN, _RUN).index_select(0, rows.to(flat.device))
    return torch.cat([aligned, flat.unfold(0, _RUN, 1)[edges.to(flat.device)]])
