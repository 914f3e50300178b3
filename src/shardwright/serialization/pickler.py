"""Writes what the unpickler reads, with the opcodes that `torch.load(weights_only=True)` knows where it can."""

from __future__ import annotations

import struct
from typing import Any

from shardwright.serialization.inert import Call, Global, Storage


def dumps(value: Any) -> tuple[bytes, list[Storage]]:
    """The pickle, and the storages that it refers to. A storage's key is its place in the list."""
    pickler = _Pickler()
    pickler.save(value)
    return b"\x80\x02" + pickler.out + b".", list(pickler.storages)


class _Pickler:
    def __init__(self) -> None:
        self.out = bytearray()
        self.storages: dict[Storage, int] = {}
        self._memo: dict[object, int] = {}
        self._kept: list[Any] = []  # an id means nothing once its object is freed

    def save(self, value: Any) -> None:
        if value is None or isinstance(value, bool):
            self.out += {None: b"N", True: b"\x88", False: b"\x89"}[value]
        elif isinstance(value, int):
            self._int(value)
        elif isinstance(value, float):
            self.out += struct.pack(">cd", b"G", value)
        elif isinstance(value, Storage):
            key = self.storages.setdefault(value, len(self.storages))
            self.save(("storage", value.kind, str(key), "cpu", value.numel))
            self.out += b"Q"
        elif not self._recall(value):
            self._object(value)

    def _int(self, value: int) -> None:
        if 0 <= value < 256:
            self.out += bytes((ord("K"), value))
        elif -(2**31) <= value < 2**31:
            self.out += struct.pack("<ci", b"J", value)
        else:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            self.out += struct.pack(*("<cB", b"\x8a") if len(data) < 256 else ("<cI", b"\x8b"), len(data)) + data

    def _object(self, value: Any) -> None:
        if isinstance(value, str):
            data = value.encode("utf-8", "surrogatepass")
            self._made(value, struct.pack("<cI", b"X", len(data)) + data)
        elif isinstance(value, Global):
            self._global(value)
        elif isinstance(value, dict):
            self._made(value, b"}")
            self._assign(value)
        elif isinstance(value, list):
            self._made(value, b"]")
            self._batch(value, b"e")
        elif isinstance(value, tuple):
            self.out += b"("
            for item in value:
                self.save(item)
            self._finish(value, b"t")
        elif isinstance(value, Call):
            self._call(value)
        elif isinstance(value, bytes):
            self._builtin(value, Global("_codecs", "encode"), value.decode("latin1"), "latin1")
        elif isinstance(value, bytearray):
            self._builtin(value, Global("builtins", "bytearray"), bytes(value))
        elif isinstance(value, set | frozenset):
            self._builtin(value, Global("builtins", type(value).__name__), list(value))
        else:
            raise TypeError(f"a {type(value).__name__} cannot be pickled")

    def _global(self, value: Global) -> None:
        if "." in value.name:  # a nested class, which protocol 2 can only reach by attribute
            outer, _, inner = value.name.rpartition(".")
            self._builtin(value, Global("builtins", "getattr"), Global(value.module, outer), inner)
        else:
            self._made(value, f"c{value.module}\n{value.name}\n".encode("utf-8", "surrogatepass"))

    def _builtin(self, value: Any, function: Global, *args: Any) -> None:
        self.save(function)
        self.save(args)
        self._finish(value, b"R")

    def _call(self, value: Call) -> None:
        self.save(value.target)
        self.save(value.args)
        if value.kwargs is not None:
            self.save(value.kwargs)
        if self._finish(value, b"\x92" if value.kwargs is not None else b"\x81" if value.new else b"R"):
            self._batch(value.items or [], b"e")
            self._assign(value.entries or {})
            if value.state is not None:
                self.save(value.state)
                self.out += b"b"

    def _assign(self, entries: dict[Any, Any]) -> None:
        self._batch([part for entry in entries.items() for part in entry], b"u")

    def _batch(self, values: list[Any], opcode: bytes) -> None:
        if values:
            self.out += b"("
            for value in values:
                self.save(value)
            self.out += opcode

    def _finish(self, value: Any, opcode: bytes) -> bool:
        """Make an object from parts already written. False if a cycle through those parts has made it already."""
        if self._key(value) not in self._memo:
            self._made(value, opcode)
            return True
        self.out += opcode + b"0"
        return not self._recall(value)

    def _made(self, value: Any, opcodes: bytes) -> None:
        index = self._memo[self._key(value)] = len(self._memo)
        self._kept.append(value)
        self.out += opcodes + struct.pack(*("<cB", b"q") if index < 256 else ("<cI", b"r"), index)

    def _recall(self, value: Any) -> bool:
        index = self._memo.get(self._key(value))
        if index is not None:
            self.out += struct.pack(*("<cB", b"h") if index < 256 else ("<cI", b"j"), index)
        return index is not None

    @staticmethod
    def _key(value: Any) -> object:
        return value if isinstance(value, str | Global) else id(value)
