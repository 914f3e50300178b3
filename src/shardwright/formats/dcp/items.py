"""The items of one data file: `torch.save` archives, perhaps compressed, or one safetensors file after them."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from shardwright.errors import DamagedError
from shardwright.formats.dcp.files import METADATA
from shardwright.formats.dcp.folding import Box
from shardwright.formats.dcp.index import Span
from shardwright.serialization.pickled_tensors import as_shape, as_tensor
from shardwright.serialization.safetensors import read_annotated
from shardwright.serialization.torch_reader import TorchFile, interpreting, open_archive, refuse_stand_ins
from shardwright.storage.paths import StoragePath
from shardwright.tensors import DType, Shape, Source, Tensor
from shardwright.transfer.verifier import Records

if TYPE_CHECKING:
    from shardwright.formats.dcp.compressed import Inflated

_SHARDING = "DCP_SHARDING_INFO"


def read_boxes(file: StoragePath, start: int = 0) -> dict[str, tuple[Shape, Tensor]]:
    """The chunks in DCP's kind of safetensors file, each with where it starts in its tensor."""
    tensors, notes = read_annotated(file, start)
    with interpreting(file):
        places = json.loads(notes[_SHARDING])
        return {name: (as_shape(places[name]["saved_offsets"]), tensor) for name, tensor in tensors.items()}


def overwritten(file: StoragePath, sign: str) -> DamagedError:
    cause = f"is not the file that {METADATA} describes, so it was overwritten by another save or altered: {sign}"
    advice = "Copy the files of one save again, or use an earlier checkpoint."
    return DamagedError(cause, file=file, advice=advice, code="shards-mixed")


class DataFile:
    """One `.distcp` file. Making it checks its size, and an item is opened only when it is asked for.

    `last` is the item that reaches furthest, and `spans` lists them all, in order.
    """

    def __init__(
        self, path: StoragePath, last: Span, spans: Callable[[], Sequence[Span]], inflate: Callable[..., Inflated]
    ) -> None:
        self.path, self._compressed, self._spans, self._inflate = path, last.compressed, spans, inflate
        if not path.is_file():
            advice = "If the job had no shared filesystem, it is on another node: copy it here."
            raise DamagedError("is missing", file=path, advice=advice, code="shards-missing")
        size, end = path.size(), last.offset + last.length
        refuse_stand_ins(path, path.read(0, min(size, 64)))
        self.boxes: dict[str, tuple[Shape, Tensor]] = {}
        self._boxes_at: int | None = None
        head = path.read(last.offset, 10) if last.offset + 10 <= size and not last.compressed else b""
        if head[4:] == b'\0\0\0\0{"':  # every tensor is recorded at the start of the safetensors file
            self.boxes, self._boxes_at = read_boxes(path, last.offset), last.offset
            end = last.offset + 8 + int.from_bytes(head[:8], "little") + sum(t.nbytes for _, t in self.boxes.values())
        if size < end:
            cause = f"is cut short: it has {size:,} bytes, and {METADATA} has data up to byte {end:,}"
            raise DamagedError(cause, file=path, code="file-cut")
        if size > end:
            raise overwritten(path, f"it has {size:,} bytes, not {end:,}")

    @cached_property
    def _inflated(self) -> Inflated:
        return self._inflate(self.path, self._spans())

    def _archive(self, span: Span) -> TorchFile:
        file, place = (self._inflated.path, self._inflated.places[span]) if span.compressed else (self.path, span[1:3])
        try:
            return open_archive(file, *place)
        except DamagedError as error:
            if error.code in ("file-corrupt", "file-cut"):
                raise overwritten(self.path, f"no whole item lies at byte {span.offset:,}") from error
            raise

    def value(self, span: Span) -> Any:
        return self._archive(span).value

    def chunk(self, key: str, dtype: DType, box: Box, span: Span) -> Source:
        with interpreting(self.path):
            offsets, found = self.boxes[key] if self.boxes else (box.offsets, as_tensor(self.value(span)))
        if (offsets, found.dtype, found.shape) != (box.offsets, dtype, box.shape):
            raise overwritten(self.path, f"it has another chunk where that of {key} belongs")
        return found.source

    def records(self) -> tuple[StoragePath, Records]:
        """All that has a checksum, and the file that it lies in: for compressed items, the one that they decode to."""
        file = self._inflated.path if self._compressed else self.path
        spans = [span for span in self._spans() if span.offset != self._boxes_at]
        with interpreting(self.path):
            return file, Records(file, (record for span in spans for record in self._archive(span).records()))
