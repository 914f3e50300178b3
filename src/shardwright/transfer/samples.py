"""Tells by a few kilobytes which tensors go together, where the files' names leave a choice."""

from __future__ import annotations

from collections.abc import Mapping

from shardwright.tensors import FP32, PRECISIONS, DType, Tensor
from shardwright.transfer.casts import cast
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Chain, Raw, Slice

_SAMPLE = 4096  # bytes that nearly always tell two weights apart
_SPOT = 256  # elements
_BATCH = 512  # tensors whose samples are read together
_BLOCK = 2 << 20  # bytes
_ROUNDING = 2**-5  # a few times bf16's precision


def sample(tensor: Tensor, *, end: bool = False) -> bytes:
    size = min(tensor.nbytes, _SAMPLE)
    return bytes(read(Slice(tensor.source, tensor.nbytes - size if end else 0, size)))


def rounds_to(master: Tensor, working: Tensor) -> bool:
    """After each step the working weights are the masters, rounded. Both ends are compared."""
    rounded = cast(master, working.dtype)
    if (rounded.dtype, rounded.shape) != (working.dtype, working.shape):
        return False
    return all(sample(rounded, end=end) == sample(working, end=end) for end in (False, True))


def is_near(one: Tensor, other: Tensor) -> bool:
    """Whether they differ by no more than sums of 16-bit numbers do in another order. Ends and middle are compared."""
    import numpy as np

    if one.shape != other.shape:
        return False
    first, second = (np.frombuffer(read(_spots(cast(each, FP32))), "<f4").astype(float) for each in (one, other))
    return bool(np.linalg.norm(first - second) <= _ROUNDING * np.linalg.norm(first))


def is_zero(tensor: Tensor) -> bool:
    """It is read only as far as its first other byte."""
    blocks = (Slice(tensor.source, at, min(_BLOCK, tensor.nbytes - at)) for at in range(0, tensor.nbytes, _BLOCK))
    return all(read(block).count(0) == block.size for block in blocks)


def not_rounded(pairs: Mapping[str, tuple[Tensor, Tensor]]) -> list[str]:
    """The names whose working copy, the second tensor, is not the master rounded. Ends and middle are compared."""
    differing, names = [], list(pairs)
    for first in range(0, len(names), _BATCH):
        batch = {name: (cast(pairs[name][0], pairs[name][1].dtype), pairs[name][1]) for name in names[first:][:_BATCH]}
        spots = {name: [*map(_spots, pair)] for name, pair in batch.items()}
        data, at = read(Chain(spot for pair in spots.values() for spot in pair)), 0
        for name, (one, other) in spots.items():
            rounded, working = batch[name]
            left, right = data[at : (at := at + one.size)], data[at : (at := at + other.size)]
            same_kind = (rounded.dtype, rounded.shape) == (working.dtype, working.shape)
            if not same_kind or (left != right and not _as_near(pairs[name][0], left, right, working.dtype)):
                differing.append(name)
    return differing


def _spots(tensor: Tensor) -> Chain:
    width = tensor.dtype.itemsize
    if tensor.numel <= 3 * _SPOT:
        return Chain([tensor.source])
    starts = (0, tensor.numel // 2, tensor.numel - _SPOT)
    return Chain(Slice(tensor.source, start * width, _SPOT * width) for start in starts)


def _as_near(master: Tensor, rounded: bytearray, working: bytearray, dtype: DType) -> bool:
    """Processors differ in the bits that they give a NaN, and in which way they round a tie."""
    import numpy as np

    if dtype not in PRECISIONS.values() or master.dtype not in PRECISIONS.values():
        return False
    count = (len(rounded) // dtype.itemsize,)
    samples = [
        Tensor(master.dtype, count, _spots(master)),
        *(Tensor(dtype, count, Raw(bytes(d))) for d in (rounded, working)),
    ]
    exact, ours, found = (np.frombuffer(read(cast(each, FP32).source), np.float32) for each in samples)
    with np.errstate(all="ignore"):
        tie = np.isfinite(ours) & (abs(found - exact) == abs(ours - exact))
    return bool(np.all((ours == found) | (np.isnan(ours) & np.isnan(found)) | tie))
