"""A thousand ranks make millions of tiny pieces and empty records. They cost few reads, and are still checked."""

import random
import zipfile
import zlib

import pytest
import torch

from shardwright.errors import DamagedError
from shardwright.serialization.torch_reader import Outliner
from shardwright.storage.paths import LocalPath
from shardwright.storage.sinks import MemorySink
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.sources import Chain, Slice, Stored
from shardwright.transfer.verifier import Record

TENSORS, RANKS, PIECE = 300, 30, 300
DATA = random.Random(0).randbytes(TENSORS * RANKS * PIECE)


class Counted(LocalPath):
    reads = 0

    def read_into(self, offset, out):
        self.reads += 1
        super().read_into(offset, out)


def deal(path, stored):
    """Each rank's pieces, as ZeRO-3 cuts them, and the number of reads that they took."""
    path.write_bytes(b"header" + stored)
    place = Counted(path)
    source = Stored(Record(place, len(b"header"), len(DATA), zlib.crc32(DATA), "data/0"))
    starts = [range(rank * PIECE, len(DATA), RANKS * PIECE) for rank in range(RANKS)]
    outs = [bytearray(TENSORS * PIECE) for _ in starts]
    sources = [Chain(Slice(source, start, PIECE) for start in each) for each in starts]
    run([CopyItem(each, MemorySink(memoryview(out))) for each, out in zip(sources, outs, strict=True)], threads=1)
    assert outs == [b"".join(DATA[start : start + PIECE] for start in each) for each in starts]
    return place.reads


def test_tiny_pieces_share_reads(tmp_path):
    assert deal(tmp_path / "shard", DATA) < TENSORS * RANKS / 20


def test_tiny_pieces_are_checksummed(tmp_path):
    with pytest.raises(DamagedError, match="altered"):
        deal(tmp_path / "shard", DATA[:5000] + bytes([DATA[5000] ^ 1]) + DATA[5001:])


def test_files_with_one_pickle_keep_their_own_records_and_faults(tmp_path):
    for rank in range(2):
        placeholders = [torch.empty(0) for _ in range(100)]
        torch.save({"step": 3, "own": torch.full((5,), float(rank)), "module": placeholders}, tmp_path / f"{rank}.pt")
    with zipfile.ZipFile(tmp_path / "1.pt") as whole, zipfile.ZipFile(tmp_path / "2.pt", "w") as lacking:
        for name in set(whole.namelist()) - {"1/data/50"}:
            lacking.writestr(name, whole.read(name))
    parsed = []
    outliner = Outliner(lambda value: parsed.append(value) or value["step"])
    for rank in range(2):
        place = Counted(tmp_path / f"{rank}.pt")
        outline, step = outliner.read(place)
        stored = {record.name: record.crc for record in outline.records if record.name.startswith("data/")}
        assert (outline.saved_as, step) == (str(rank), 3)
        assert stored == {"data/0": zlib.crc32(torch.full((5,), float(rank)).numpy())}
        assert place.reads < 30
    with pytest.raises(DamagedError, match="zip directory"):
        outliner.read(LocalPath(tmp_path / "2.pt"))
    assert len(parsed) == 1
