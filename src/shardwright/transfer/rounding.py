"""The vector arithmetic behind casts."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from shardwright.tensors import BF16, FP16, FP32, DType
from shardwright.transfer.finite import all_small
from shardwright.transfer.reader import kept_buffer

_BLOCK = 256 << 10  # elements at a time: more fall out of the processor's cache, fewer make threads queue for the GIL
_FEW = 32 << 10  # elements that are not worth a buffer of the thread's own


def convert(data: memoryview, old: DType, out: memoryview, new: DType) -> bool:
    """Fill `out` with `data`, rounded to nearest, ties to even. True if a finite number overflowed fp16."""
    if old == FP32 and new in (BF16, FP16) and data and _kernel_is_exact(new):
        numbers = np.frombuffer(data, np.float32)
        if _are_ordinary(numbers, new):
            _round_by_kernel(numbers, out, new)
            return False
    return _convert_by_numpy(data, old, out, new)


def _are_ordinary(numbers: NDArray[np.float32], new: DType) -> bool:
    """Whether none is NaN, some of which the kernel turns into numbers, or too large for fp16."""
    if all_small(numbers.data, FP32):
        return True
    most = 65504 if new == FP16 else np.inf
    return bool(-most <= numbers.min() and numbers.max() <= most)


def _round_by_kernel(numbers: NDArray[np.float32], out: memoryview, new: DType) -> None:
    """One pass of the processor's vector instructions, where numpy takes from six to twelve."""
    import numkong

    name: Literal["bf16", "f16"] = "bf16" if new == BF16 else "f16"
    target = np.frombuffer(out, np.uint16)
    numkong.astype(numbers, name, out=numkong.from_pointer(target.ctypes.data, target.shape, name, owner=target))


@cache
def _kernel_is_exact(new: DType) -> bool:
    """numkong comes with the `fast` extra, and picks a kernel for the processor. Some processors flush
    subnormal numbers to zero, so the kernel is tried on each sign and exponent, with ties at each place."""
    if not find_spec("numkong"):
        return False
    places = [0, *(1 << place for place in range(12, 23)), *(3 << place for place in range(12, 22))]
    mantissas = np.array([(place + step) % (1 << 23) for place in places for step in (-1, 0, 1)], np.uint32)
    numbers = (np.arange(512, dtype=np.uint32)[:, None] << 23 | mantissas).ravel().view(np.float32)
    with np.errstate(invalid="ignore"):
        numbers = numbers[abs(numbers) <= (65504 if new == FP16 else np.inf)]
    expected, found = (memoryview(bytearray(2 * len(numbers))) for _ in range(2))
    _convert_by_numpy(numbers.data.cast("B"), FP32, expected, new)
    _round_by_kernel(numbers, found, new)
    return bytes(found) == bytes(expected)


def _convert_by_numpy(data: memoryview, old: DType, out: memoryview, new: DType) -> bool:
    source = np.frombuffer(data, old.numpy or "<u2")
    target = np.frombuffer(out, new.numpy or "<u2")
    count = min(len(source), _BLOCK)
    work = np.frombuffer(kept_buffer("rounding", 8 * count) if count > _FEW else bytearray(8 * count), np.uint32)
    work = work.reshape(2, count)
    overflows: list[object] = []
    with np.errstate(all="ignore", over="call", call=lambda *what: overflows.append(what)):
        for start in range(0, len(source), _BLOCK):
            block, result = source[start : start + _BLOCK], target[start : start + _BLOCK]
            if old == BF16:
                wide = result.view(np.uint32) if new == FP32 else np.empty(len(block), np.uint32)
                block = np.left_shift(block, 16, out=wide, dtype=np.uint32).view(np.float32)
                if new == FP32:
                    continue
            if new == BF16:
                _round_to_bf16(block.astype(np.float32, copy=False), result, work[0, : len(block)])
            elif new == FP32 or not _round_to_fp16(block, result.view(np.uint16), work[:, : len(block)]):
                np.copyto(result, block, casting="same_kind")
    return bool(overflows)


def _round_to_bf16(numbers: NDArray[np.float32], out: NDArray[np.uint16], work: NDArray[np.uint32]) -> None:
    bits = numbers.view(np.uint32)
    np.right_shift(bits, 16, out=work)
    work &= 1
    work += bits
    work += 0x7FFF
    work >>= 16
    np.copyto(out, work, casting="unsafe")
    if np.isnan(numbers.max()):  # the carry can turn a NaN into zero or infinity
        out[np.isnan(numbers)] = 0x7FC0


def _round_to_fp16(numbers: NDArray[np.float32], out: NDArray[np.uint16], work: NDArray[np.uint32]) -> bool:
    """numpy's own cast takes one number at a time. False, with nothing done, if any is NaN or too large.

    Adding 2**13 times a number's own power of two makes the processor round it to fp16's ten places, and leaves
    that mantissa, with its leading 1, in the sum's low bits. The addend's low bits bring fp16's exponent along.
    Below 2**-14 the spacing of fp16 stays the same.
    """
    magnitude, addend = work
    np.bitwise_and(numbers.view(np.uint32), 0x7FFFFFFF, out=magnitude)
    if magnitude.max() >= 0x477FF000:  # 65520, from where numbers round to infinity
        return False
    np.right_shift(magnitude, 23, out=addend)
    addend.clip(np.uint32(113), np.uint32(255), out=addend)
    addend *= (1 << 23) + (1 << 10)  # the exponent, where fp32 has it and where fp16 has it
    addend += (13 << 23) + (-113 << 10) % (1 << 16)
    total = magnitude.view(np.float32)
    total += addend.view(np.float32)
    np.copyto(out, magnitude, casting="unsafe")
    # From two bytes on, the low half of each word is the high half of a number. The last number has no such word.
    halves, sign = numbers.view(np.uint16), addend.view(np.uint16)[: len(out)]
    np.copyto(sign[:-1], halves[1:-1].view(np.uint32), casting="unsafe")
    sign[-1] = halves[-1]
    sign &= 0x8000
    out |= sign
    return True
