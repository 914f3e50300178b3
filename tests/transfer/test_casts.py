"""Casts equal torch's for every number."""

import itertools

import numpy as np
import pytest
import torch

from shardwright.tensors import BF16, FP16, FP32, Tensor
from shardwright.transfer import rounding
from shardwright.transfer.casts import cast
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Raw


@pytest.fixture(autouse=True, params=["numpy", "numkong"])
def kernel(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(rounding, "_kernel_is_exact", lambda _: False)
    else:
        pytest.importorskip("numkong")


def patterns(dtype):
    """All 16-bit numbers; for fp32, every sign, exponent and leading mantissa with the tails that decide rounding."""
    high = np.arange(1 << 16, dtype=np.uint32)
    if dtype != FP32:
        return high.astype(np.uint16)
    tails = [(tie << 12) + step & 0xFFFF for tie in range(16) for step in (-1, 0, 1)]
    return (high[:, None] << 16 | np.array(tails, np.uint32)).ravel()


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations([FP32, BF16, FP16], 2)), ids=lambda d: d.name)
@pytest.mark.parametrize("ordinary", [False, True], ids=["all", "ordinary"])
def test_equal_to_torch(old, new, ordinary):
    numbers = torch.frombuffer(bytearray(patterns(old).tobytes()), dtype=getattr(torch, old.name))
    if ordinary:  # with no NaN or overflow beside them, as in real weights
        numbers = numbers[numbers.abs() < 6e4]
    source = cast(Tensor(old, (len(numbers),), Raw(numbers.view(torch.uint8).numpy().tobytes())), new).source
    found = torch.frombuffer(read(source), dtype=getattr(torch, new.name))
    expected, nan = numbers.to(found.dtype), numbers.isnan()
    assert found.isnan().equal(nan)
    assert found[~nan].view(torch.uint8).equal(expected[~nan].view(torch.uint8))
    assert source.overflowed == (new == FP16 and not ordinary)


@pytest.mark.parametrize("values", [[-1.5], [1.5], [-1.5, 0.25], [0.25, -0.0], [-3.0, 1e-7, -1e-7]])
def test_the_last_number_keeps_its_sign_in_fp16(values):
    numbers = torch.tensor(values)
    source = cast(Tensor(FP32, (len(numbers),), Raw(numbers.numpy().tobytes())), FP16).source
    assert read(source) == numbers.half().numpy().tobytes()
