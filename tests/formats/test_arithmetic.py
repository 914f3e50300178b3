"""The partition arithmetic for 1 to 200 ranks, against the same thing done naively with whole arrays."""

import math
import zlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardwright.checksums import PartialCrc
from shardwright.formats.deepspeed.flat import FlatGroup, round_robin, undo_round_robin
from shardwright.formats.deepspeed.zero3 import SubGroup, sub_groups
from shardwright.tensors import FP32, Tensor
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Raw, Slice

worlds = st.integers(1, 200)
models = st.lists(st.lists(st.integers(0, 23), max_size=3).map(tuple), min_size=1, max_size=8).map(
    lambda shapes: {f"p{index}": shape for index, shape in enumerate(shapes)}
)


def values(shapes):
    random = np.random.default_rng(0)
    return {name: random.random(math.prod(shape), np.float32) + 1 for name, shape in shapes.items()}


def tensor(array):
    return Tensor(FP32, array.shape, Raw(array.tobytes()))


def padded(array, multiple, filler):
    return np.concatenate([array, np.full(-len(array) % multiple, filler, np.float32)])


def assert_gives_back(found, shapes, data):
    for name, array in values(shapes).items():
        assert found[name].shape == shapes[name]
        assert read(found[name].source) == array.tobytes()
        start = data.draw(st.integers(0, len(array)))
        stop = data.draw(st.integers(start, len(array)))
        assert read(Slice(found[name].source, 4 * start, 4 * (stop - start))) == array[start:stop].tobytes()


@given(models, worlds, st.sampled_from([1, 2]), st.booleans(), st.data())
def test_flat_partitions(shapes, world, alignment, cut, data):
    arrays = values(shapes)
    gaps = data.draw(st.lists(st.integers(0, 7), min_size=len(shapes), max_size=len(shapes)))
    whole = np.concatenate(
        [np.append(array, np.zeros(gap, np.float32)) for array, gap in zip(arrays.values(), gaps, strict=True)]
    )
    parts = np.split(padded(whole, alignment * world, np.nan), world)
    parts = [part[~np.isnan(part)] for part in parts] if cut else parts

    group = FlatGroup(shapes, world, gaps, alignment)
    assert all(group.fits(rank, len(part)) for rank, part in enumerate(parts))
    assert not group.fits(0, len(padded(whole, alignment * world, 0)) // world + 1)
    assert_gives_back(group.split([tensor(part) for part in parts]), shapes, data)
    joined = group.join({name: Raw(array.tobytes()) for name, array in arrays.items()}, 4)
    assert read(joined) == padded(whole, alignment * world, 0).tobytes()


@given(models, worlds, st.data())
def test_zero3_pieces(shapes, world, data):
    arrays = values(shapes)

    def buffer(rank, filler):
        return np.concatenate([np.split(padded(array, world, filler), world)[rank] for array in arrays.values()])

    group = SubGroup(shapes, world)
    assert group.partition == len(buffer(0, 0))
    assert_gives_back(group.split([tensor(buffer(rank, np.nan)) for rank in range(world)]), shapes, data)
    rank = data.draw(st.integers(0, world - 1))
    joined = group.join({name: Raw(array.tobytes()) for name, array in arrays.items()}, 4, rank)
    assert read(joined) == buffer(rank, 0).tobytes()


@given(models, worlds, st.integers(1, 300))
def test_sub_groups_close_as_soon_as_they_are_full(shapes, world, size):
    groups = sub_groups(shapes, world, size)
    assert [name for group in groups for name in group.shapes] == list(shapes)
    for group in groups[:-1]:
        last = math.ceil(math.prod(list(group.shapes.values())[-1]) / world)
        assert group.partition - last < size <= group.partition


@given(st.integers(0, 500), worlds)
def test_round_robin(count, world):
    order = round_robin(range(count), world)
    assert order == sorted(range(count), key=lambda index: (index % world, index))
    assert undo_round_robin(order, world) == list(range(count))


@given(st.binary(min_size=1, max_size=300), st.data())
def test_a_checksum_adds_up_from_overlapping_pieces_in_any_order(whole, data):
    running, seen = PartialCrc(len(whole)), set()
    spans = st.tuples(st.integers(0, len(whole)), st.integers(0, len(whole))).map(sorted)
    for start, stop in data.draw(st.lists(spans, max_size=12)):
        running.add(start, memoryview(whole)[start:stop])
        seen |= set(range(start, stop))
        assert running.covered == len(seen)
    for start, stop in running.gaps(0, len(whole)):
        assert not seen & set(range(start, stop))
        running.add(start, memoryview(whole)[start:stop])
    assert running.complete
    assert running.crc == zlib.crc32(whole)
