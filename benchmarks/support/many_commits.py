"""A save's commit by many ranks, which are threads, through a real ``TCPStore``. Nothing is written."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.distributed import TCPStore

from shardwright.checkpoint.manifest import CHUNK, FileEntry
from shardwright.distributed.channel import Channel
from shardwright.distributed.job import Disks
from shardwright.formats.deepspeed.files import model_file_name, optimizer_file_name
from shardwright.training.saving.committing import StagedSave, _RankFiles

#: The masters and moments of a 405B model.
SAVE = 12 * 405 * 10**9
#: Ranks share them, which bounds the answers that are in memory at once.
_CONNECTIONS = 16


@dataclass
class Cost:
    """`bytes` are those of the values, in both directions. `requests` leaves out the `polls` of ranks that wait."""

    bytes: int = 0
    requests: int = 0
    polls: int = 0
    seconds: float = 0


class _Counting:
    def __init__(self, store: Any, cost: Cost, lock: threading.Lock) -> None:
        self._store, self._cost, self._lock = store, cost, lock

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def request(*args: Any) -> Any:
            answer = getattr(self._store, name)(*args)
            values = (*args[1:], *(answer if isinstance(answer, list) else [answer]))
            with self._lock:
                self._cost.bytes += sum(len(value) for value in values if isinstance(value, bytes | str))
                self._cost.polls += name == "check"
                self._cost.requests += name != "check"
            return answer

        return request


class _Unwritten(StagedSave):
    def _write(self, *_: object) -> _RankFiles:
        rank, ranks = self.disks.rank, sum(map(len, self.disks.groups))
        sizes = {model_file_name(rank): 1 << 20, optimizer_file_name(rank, True): SAVE // ranks}
        entries = {
            f"tag/{name}": FileEntry(size, rank, f"{rank:08x}" * -(-size // CHUNK), 0) for name, size in sizes.items()
        }
        return _RankFiles(entries, {}, {})

    def _prepare(self, *_: object) -> None:
        pass

    _publish = _prepare


def commit(ranks: int, on_each_disk: int | None) -> Cost:
    """With None, the exchange of release 0.1, less the manifest that each rank then made of it."""
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    cost, lock = Cost(), threading.Lock()
    stores = [_Counting(TCPStore("127.0.0.1", server.port), cost, lock) for _ in range(_CONNECTIONS)]
    size = on_each_disk or ranks
    groups = tuple(tuple(range(ranks)[first : first + size]) for first in range(0, ranks, size))
    started: list[float] = []
    ready = threading.Barrier(ranks, lambda: started.append(time.perf_counter()))

    def one(rank: int) -> None:
        channel = Channel(stores[rank % _CONNECTIONS], rank, ranks, timeout=300)
        save = _Unwritten("0" * 32, 0, "engine", Path("run"), Path("staging"), Disks(groups, rank), steps={"tag": 1})
        ready.wait()
        if on_each_disk is None:
            channel.run(save._write, "saving")
            for step in (save._prepare, save._publish):
                channel.together(step, "saving")
        elif len(save.commit(channel, background=True)["tag"].files) != (2 * ranks if save.disks.is_leader else 2):
            raise RuntimeError(f"rank {rank} has the wrong files in its manifest")

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(one, range(ranks)))
    cost.seconds = time.perf_counter() - started[0]
    return cost
