"""What `torch.save` would write for an object, as a pickle and the raw bytes of each storage."""

from __future__ import annotations

import ctypes
import functools
import io
import pickle
from typing import Any

import torch

from shardwright.tensors import Source
from shardwright.transfer.reader import Reader

_STORAGES = torch.storage.TypedStorage, torch.UntypedStorage


class TensorBytes(Source):
    """A flat uint8 tensor on any device. Copying from it releases the GIL, which slicing a memoryview would not."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.size = tensor, tensor.numel()

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        if not out:
            return
        if self.tensor.device.type == "cpu":
            ctypes.memmove(ctypes.addressof(ctypes.c_char.from_buffer(out)), self.tensor.data_ptr() + start, len(out))
        else:
            torch.frombuffer(out, dtype=torch.uint8).copy_(self.tensor[start : start + len(out)])


def take_apart(value: Any) -> tuple[bytes, list[Any]]:
    """The pickle, which fixes all but the tensors' contents, and each storage as a live uint8 tensor.

    Tensors that share a storage, as ZeRO's flat buffers and tied weights do, still share it in the file.
    """
    stream = io.BytesIO()
    pickler = _StoragePickler(stream)
    pickler.dump(value)
    for device in {storage.device for storage in pickler.storages if storage.device.type not in ("cpu", "meta")}:
        getattr(torch, device.type).synchronize(device)  # ZeRO works on several streams
    return stream.getvalue(), pickler.storages


@functools.cache
def _no_bytes(device: Any) -> Any:
    """At stage 3, the module's tensors are all empty."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=device)


class _StoragePickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=2)
        self.storages: list[Any] = []
        self._seen: dict[int, tuple[str, Any]] = {}

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _STORAGES):  # it is asked of every object
            return None
        if isinstance(value, torch.UntypedStorage):
            raw, kind, count = value, torch.UntypedStorage, value.nbytes()
        else:
            # TypedStorage's public methods all warn that the class is deprecated, yet tensors pickle as one.
            raw, kind, count = value._untyped_storage, getattr(torch, value._pickle_storage_type()), value._size()
        if raw._cdata not in self._seen:
            self._seen[raw._cdata] = str(len(self.storages)), kind
            self.storages.append(_no_bytes(raw.device).new_empty(0).set_(raw) if count else _no_bytes(raw.device))
        key, first_kind = self._seen[raw._cdata]
        if kind is not first_kind and count:
            raise ValueError("two tensors view the same memory as different types, which torch.save cannot store")
        return "storage", kind, key, torch.serialization.location_tag(raw), count
