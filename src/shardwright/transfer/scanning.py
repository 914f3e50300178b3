"""Looks at tensors' values while the executor reads them, a window at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from shardwright.storage.sinks import Sink
from shardwright.tensors import Source, Tensor
from shardwright.transfer.executor import WINDOW, CopyItem
from shardwright.transfer.sources import Chain, Slice

if TYPE_CHECKING:
    from shardwright.transfer.reader import Reader


class Watched(Source):
    """Tensors of one shape, read side by side. `look` gets the same elements of each, on any thread.

    As a source it is the tensor with the widest elements, so the others never need more room than a window.
    """

    __slots__ = ("look", "tensors", "widest")

    def __init__(self, tensors: Sequence[Tensor], look: Callable[..., None]) -> None:
        self.tensors, self.look = tensors, look
        self.widest = max(tensors, key=lambda tensor: tensor.dtype.itemsize)
        self.size = self.widest.nbytes

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        width = self.widest.dtype.itemsize
        windows: list[memoryview] = []
        for tensor in self.tensors:
            itemsize = tensor.dtype.itemsize
            taken = any(window is out for window in windows)
            windows.append(out if tensor is self.widest and not taken else reader.scratch(len(out) // width * itemsize))
            tensor.source.fill(start // width * itemsize, windows[-1], reader)
        reader.then(lambda: self.look(*windows))


def watching(sources: Iterable[Watched], rank: int = 0, ranks: int = 1) -> list[CopyItem]:
    """A plan that keeps no bytes, or one process's part of it. No element is split.

    Small tensors share a window, and so their reads. A large one starts a window, so it is read in the fewest pieces.
    """
    by_width = defaultdict(list)
    for source in sources:
        by_width[source.widest.dtype.itemsize].append(source)
    plan = []
    for chain in map(Chain, by_width.values()):
        start, stop = (min(-(-chain.size * each // ranks // 64) * 64, chain.size) for each in (rank, rank + 1))
        large = (span for span in pairwise(chain.starts) if span[1] - span[0] >= WINDOW)
        cuts = sorted({start, stop, *(edge for span in large for edge in span if start < edge < stop)})
        plan += [CopyItem(Slice(chain, begin, end - begin), Sink()) for begin, end in pairwise(cuts)]
    return plan
