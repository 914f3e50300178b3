"""Host memory that holds a background save's copy of the state, kept from one save to the next."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped, unused-ignore]
import torch

from shardwright.storage.sinks import MemorySink
from shardwright.tensors import Source
from shardwright.training.saving.snapshot import TensorBytes
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.sources import Chain, Slice

#: A power of two, because torch rounds each pinned allocation up to one.
PINNED_BLOCK = 64 << 20
#: Untouched pages take no memory.
BLOCK = 1 << 30
_PIECE = 256 << 20  # the least to cut off, because the C library bypasses the caches only for large copies
_THREADS = 2  # so that a rank with less to copy leaves its core to one with more
_ALIGNMENT = 64
_SHARE = 0.8  # of the free memory; the rest is for the page cache and for training's own growth


class Buffers:
    """Blocks that are filled end to end, and grow only when a save is larger than any before."""

    def __init__(self) -> None:
        self._blocks: list[Any] = []
        self._used = 0
        self._held = 0  # the most that was ever used
        self._limit = 0

    def reset(self, ranks_on_node: int) -> None:
        """Start a save. The last one must be finished."""
        self._used = 0
        self._limit = self._held + int(_SHARE * available_memory() / ranks_on_node)

    def copy(self, tensors: Sequence[Any]) -> list[Source] | None:
        """Copies of flat uint8 tensors, complete on return. None if host memory is too short."""
        needed = self._used + sum(tensor.numel() + -tensor.numel() % _ALIGNMENT for tensor in tensors)
        cuda = next((tensor.device for tensor in tensors if tensor.device.type == "cuda"), None)
        # The first file may have no device tensor, as at stage 3, and the next must not find the blocks unpinned.
        if needed > self._limit or not self._grow(needed, pinned=torch.cuda.is_initialized()):
            return None
        self._held = max(self._held, needed)
        plan: list[CopyItem] = []
        with self._side_stream(cuda):
            copies = [self._copy(tensor, plan, queue=tensor.device == cuda) for tensor in tensors]
            run(plan, threads=_THREADS, window=2 * _PIECE)
        return copies

    def _grow(self, size: int, *, pinned: bool) -> bool:
        had = len(self._blocks)
        try:
            while sum(map(len, self._blocks)) < size:
                block = len(self._blocks[0]) if self._blocks else PINNED_BLOCK if pinned else BLOCK
                with torch.inference_mode(False):  # else a save from an evaluation would leave them read-only
                    self._blocks.append(_block(block, pinned=pinned))
        except (OSError, RuntimeError, MemoryError):
            del self._blocks[had:]
            return False
        return True

    @contextlib.contextmanager
    def _side_stream(self, device: Any) -> Iterator[None]:
        """Device copies queue here and overlap the copies of whatever is offloaded to the host."""
        if device is None:
            yield
            return
        stream = torch.cuda.Stream(device)  # from torch's pool
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            stream.synchronize()

    def _copy(self, tensor: Any, plan: list[CopyItem], *, queue: bool) -> Source:
        """What torch would copy on one core is left to `plan`.

        Only a tensor on the side stream's own device may `queue`: nothing waits for another device's streams.
        """
        pieces: list[Source] = []
        done, size = 0, tensor.numel()
        planned = tensor.device.type == "cpu" and torch.get_num_threads() == 1
        while done < size:
            index, start = divmod(self._used, len(self._blocks[0]))
            target = self._blocks[index][start : start + size - done]
            if planned and target.numel() >= 2 * _PIECE:
                target = target[:_PIECE]
            count = target.numel()
            if planned:
                plan.append(CopyItem(Slice(TensorBytes(tensor), done, count), MemorySink(memoryview(target.numpy()))))
            else:
                target.copy_(tensor[done : done + count], non_blocking=queue)
            pieces.append(TensorBytes(target))
            done, self._used = done + count, self._used + count
        self._used += -self._used % _ALIGNMENT
        return Chain(pieces)


def _block(size: int, *, pinned: bool) -> Any:
    if pinned:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages shorten the first copy. Left out of forks, the block is not copied again after a data loader starts.
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    return torch.frombuffer(memory, dtype=torch.uint8)


def available_memory(proc: Path = Path("/proc/self/cgroup"), groups: Path = Path("/sys/fs/cgroup")) -> int:
    """What this machine has free, or less where SLURM or a container sets a limit."""
    free = [int(psutil.virtual_memory().available)]
    with contextlib.suppress(OSError):
        for line in proc.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                inside = Path(path.lstrip("/"))
                top = groups / "memory" if controllers else groups
                free += _room_in([top / folder for folder in (inside, *inside.parents)], first=bool(controllers))
    return max(min(free), 0)


def _room_in(folders: list[Path], *, first: bool) -> Iterator[int]:
    """What each control group has left, counting its page cache as free. `first` means cgroup version 1."""
    limit, usage = ("limit_in_bytes", "usage_in_bytes") if first else ("max", "current")
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
            room = int((folder / f"memory.{limit}").read_text()) - int((folder / f"memory.{usage}").read_text())
            figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cache = (figures.get(f"{'total_' * first}{kind}_file", 0) for kind in ("active", "inactive"))
            yield room + sum(map(int, cache))
