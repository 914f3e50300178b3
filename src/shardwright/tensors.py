"""A tensor as plain data: a type, a shape, and a recipe for its bytes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwright.errors import UsageError

if TYPE_CHECKING:
    from shardwright.transfer.reader import Reader


@dataclass(frozen=True)
class DType:
    """An element type, under the name that each format gives it. None means that the format lacks it."""

    name: str  # torch's, as in torch.float32
    itemsize: int
    safetensors: str | None
    numpy: str | None
    storage: str | None  # the class that torch.save names, as in torch.FloatStorage

    @property
    def is_float(self) -> bool:
        return "float" in self.name


FP32 = DType("float32", 4, "F32", "<f4", "FloatStorage")
FP16 = DType("float16", 2, "F16", "<f2", "HalfStorage")
BF16 = DType("bfloat16", 2, "BF16", None, "BFloat16Storage")
UINT8 = DType("uint8", 1, "U8", "u1", "ByteStorage")
#: Two numbers in each byte. torch counts the pairs, as we do, and safetensors the numbers.
FP4_PAIR = DType("float4_e2m1fn_x2", 1, "F4", None, None)

#: The types that models train in, and that we convert between, by the names that users give them.
PRECISIONS = {"fp32": FP32, "bf16": BF16, "fp16": FP16}

DTYPES = {
    dtype.name: dtype
    for dtype in (
        FP32,
        FP16,
        BF16,
        UINT8,
        DType("float64", 8, "F64", "<f8", "DoubleStorage"),
        DType("int64", 8, "I64", "<i8", "LongStorage"),
        DType("int32", 4, "I32", "<i4", "IntStorage"),
        DType("int16", 2, "I16", "<i2", "ShortStorage"),
        DType("int8", 1, "I8", "i1", "CharStorage"),
        DType("bool", 1, "BOOL", "?", "BoolStorage"),
        DType("uint16", 2, "U16", "<u2", None),
        DType("uint32", 4, "U32", "<u4", None),
        DType("uint64", 8, "U64", "<u8", None),
        DType("complex64", 8, "C64", "<c8", "ComplexFloatStorage"),
        DType("complex128", 16, None, "<c16", "ComplexDoubleStorage"),
        DType("float8_e4m3fn", 1, "F8_E4M3", None, None),
        DType("float8_e5m2", 1, "F8_E5M2", None, None),
        DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ", None, None),
        DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ", None, None),
        DType("float8_e8m0fnu", 1, "F8_E8M0", None, None),
        DType("complex32", 4, None, None, None),
        FP4_PAIR,
    )
}

Shape = tuple[int, ...]


class Source(ABC):
    """A run of `size` bytes that can produce any stretch of itself on demand.

    Sources nest, and making one reads nothing: a whole output file is a single Source built from
    ranges of input files. Callers ask for whole elements only.
    """

    __slots__ = ("size",)
    size: int

    @property
    def mode(self) -> int:
        """The most that a file of these bytes may allow."""
        return 0o666

    @abstractmethod
    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        """Arrange for `out` to hold the bytes from `start` on, once `reader` has been flushed."""


@dataclass(frozen=True, slots=True)
class Tensor:
    """Elements in row-major order, little-endian."""

    dtype: DType
    shape: Shape
    source: Source

    def __post_init__(self) -> None:
        if self.source.size != self.nbytes:
            raise ValueError(f"{self.source.size} bytes cannot be a {self.dtype.name} tensor of shape {self.shape}")

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


def row_major_strides(shape: Shape) -> Shape:
    """Strides, in elements, of a tensor with no gaps."""
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def parse_precision(dtype: object, verb: str) -> DType:
    """The precision that a user names, to `verb` in. Also takes torch's names, and its dtypes themselves."""
    for name, precision in PRECISIONS.items():
        if str(dtype).lower().removeprefix("torch.") in (name, precision.name):
            return precision
    raise UsageError(f"{dtype!r} is not a type to {verb} in", advice="Choose fp32, bf16 or fp16.")
