"""However a scan is cut into moves and among processes, each element is looked at once, beside its counterpart."""

import numpy as np
import pytest

from shardwright.tensors import BF16, FP32, Tensor
from shardwright.transfer.executor import WINDOW, run
from shardwright.transfer.scanning import Watched, watching
from shardwright.transfer.sources import Raw

LARGE = WINDOW // 4


@pytest.mark.parametrize("ranks", [1, 2, 7])
@pytest.mark.parametrize("counts", [[0], [1, 2], [LARGE], [3, LARGE + 1, 0, 5, 9, 2 * LARGE - 1, LARGE, 1]], ids=str)
def test_each_element_is_seen_once(counts, ranks):
    numbers = np.arange(sum(counts), dtype=np.uint32)
    seen = []

    def look(wide, narrow):
        seen.append(np.frombuffer(wide, np.uint32).copy())
        assert np.array_equal(np.frombuffer(narrow, np.uint16), seen[-1].astype(np.uint16))

    def tensor(dtype, values):
        return Tensor(dtype=dtype, shape=values.shape, source=Raw(values.tobytes()))

    parts = np.split(numbers, np.cumsum(counts)[:-1])
    sources = [Watched([tensor(FP32, part), tensor(BF16, part.astype(np.uint16))], look) for part in parts]
    for rank in range(ranks):
        run(watching(sources, rank, ranks))
    assert np.array_equal(np.sort(np.concatenate([numbers[:0], *seen])), numbers)
