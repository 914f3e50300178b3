"""safetensors files as sources. The library itself wants every tensor of a file in memory at once."""

from __future__ import annotations

import json
from collections.abc import Mapping

from shardwright.errors import DamagedError, UnsupportedError
from shardwright.serialization.pickled_tensors import as_shape
from shardwright.serialization.torch_reader import interpreting, refuse_stand_ins
from shardwright.storage.paths import StoragePath
from shardwright.tensors import DTYPES, FP4_PAIR, Source, Tensor
from shardwright.transfer.sources import Chain, Raw, Stored
from shardwright.transfer.verifier import Record

_MAX_HEADER = 100_000_000  # the format's own limit
_BY_NAME = {dtype.safetensors: dtype for dtype in DTYPES.values() if dtype.safetensors}
_METADATA = "__metadata__"


def safetensors_file(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> Source:
    header: dict[str, object] = {_METADATA: {"format": "pt", **(metadata or {})}}
    # The format allows no gaps, so only this order keeps every element aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    offset = 0
    for name, tensor in ordered:
        if tensor.dtype.safetensors is None or name == _METADATA or name.encode(errors="replace").decode() != name:
            cause = f"safetensors cannot hold the {tensor.dtype.name} tensor {name!r}"
            raise UnsupportedError(cause, advice="Export to a .bin file, or leave it out with --exclude.")
        span = [offset, offset := offset + tensor.nbytes]
        shape = (*tensor.shape[:-1], 2 * (tensor.shape or (1,))[-1]) if tensor.dtype == FP4_PAIR else tensor.shape
        header[name] = {"dtype": tensor.dtype.safetensors, "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return Chain([Raw(len(text).to_bytes(8, "little") + text), *(tensor.source for _, tensor in ordered)])


def read_safetensors(path: StoragePath) -> dict[str, Tensor]:
    return read_annotated(path)[0]


def read_annotated(path: StoragePath, offset: int = 0) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of the safetensors file that starts at `offset`."""
    size = path.size() - offset
    refuse_stand_ins(path, path.read(offset, min(size, 64)))
    length = int.from_bytes(path.read(offset, 8), "little")
    if not 2 <= length <= min(size - 8, _MAX_HEADER):
        raise DamagedError("is not a safetensors file, or is cut short", file=path, code="file-corrupt")
    with interpreting(path):
        try:
            header = json.loads(path.read(offset + 8, length))
        except RecursionError as error:
            raise ValueError("its header is nested too deeply") from error
        tensors = {}
        for name, entry in header.items():
            if name == _METADATA:
                continue
            if entry["dtype"] not in _BY_NAME:
                advice = "Convert the file with the tool that wrote it."
                raise UnsupportedError(f"{name} has the unknown type {entry['dtype']}", file=path, advice=advice)
            start, stop = as_shape(entry["data_offsets"])
            if 8 + length + stop > size:
                raise DamagedError(f"is cut short: it ends inside {name}", file=path, code="file-cut")
            record = Record(path, offset + 8 + length + start, stop - start, None, name)
            dtype, shape = _BY_NAME[entry["dtype"]], as_shape(entry["shape"])
            shape = (*shape[:-1], shape[-1] // 2) if dtype == FP4_PAIR else shape
            tensors[name] = Tensor(dtype, shape, Stored(record))
    return tensors, header.get(_METADATA) or {}
