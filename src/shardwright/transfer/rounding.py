"""The vector arithmetic behind casts."""

from __future__ import annotations

import threading

import numpy as np
from numpy.typing import NDArray

from shardwright.tensors import BF16, FP32, DType
from shardwright.transfer.reader import huge_buffer

_BLOCK = 256 << 10  # elements at a time: more fall out of the processor's cache, fewer make threads queue for the GIL


class _PerThread(threading.local):
    """Kept between calls, since fresh memory costs a page fault for each page."""

    def __init__(self) -> None:
        self.work = np.frombuffer(huge_buffer(2 * 4 * _BLOCK), np.uint32).reshape(2, _BLOCK)


_mine = _PerThread()


def convert(data: memoryview, old: DType, out: memoryview, new: DType) -> bool:
    """Fill `out` with `data`, rounded to nearest, ties to even. True if a finite number overflowed fp16."""
    source = np.frombuffer(data, old.numpy or "<u2")
    target = np.frombuffer(out, new.numpy or "<u2")
    work = _mine.work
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
