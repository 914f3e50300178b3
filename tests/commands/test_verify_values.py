"""The shortcuts of the value scan let through nothing that torch would call wrong."""

import math

import pytest
import torch

from shardwright.runs.validation.values import _non_finite, _plainly_rounded
from shardwright.tensors import BF16, DTYPES, FP16, FP32


def data(tensor):
    return memoryview(tensor.view(torch.uint8).numpy())


def plainly_rounded(masters, copies):
    return _plainly_rounded(data(masters), data(copies), memoryview(bytearray(b"\xff" * 64)))


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32, DTYPES["float64"]], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("others", [[], [0.0, 1.99], [-1.99], [-3.0, 0.5], [6e4, -6e4]])
@pytest.mark.parametrize("value", [1.0, -2.0, math.inf, -math.inf, math.nan, -math.nan])
def test_nan_and_infinity_are_counted_among_small_and_large_numbers(dtype, others, value):
    numbers = torch.tensor([*others, value], dtype=getattr(torch, dtype.name))
    assert _non_finite(data(numbers), dtype) == (not math.isfinite(value))
    assert _non_finite(data(numbers), dtype, nan_only=True) == math.isnan(value)


@pytest.mark.parametrize("scale", [0.02, 100])
@pytest.mark.parametrize("count", [1, 2, 3, 16])
def test_any_bit_of_any_copy_counts(scale, count):
    masters = torch.randn(count, generator=torch.Generator().manual_seed(count)) * scale
    assert plainly_rounded(masters, masters.bfloat16())
    for index in range(count):
        for bit in (*(1 << place for place in range(15)), -1 << 15):
            copies = masters.bfloat16()
            copies.view(torch.int16)[index] ^= bit
            assert not plainly_rounded(masters, copies)


@pytest.mark.parametrize(
    ("master", "copy"),
    [(0x7FFFFFFF, -0.0), (-1, 0.0), (0x7F7FFFFF, math.inf)],
    ids=["NaN that carries into the sign", "NaN that carries out", "overflow"],
)
def test_bits_that_lie_close_do_not_hide_nan_or_infinity(master, copy):
    assert not plainly_rounded(torch.tensor([master], dtype=torch.int32), torch.tensor([copy], dtype=torch.bfloat16))
