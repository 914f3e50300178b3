"""`open_checkpoint` and what it returns."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from shardwright.checkpoint.names import own_names
from shardwright.errors import MissingWeightsError, UnsupportedError
from shardwright.runs.opening import Opened, open_save
from shardwright.tensors import BF16, FP32, Shape, Tensor, row_major_strides
from shardwright.transfer.casts import cast
from shardwright.transfer.executor import read
from shardwright.transfer.verifier import ChecksumVerifier
from shardwright.transfer.views import view

T = TypeVar("T")


class Checkpoint:
    """One save, with no tensor read yet and no file held open.

    Attributes:
        path: The folder that holds the shards.
        tag: That folder's name.
        stage: The ZeRO stage, 0 to 3. None for a format that has none.
        world_size: The number of data-parallel ranks that saved it. None if the files suit any.
        step: DeepSpeed's `global_steps`.
        weights: The model's state dict. Trained parameters are their masters; the rest keep their stored types.
        optimizer_state: For each trained parameter, each state that has a value for each element.
        tied: Each alias in `weights`, and the name that owns its tensor.
        missing: Names that the files mention and hold no data for.
        frozen_saved: False if frozen parameters were left out, names and all. None if the files cannot tell.
        rounded_to: The type to which `prune --thin` rounded the weights, if it did. They are not the masters then.
    """

    def __init__(self, opened: Opened) -> None:
        contents, verifier = opened.state, ChecksumVerifier()
        weights, trained, names = contents.weights, contents.optimizer, own_names(contents)
        self.path = str(opened.save.folder)
        self.tag = opened.save.tag
        self.stage = contents.partitioning.stage
        self.world_size = contents.partitioning.world_size
        self.step = contents.step
        self.tied: Mapping[str, str] = {names[alias]: names[owner] for alias, owner in weights.tied.items()}
        self.missing = tuple(names[name] for name in weights.missing)
        self.frozen_saved = weights.frozen_saved
        self.rounded_to = weights.rounded_to
        self.weights: Mapping[str, LazyTensor] = _Explained(
            {names[name]: LazyTensor(tensor, verifier) for name, tensor in weights.tensors.items()},
            dict.fromkeys(self.missing, "it was never saved"),
            self.path,
        )
        self.optimizer_state: Mapping[str, Mapping[str, LazyTensor]] = _Explained(
            {
                names[name]: {key: LazyTensor(tensor, verifier) for key, tensor in state.items()}
                for name, state in trained.state.items()
            },
            dict.fromkeys(self.weights, trained.state_problem) if trained.state_problem else {},
            self.path,
        )

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r}, stage={self.stage}, world_size={self.world_size}, step={self.step})"


def open_checkpoint(
    path: str | os.PathLike[str], *, tag: str | None = None, also: Sequence[str | os.PathLike[str]] = ()
) -> Checkpoint:
    """Open a run folder, a checkpoint folder, a tag folder or a shard. Needs neither torch nor DeepSpeed.

    The save is the one named by `tag`, else by `latest`, else the newest. `also` are folders with more of its shards.
    """
    return Checkpoint(open_save(path, tag, also=also, thinned=True))


class _NotThereError(MissingWeightsError, KeyError):
    pass


class _Explained(dict[str, T]):
    """A dict that says why a name is absent, where that is known."""

    def __init__(self, values: dict[str, T], reasons: Mapping[str, str], path: str) -> None:
        super().__init__(values)
        self._reasons, self._path = reasons, path

    def __missing__(self, name: str) -> T:
        if name in self._reasons:
            raise _NotThereError(f"has nothing for {name}: {self._reasons[name]}", file=self._path)
        raise KeyError(name)


if TYPE_CHECKING:
    from numpy.typing import NDArray


class LazyTensor:
    """A tensor in a checkpoint. Indexing gives another LazyTensor, which reads only its own bytes.

    A stored record's checksum is checked once all of it has been read. A read that covers most of what is left of
    a record reads the rest too.
    """

    def __init__(self, tensor: Tensor, verifier: ChecksumVerifier) -> None:
        self._tensor, self._verifier = tensor, verifier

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
        return numpy.frombuffer(read(tensor.source, verifier=self._verifier), tensor.dtype.numpy).reshape(self.shape)

    def torch(self) -> Any:
        """A new `torch.Tensor` on the CPU, in the stored type."""
        import torch

        dtype = getattr(torch, self.dtype)
        if not self.nbytes:
            return torch.empty(self.shape, dtype=dtype)
        return torch.frombuffer(read(self._tensor.source, verifier=self._verifier), dtype=dtype).reshape(self.shape)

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
        return LazyTensor(view(tensor.source, tensor.dtype, offset, tuple(shape), tuple(strides)), self._verifier)

    def numel(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"LazyTensor(shape={self.shape}, dtype={self.dtype})"
