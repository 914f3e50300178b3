"""Plans that end in torch tensors."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from shardwright.serialization import pickler
from shardwright.serialization.pickled_tensors import storage_dtype
from shardwright.storage.sinks import MemorySink
from shardwright.tensors import UINT8, Tensor
from shardwright.transfer.executor import CopyItem
from shardwright.transfer.sources import Slice
from shardwright.transfer.tensor_sink import TensorSink


class LoadPlan:
    """Collects moves. No tensor changes, and no bulk data is read, until the caller runs `items`."""

    def __init__(self) -> None:
        self.items: list[CopyItem] = []

    def into(self, target: Any, saved: Tensor, start: int = 0) -> None:
        """Fill `target`, of any dtype and on any device, with the saved elements from `start` on."""
        if not target.numel():
            return
        width, target = saved.dtype.itemsize, target.detach()
        source = Slice(saved.source, start * width, target.numel() * width)
        if target.device.type == "cpu" and target.is_contiguous() and target.dtype == getattr(torch, saved.dtype.name):
            self.items.append(CopyItem(source, MemorySink(memoryview(target.view(-1).view(torch.uint8).numpy()))))
        else:
            self.items.append(CopyItem(source, TensorSink(target, saved)))

    def revive(self, value: Any) -> Callable[[], Any]:
        """Makes real objects of an inert value, as `torch.load` would. Call the result once the plan has run."""
        data, storages = pickler.dumps(value)
        loaded = []
        for storage in storages:
            source = storage.open()
            memory = torch.empty(source.size, dtype=torch.uint8, device="cpu")
            self.into(memory, Tensor(UINT8, (source.size,), source))
            dtype = getattr(torch, (storage_dtype(storage.kind) or UINT8).name)
            loaded.append(torch.TypedStorage(wrap_storage=memory.untyped_storage(), dtype=dtype, _internal=True))

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, saved: Any) -> Any:
                return loaded[int(saved[2])]

        def finish() -> Any:
            try:
                return Unpickler(io.BytesIO(data)).load()
            finally:
                loaded.clear()  # the class is freed only by the garbage collector

        return finish
