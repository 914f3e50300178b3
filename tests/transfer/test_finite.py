"""The search for NaN and infinity, against numpy's own, on each side of the size from which numpy is used."""

import numpy as np
import pytest

from shardwright.tensors import DTYPES
from shardwright.transfer.finite import all_finite


@pytest.mark.parametrize("name", ["float16", "float32", "float64"])
@pytest.mark.parametrize("count", [5, 400_000])
def test_only_nan_and_infinity_are_found(name, count):
    most = np.finfo(name).max
    for value in (0, most, -most, np.inf, -np.inf, np.nan, -np.nan):
        numbers = np.ones(count, name)
        numbers[-2] = value
        data = numbers.data.cast("B")
        assert all_finite(data, DTYPES[name]) == np.isfinite(value)
        assert all_finite(data, DTYPES[name], masks=True) == (np.isfinite(value) or value == -np.inf)
