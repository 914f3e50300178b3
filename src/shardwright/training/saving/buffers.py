"""Host memory that holds a background save's copy of the state, kept from one save to the next."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Iterator, Sequence
from typing import Any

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
_AHEAD = 4 << 20  # allocated at a time ahead of the first save, which may have to wait for that much
_ALIGNMENT = 64


class Buffers:
    """Blocks that are filled end to end, and grow only when a save is larger than any before.

    Attributes:
        held: The bytes that take memory.
        used: Those that the present save has filled.
    """

    def __init__(self) -> None:
        self._blocks: list[Any] = []
        self.held = self.used = 0
        self._limit = 0
        self._preparing = False
        self._lock = threading.RLock()

    def prepare(self, size: int) -> None:
        """Start taking this much memory in a thread, so that the first save does not have to. A save ends that."""

        def allocate() -> None:
            while threading.main_thread().is_alive():
                with self._lock:
                    if not self._preparing or self.held >= size or not self._grow(self.held + 1):
                        return
                    index, start = divmod(self.held, len(self._blocks[0]))
                    fresh = self._blocks[index][start : start + min(_AHEAD, size - self.held)]
                    ctypes.memset(fresh.data_ptr(), 0, len(fresh))
                    self.held += len(fresh)

        self._preparing = True
        with contextlib.suppress(RuntimeError):  # no more threads
            threading.Thread(target=allocate, name="shardwright-allocate").start()

    def reset(self) -> None:
        """Start a save. The last one must be finished. `prepare` ends its last piece meanwhile, and `copy` waits."""
        self._preparing = False
        self.used, self._limit = 0, self.held

    def allow(self, more: int) -> None:
        """Let this save take so much beyond what is held."""
        self._limit = self.held + more

    def copy(self, tensors: Sequence[Any]) -> list[Source] | None:
        """Copies of flat uint8 tensors, complete on return. None if host memory is too short."""
        cuda = next((tensor.device for tensor in tensors if tensor.device.type == "cuda"), None)
        with self._lock:
            needed = self.used + sum(tensor.numel() + -tensor.numel() % _ALIGNMENT for tensor in tensors)
            if needed > self._limit or not self._grow(needed):
                return None
            self.held = max(self.held, needed)
            plan: list[CopyItem] = []
            with self._side_stream(cuda):
                copies = [self._copy(tensor, plan, queue=tensor.device == cuda) for tensor in tensors]
                run(plan, threads=_THREADS, window=2 * _PIECE)
        return copies

    def copy_end(self, tensors: Sequence[Any]) -> list[Source]:
        """As `copy`, for as much as fits of the tensors, counted from the last byte of the last."""
        with self._lock:
            room, ends = self._limit - self.used, []
            for tensor in reversed(tensors):
                count = min(tensor.numel(), max(room - room % _ALIGNMENT, 0))
                ends.append(tensor[tensor.numel() - count :])
                room -= count + -count % _ALIGNMENT
            return self.copy(ends[::-1]) or [Chain([]) for _ in tensors]

    def _grow(self, size: int) -> bool:
        # The first file may have no device tensor, as at stage 3, and the next must not find the blocks unpinned.
        had, pinned = len(self._blocks), torch.cuda.is_initialized()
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
        """Device copies queue here, and overlap training and the copies of whatever is offloaded to the host."""
        if device is None:
            yield
            return
        stream = torch.cuda.Stream(device)  # from torch's pool
        try:
            with on_stream(device, stream):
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
            index, start = divmod(self.used, len(self._blocks[0]))
            target = self._blocks[index][start : start + size - done]
            if planned and target.numel() >= 2 * _PIECE:
                target = target[:_PIECE]
            count = target.numel()
            if planned:
                plan.append(CopyItem(Slice(TensorBytes(tensor), done, count), MemorySink(memoryview(target.numpy()))))
            else:
                target.copy_(tensor[done : done + count], non_blocking=queue)
            pieces.append(TensorBytes(target))
            done, self.used = done + count, self.used + count
        self.used += -self.used % _ALIGNMENT
        return Chain(pieces)


@contextlib.contextmanager
def on_stream(device: Any, stream: Any) -> Iterator[None]:
    """The device is chosen first: a new thread is on GPU 0, and going back to a stream there would start a context."""
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield


def _block(size: int, *, pinned: bool) -> Any:
    if pinned:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages shorten the first copy. Left out of forks, the block is not copied again after a data loader starts.
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    return torch.frombuffer(memory, dtype=torch.uint8)
