"""How torch spells a tensor in a pickle, in both directions."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

from shardwright.serialization.inert import Call, Global, Storage, ordered_dict
from shardwright.tensors import DTYPES, UINT8, DType, Shape, Tensor, row_major_strides
from shardwright.transfer.executor import read
from shardwright.transfer.views import view

UNTYPED = Global("torch.storage", "UntypedStorage")
_SIZE = Global("torch", "Size")
_STORAGE_TYPES = {dtype.storage: dtype for dtype in DTYPES.values()} | {"UntypedStorage": UINT8}
_PLAIN_CLASSES = (Global("torch", "Tensor"), Global("torch.nn.parameter", "Parameter"))
_NUMBER_FORMATS = {"float32": "<f", "float64": "<d", "float16": "<e", "int64": "<q", "int32": "<i", "bool": "?"}
_MAX_AXES = 32


@dataclass(frozen=True, slots=True)
class View:
    """A tensor as the pickle describes it. Two that are equal are the same tensor: that is how ties show."""

    storage: Storage
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape

    def tensor(self) -> Tensor:
        return view(self.storage.open(), self.dtype, self.offset, self.shape, self.strides)


def storage_dtype(kind: Global) -> DType | None:
    """The element type of a storage class such as torch.FloatStorage."""
    return _STORAGE_TYPES.get(kind.name)


def is_tensor(value: Any) -> bool:
    """Whether torch would make any kind of tensor of this, including kinds that `as_view` cannot read."""
    target = value.target if isinstance(value, Call) else None
    return isinstance(target, Global) and target.module.startswith("torch") and target.name.startswith("_rebuild")


def as_view(value: Any) -> View | None:
    """An ordinary dense tensor. None for anything else: sparse, quantized, meta, a subclass, or no tensor."""
    while is_tensor(value):
        name, args = value.target.name, value.args
        if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            value = args[0]
        elif name in ("_rebuild_from_type", "_rebuild_from_type_v2") and args[1] in _PLAIN_CLASSES:
            value = Call(args[0], args[2])
        elif name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3") and isinstance(args[0], Storage):
            typed = name.endswith("v3")
            dtype = DTYPES.get(args[6].name) if typed else storage_dtype(args[0].kind)
            if dtype is None or any(args[6 + typed :]):  # what follows is a pending negation or conjugation
                return None
            return View(args[0], dtype, as_shape([args[1]])[0], as_shape(args[2]), as_shape(args[3]))
        else:
            break
    return None


def as_tensor(value: Any) -> Tensor:
    found = as_view(value)
    if found is None:
        raise TypeError("found something else where a dense tensor belongs")
    return found.tensor()


def as_shape(value: Any) -> Shape:
    """A torch.Size, tuple or list of sizes."""
    if isinstance(value, Call) and value.target == _SIZE:
        value = value.args[0]
    if len(value) > _MAX_AXES or not all(type(size) is int and 0 <= size < 2**63 for size in value):
        raise ValueError("found an impossible shape")
    return tuple(value)


def as_number(value: Any) -> float | None:
    """A number, or the value of a one-element tensor, as step counts are kept. None for anything else."""
    if isinstance(value, int | float):
        return value
    found = as_view(value)
    if found is None or found.shape not in ((), (1,)) or found.dtype.name not in _NUMBER_FORMATS:
        return None
    number: float = struct.unpack(_NUMBER_FORMATS[found.dtype.name], read(found.tensor().source))[0]
    return number


def pickled_shape(shape: Shape) -> Call:
    return Call(_SIZE, (tuple(shape),))


def pickled_tensor(tensor: Tensor) -> Call:
    """A tensor with a storage of its own. Use the result twice, and the file holds it once, tied."""
    dtype = tensor.dtype
    kind, numel = (Global("torch", dtype.storage), tensor.numel) if dtype.storage else (UNTYPED, tensor.nbytes)
    storage = Storage(kind, numel, lambda: tensor.source)
    args = (storage, 0, tensor.shape, row_major_strides(tensor.shape), False, ordered_dict({}))
    if dtype.storage:
        return Call(Global("torch._utils", "_rebuild_tensor_v2"), args)
    return Call(Global("torch._utils", "_rebuild_tensor_v3"), (*args, Global("torch", dtype.name)))
