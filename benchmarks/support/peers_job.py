"""Times transfers from rank 0 to rank 1. Under torchrun: ``-m benchmarks.support.peers_job BYTES REPEATS``."""

import json
import os
import sys
from pathlib import Path

import numpy
import torch
import torch.distributed as dist

from benchmarks.support.resume_timing import timed
from shardwright.checksums import crc32
from shardwright.cluster.link import linked, pull
from shardwright.distributed import job
from shardwright.storage.paths import LocalPath
from shardwright.storage.sinks import MemorySink
from shardwright.transfer.executor import CopyItem
from shardwright.transfer.sources import Stored
from shardwright.transfer.verifier import Record

PLAIN = 256 << 20


def main(size: int, repeats: int) -> None:
    dist.init_process_group("gloo")
    sender, channel = dist.get_rank() == 0, job.current().channel()
    data = numpy.resize(numpy.random.default_rng(0).integers(256, size=1_000_003, dtype=numpy.uint8), size)
    crc = crc32(data)
    if sender:
        with Path("shard").open("wb") as file:
            file.write(data.data)
            os.fsync(file.fileno())

    def plain() -> None:
        for message in torch.from_numpy(data).split(PLAIN):
            dist.send(message, 1) if sender else dist.recv(message, 0)

    def ours() -> None:
        with linked(job.current(), channel, {"shard": LocalPath("shard")}) as link:
            source = Stored(Record(link.place(0, "shard", size, checksummed=True), 0, size, crc, "data"))
            channel.together(lambda: sender or pull([CopyItem(source, MemorySink(data.data))]), "reading")

    transfers = {"`dist.send`, 256 MiB at a time": plain, "read from a peer": ours}
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in transfers}
    for _ in range(repeats):
        for name, transfer in transfers.items():
            if not sender:
                data[:] = 0
            samples[name].append(timed(transfer))
            if crc32(data) != crc:
                raise RuntimeError(f"{name} gave other bytes")
    if sender:
        Path("samples.json").write_text(json.dumps(samples))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
