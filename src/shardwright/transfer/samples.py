"""Tells by a few kilobytes which tensors go together, where the files' names leave a choice."""

from __future__ import annotations

from shardwright.tensors import Tensor
from shardwright.transfer.casts import cast
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Slice

_SAMPLE = 4096  # bytes that nearly always tell two weights apart


def sample(tensor: Tensor, *, end: bool = False) -> bytes:
    size = min(tensor.nbytes, _SAMPLE)
    return bytes(read(Slice(tensor.source, tensor.nbytes - size if end else 0, size)))


def rounds_to(master: Tensor, working: Tensor) -> bool:
    """After each step the working weights are the masters, rounded. Both ends are compared."""
    rounded = cast(master, working.dtype)
    if (rounded.dtype, rounded.shape) != (working.dtype, working.shape):
        return False
    return all(sample(rounded, end=end) == sample(working, end=end) for end in (False, True))
