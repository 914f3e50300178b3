"""Checks of the numbers themselves: NaN, infinity, and masters that the working weights are not the rounding of."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardwright.checkpoint.state import CheckpointState, OptimizerState
from shardwright.tensors import BF16, FP16, FP32, DType, Tensor
from shardwright.transfer.executor import CopyItem
from shardwright.transfer.finite import INFINITY, all_small
from shardwright.transfer.reader import kept_buffer
from shardwright.transfer.rounding import convert
from shardwright.transfer.scanning import Watched, watching

Fault = Literal["weights", "buffer", "state", "rounding"]

_BLOCK = 1 << 20  # elements at a time: with fewer, threads queue for the GIL between the passes


class ValueScan:
    """A plan that counts the bad values in a save. Padding is in no tensor, so it is never looked at.

    Attributes:
        plan: Reads each named tensor once, or this rank's part of them.
        counts: After the plan has run, the number of bad elements by kind of fault and tensor.
    """

    def __init__(self, state: CheckpointState, rank: int, ranks: int, *, weights_only: bool = False) -> None:
        self.counts: Counter[tuple[Fault, str]] = Counter()
        self._lock = threading.Lock()
        kinds = self._weights(state), iter(()) if weights_only else self._states(state)
        self.plan: list[CopyItem] = [move for kind in kinds for move in watching(kind, rank, ranks)]

    def _weights(self, state: CheckpointState) -> Iterator[Watched]:
        weights = state.weights
        # bitsandbytes packs 4-bit weights into a float type, where any pattern of bits is valid.
        packed = any("quant_state" in name or name.endswith(".absmax") for name in (*weights.tensors, *weights.extras))
        for name, tensor in weights.tensors.items():
            if name in weights.tied or tensor.dtype.name not in INFINITY or (packed and name in weights.frozen):
                continue
            copy = weights.working.get(name)
            if copy and copy.shape == tensor.shape and _is_copy(state, tensor, copy):
                yield Watched([tensor, copy], partial(self._look_at_pair, name, tensor.dtype, copy.dtype))
            else:
                perhaps_buffer = name in weights.frozen and not weights.buffers_known
                fault: Fault = "buffer" if name in weights.buffers or perhaps_buffer else "weights"
                yield Watched([tensor], partial(self._look, fault, name, tensor.dtype))

    def _states(self, state: CheckpointState) -> Iterator[Watched]:
        by_key: dict[str, dict[str, Tensor]] = {}  # one state after another, as they lie in the files
        for name, tensors in optimizer_tensors(state.optimizer).items():
            for key, tensor in tensors.items():
                by_key.setdefault(key, {})[name] = tensor
        for key, tensors in by_key.items():
            for name, tensor in tensors.items():
                if tensor.dtype.name in INFINITY:
                    yield Watched([tensor], partial(self._look, "state", f"{key}/{name}", tensor.dtype))

    def _look(self, fault: Fault, name: str, dtype: DType, data: memoryview) -> None:
        # Attention masks hold infinities on purpose.
        self._count(fault, name, _non_finite(data, dtype, nan_only=fault == "buffer"))

    def _look_at_pair(self, name: str, wide: DType, narrow: DType, master: memoryview, copy: memoryview) -> None:
        work = kept_buffer("comparing", 4 * min(len(master) // wide.itemsize, _BLOCK))
        for start in range(0, len(master) // wide.itemsize, _BLOCK):
            masters = master[start * wide.itemsize : (start + _BLOCK) * wide.itemsize]
            copies = copy[start * narrow.itemsize : (start + _BLOCK) * narrow.itemsize]
            if (wide, narrow) == (FP32, BF16) and _plainly_rounded(masters, copies, work):
                continue
            bad = _non_finite(masters, wide)
            self._count("weights", name, bad or _non_finite(copies, narrow))
            if not bad:
                self._count("rounding", name, _not_rounded(masters, wide, copies, narrow, work))

    def _count(self, fault: Fault, name: str, count: int) -> None:
        if count:
            with self._lock:
                self.counts[fault, name] += count


def _is_copy(state: CheckpointState, master: Tensor, copy: Tensor) -> bool:
    """Without ZeRO and without a wider master, the weight is its own master."""
    comparable = master.dtype in (FP32, BF16, FP16) and copy.dtype in (FP32, BF16, FP16)
    return comparable and not (state.optimizer.numbered is not None and master.dtype == copy.dtype)


def optimizer_tensors(optimizer: OptimizerState) -> dict[str, dict[str, Tensor]]:
    """Where numbered state has got no names, its values can still be checked."""
    return optimizer.numbered if optimizer.numbered and optimizer.state_problem else optimizer.state


def _bits(data: memoryview, dtype: DType, kind: str = "u") -> NDArray[Any]:
    return np.frombuffer(data, f"<{kind}{dtype.itemsize}")


def _non_finite(data: memoryview, dtype: DType, nan_only: bool = False) -> int:
    """As integers, NaN and infinity are the largest magnitudes: the signed maximum finds the positive ones."""
    least, sign = INFINITY[dtype.name] + nan_only, 1 << (8 * dtype.itemsize - 1)
    unsigned, signed = _bits(data, dtype), _bits(data, dtype, "i")
    if all_small(data, dtype) or (int(unsigned.max()) < sign + least and int(signed.max()) < least):
        return 0
    return int(np.count_nonzero((unsigned & unsigned.dtype.type(sign - 1)) >= unsigned.dtype.type(least)))


def _plainly_rounded(masters: memoryview, copies: memoryview, work: memoryview) -> bool:
    """The usual case in few passes: all are finite, and each bf16 copy is within half a unit of its fp32 master."""
    if not all_small(masters, FP32) and (_non_finite(masters, FP32) or _non_finite(copies, BF16)):
        return False
    # Widened to a place two bytes on, each copy lands in the high half of an fp32, and clears the low half of the next.
    work = work[: len(masters)]
    work[:2], work[-4:] = bytes(2), bytes(2) + copies[-2:]
    np.copyto(_bits(work[2:-2], FP32), _bits(copies[:-2], BF16))
    distance = _bits(work, FP32, "i")
    distance -= _bits(masters, FP32, "i")
    return bool(distance.max() <= 0x8000 and distance.min() >= -0x8000)


def _not_rounded(masters: memoryview, wide: DType, copies: memoryview, narrow: DType, work: memoryview) -> int:
    rounded = masters
    if wide != narrow:
        rounded = work[: len(copies)]
        convert(masters, wide, rounded, narrow)
    expected, found = _bits(rounded, narrow), _bits(copies, narrow)
    if np.array_equal(expected, found):
        return 0
    return int(np.count_nonzero((expected != found) & ((expected | found) << 1 != 0)))  # zero has two signs
