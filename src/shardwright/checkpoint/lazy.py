"""A tensor that is read when it is asked for."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

from shardwright.errors import UnsupportedError
from shardwright.tensors import BF16, FP32, Shape, Tensor, row_major_strides
from shardwright.transfer.casts import cast
from shardwright.transfer.executor import read
from shardwright.transfer.ledger import Ledger
from shardwright.transfer.views import view

if TYPE_CHECKING:
    from numpy.typing import NDArray


class LazyTensor:
    """A tensor in a checkpoint. Indexing gives another LazyTensor, which reads only its own bytes.

    A stored record's checksum is checked once all of it has been read. A read that covers most of what is left of
    a record reads the rest too.
    """

    def __init__(self, tensor: Tensor, ledger: Ledger) -> None:
        self._tensor, self._ledger = tensor, ledger

    @property
    def shape(self) -> Shape:
        return self._tensor.shape

    @property
    def dtype(self) -> str:
        """As torch names it, such as "bfloat16"."""
        return self._tensor.dtype.name

    @property
    def nbytes(self) -> int:
        return self._tensor.nbytes

    def numpy(self) -> NDArray[Any]:
        """A new array. numpy has no bfloat16, so that comes as float32, which holds it exactly."""
        import numpy

        tensor = cast(self._tensor, FP32) if self._tensor.dtype == BF16 else self._tensor
        if tensor.dtype.numpy is None:
            raise UnsupportedError(f"numpy has no {self.dtype}", advice="Use .torch() instead.")
        return numpy.frombuffer(read(tensor.source, ledger=self._ledger), tensor.dtype.numpy).reshape(self.shape)

    def torch(self) -> Any:
        """A new `torch.Tensor` on the CPU, in the stored type."""
        import torch

        dtype = getattr(torch, self.dtype)
        if not self.nbytes:
            return torch.empty(self.shape, dtype=dtype)
        return torch.frombuffer(read(self._tensor.source, ledger=self._ledger), dtype=dtype).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __getitem__(self, key: Any) -> LazyTensor:
        """Integers, slices with a positive step, and `...`, as in torch."""
        keys = list(key) if isinstance(key, tuple) else [key]
        at = next((axis for axis, each in enumerate(keys) if each is Ellipsis), len(keys))
        del keys[at : at + 1]
        if len(keys) > len(self.shape):
            raise IndexError(f"too many indices for a tensor of shape {self.shape}")
        keys[at:at] = [slice(None)] * (len(self.shape) - len(keys))
        offset, shape, strides = 0, [], []
        for each, size, stride in zip(keys, self.shape, row_major_strides(self.shape), strict=True):
            if isinstance(each, slice):
                chosen = range(size)[each]
                if chosen.step < 0:
                    raise IndexError("a slice's step must be positive")
                shape.append(len(chosen))
                strides.append(chosen.step * stride)
                offset += chosen.start * stride
            else:
                offset += range(size)[operator.index(each)] * stride
        tensor = self._tensor
        return LazyTensor(view(tensor.source, tensor.dtype, offset, tuple(shape), tuple(strides)), self._ledger)

    def numel(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"LazyTensor(shape={self.shape}, dtype={self.dtype})"
