"""The reader of a long `.metadata`, against torch's own classes and the standard unpickler."""

import pickle
import random
import tracemalloc

import pytest
import torch
from torch.distributed.checkpoint import metadata as m
from torch.distributed.checkpoint.filesystem import _StorageInfo

from shardwright.errors import DamagedError, UnsupportedError
from shardwright.formats.dcp import metadata as reading
from shardwright.formats.dcp.index import Span
from shardwright.storage.paths import LocalPath


def a_job(ranks, tensors, odd=0.0):
    """`odd` is the share of records that are not as a plain job's: with shared parts, other names or compression."""
    chance, described, stored = random.Random(ranks), {}, {}
    for number in range(tensors):
        key = f"model.layers.{number}.{'wéight' * 50 if chance.random() < odd else 'jjjj.weight'}"
        rows, rest = chance.choice([1, 106, 300, 70_000]), [chance.choice([3, 106, 4096])] * chance.randrange(6)
        starts = [torch.Size([rows * rank] + [0] * len(rest)) for rank in range(ranks)]
        boxes = [m.ChunkStorageMetadata(start, torch.Size([rows, *rest])) for start in starts]
        described[key] = m.TensorStorageMetadata(m.TensorProperties(), torch.Size([rows * ranks, *rest]), boxes)
    described["step"] = m.BytesStorageMetadata()
    for rank in range(ranks):
        name = f"__{rank}_0.distcp"
        for key, tensor in list(described.items())[:-1]:
            index = m.MetadataIndex(key.encode().decode(), list(tensor.chunks[rank].offsets), rank)
            if chance.random() < odd:
                object.__setattr__(index, "offset", tensor.chunks[rank].offsets)
                object.__setattr__(index, "fqn", key)
            place = (chance.getrandbits(chance.choice([7, 15, 31, 32, 39, 45])) for _ in range(2))
            stored[index] = _StorageInfo(name, *place, ["stream.zstd/1"] if chance.random() < odd else None)
    stored[m.MetadataIndex("step")] = _StorageInfo(name, 0, 5)
    return m.Metadata(described, None, stored)


def read(folder, data):
    (folder / ".metadata").write_bytes(data)
    return reading.read_metadata(LocalPath(folder))


@pytest.mark.parametrize(("protocol", "odd"), [(2, 0.1), (4, 0), (4, 0.1), (5, 0.01)])
def test_every_chunk_is_where_torch_has_it(protocol, odd, tmp_path):
    saved = a_job(150, 50, odd)
    found = read(tmp_path, pickle.dumps(saved, protocol))
    assert found.entries.pop(("step",)) == Span("__149_0.distcp", 0, 5)
    assert len(found.entries) == 50
    for entry in found.entries.values():
        tensor = saved.state_dict_metadata[entry.key]
        assert entry.layout.shape == tuple(tensor.size)
        for chunk, box, row in zip(tensor.chunks, entry.layout.boxes, entry.rows, strict=True):
            where = saved.storage_data[m.MetadataIndex(entry.key, chunk.offsets)]
            assert box == (tuple(chunk.offsets), tuple(chunk.sizes))
            span = Span(where.relative_path, where.offset, where.length, bool(where.transform_descriptors))
            assert found.index.span(entry.key, row) == span


def test_a_chunk_takes_few_operations_and_little_memory(tmp_path, monkeypatch):
    saved = a_job(100, 200)
    for where in saved.storage_data.values():
        where.offset, where.length = where.offset % 2**38, where.length % 2**30
    data, chunks = pickle.dumps(saved), 100 * 200
    monkeypatch.setattr(reading, "MAX_OPERATIONS", 4 * chunks)  # one by one, each takes about 70
    tracemalloc.start()
    try:
        read(tmp_path, data)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20  # as objects, each takes over 3 kB
    finally:
        tracemalloc.stop()


def test_one_that_is_cut_or_too_long_is_refused(tmp_path, monkeypatch):
    data = pickle.dumps(a_job(20, 40))
    for size in (1, 2, 7, 11, 500, 65_560, len(data) // 2, len(data) - 1):
        with pytest.raises(DamagedError, match="ends too soon"):
            read(tmp_path, data[:size])
    monkeypatch.setattr(reading, "MAX_BYTES", len(data) - 1)
    with pytest.raises(UnsupportedError, match="smaller job"):
        read(tmp_path, data)
