"""A sink that ends in a torch tensor. torch is imported only once it is used."""

from __future__ import annotations

from typing import Any

from shardwright.storage.sinks import Sink
from shardwright.tensors import Tensor


class TensorSink(Sink):
    """Copies each window into a tensor of any dtype, on any device."""

    def __init__(self, target: Any, saved: Tensor) -> None:
        self._target, self._dtype = target.detach(), saved.dtype

    def open(self, size: int) -> None:
        self._flat = self._target.contiguous().view(-1)  # a copy only for such layouts as channels_last

    def write(self, offset: int, data: memoryview) -> None:
        import torch

        values = torch.frombuffer(data, dtype=getattr(torch, self._dtype.name))
        start = offset // self._dtype.itemsize
        with torch.inference_mode(self._flat.is_inference()):
            self._flat[start : start + len(values)].copy_(values)

    def close(self) -> None:
        import torch

        if not self._target.is_contiguous():
            with torch.inference_mode(self._target.is_inference()):
                self._target.copy_(self._flat.view(self._target.shape))
        del self._flat
