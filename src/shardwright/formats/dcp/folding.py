"""Unpickles a `.metadata`, and folds its two records for each chunk into plain numbers as they go by.

Nearly all of those records are one fixed run of opcodes, which a regular expression reads at once. Any that is spelled
otherwise, or of which a part is used again later, takes the unpickler's own way to the same result.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from shardwright.errors import DamagedError, UnsupportedError
from shardwright.formats.dcp.files import DATA_SUFFIX
from shardwright.formats.dcp.index import Index
from shardwright.serialization import unpickler
from shardwright.serialization.inert import Call, Global, as_dict
from shardwright.serialization.long_pickles import LongPickle
from shardwright.serialization.pickled_tensors import as_shape
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Shape
from shardwright.text import abbreviate

_PACKAGE = "torch.distributed.checkpoint"
_CHUNK, _KEY = "ChunkStorageMetadata", "MetadataIndex"
_CLASSES = {
    "Chunk": f"{_PACKAGE}.metadata.{_CHUNK}",
    "Key": f"{_PACKAGE}.metadata.{_KEY}",
    "Info": f"{_PACKAGE}.filesystem._StorageInfo",
    "Size": "torch.Size",
}
_ZSTD = "stream.zstd/1"

# Protocols 4 and 5, where \x94 makes an entry in the memo. <name> fetches a class or a field's name from it.
_INT = rb"(?:K.|M..|J...[\x00-\x7f]|\x8a\x05....[\x00-\x7f])"
_SIZE = rb"<Size>(%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,8}t)\x94\x85\x94R\x94" % ((_INT,) * 4)  # 3 entries
_FETCHED = rb"h.|j...."
_OBJECT = rb"\)\x81\x94}\x94\(%bub"  # 2 entries
_CHUNK_RECORD = b"<Chunk>" + _OBJECT % (b"<offsets>%b<sizes>%b" % (_SIZE, _SIZE))
_CHUNK_ENTRIES = 8
_ITEM_RECORD = (
    b"<Key>"
    + _OBJECT % (rb"<fqn>(\x8c.[ -~]*\x94|%b)<index>(?:%b|N)<offset>%b" % (_FETCHED, _INT, _SIZE))
    + b"<Info>"
    + _OBJECT % (b"<relative_path>(%b)<offset>(%b)<length>(%b)" % (_FETCHED, _INT, _INT))
)
_ITEM_ENTRIES = 7  # and one for a key that is spelled out
_NAME = re.compile(rb"<(\w+)>")
_TEXT, _LONG = 0x8C, 0x8A

T = TypeVar("T")


class Box(NamedTuple):
    """A part of a tensor, which starts at `offsets`."""

    offsets: Shape
    shape: Shape


class _Decoded(dict[bytes, T]):
    """What runs of opcodes stand for. Each is decoded once."""

    def __init__(self, decode: Callable[[bytes], T]) -> None:
        self._decode = decode

    def __missing__(self, code: bytes) -> T:
        self[code] = value = self._decode(code)
        return value


class FoldingPickle(LongPickle):
    """In its value, chunks are Boxes, and the entries of `storage_data` have gone to `index`."""

    def __init__(self, file: StoragePath, index: Index) -> None:
        super().__init__(file)
        self._index = index
        self._patterns: dict[bytes, re.Pattern[bytes]] = {}
        self._same: dict[Box, Box] = {}
        self._shapes = _Decoded(lambda code: as_shape(self._value(code)))
        self._places = _Decoded(lambda code: index.place(self._shapes[code]))
        self._keys = _Decoded(lambda code: index.rows(self._text(code)))
        self._files = _Decoded(lambda code: self._file_number(self._text(code), False))
        self._boxes: dict[bytes, Box] = {}

    def append(self, values: list[Any]) -> None:
        super().append([self._box(*_shapes(each)) if _is_a(each, _CHUNK) else each for each in values])

    def assign(self, pairs: list[Any]) -> None:
        if not (pairs and _is_a(pairs[0], _KEY) and _is_a(pairs[1], "_StorageInfo")):
            return super().assign(pairs)
        for key, where in zip(map(fields, pairs[::2]), map(fields, pairs[1::2]), strict=True):
            place = self._index.place(None if key.get("offset") is None else as_shape(key["offset"]))
            file = self._file_number(where["relative_path"], self._is_compressed(where))
            self._index.rows(key["fqn"]).extend((place, file, *as_shape((where["offset"], where["length"]))))
        return None

    def shortcut(self, kind: Global) -> bool:
        template = {_CHUNK: _CHUNK_RECORD, _KEY: _ITEM_RECORD}.get(kind.name)
        pattern = template and (self._patterns.get(template) or self._compile(template))
        # The class and its empty arguments are on the stack already. The opcode that fetched it has 2 or 5 bytes.
        starts = [at for at in (self.position - 7, self.position - 4) if pattern and pattern.match(self.data, at)]
        if not pattern or not starts or starts[0] < 0:
            return False
        begun = [self.stack.pop(), self.stack.pop()]
        end = (self._chunks if template is _CHUNK_RECORD else self._items)(pattern, starts[0])
        if end == starts[0]:
            self.stack += reversed(begun)
            return False
        self.position = end
        return True

    def _compile(self, template: bytes) -> re.Pattern[bytes] | None:
        """None until an earlier record has put all the names into the memo."""
        names = {name: name.decode() for name in _NAME.findall(template)}
        fetches = {name: self.memo.fetch_pattern(_CLASSES.get(text, text)) or b"" for name, text in names.items()}
        if all(fetches.values()):
            self._patterns[template] = re.compile(_NAME.sub(lambda name: fetches[name[1]], template), re.DOTALL)
        return self._patterns.get(template)

    def _chunks(self, pattern: re.Pattern[bytes], at: int) -> int:
        """Push a Box for each record from `at` on, and return where they end."""
        data, boxes, last = self.data, self._boxes, self.memo.next_wanted() - _CHUNK_ENTRIES
        while self.memo.count <= last and (found := pattern.match(data, at)):
            if (record := found[0]) not in boxes:
                boxes[record] = self._box(self._shapes[found[1]], self._shapes[found[2]])
            self.stack.append(boxes[record])
            at = found.end()
            self.memo.count += _CHUNK_ENTRIES
        return at

    def _items(self, pattern: re.Pattern[bytes], at: int) -> int:
        """Add a row to the index for each pair of records from `at` on, and return where they end."""
        data, keys, places, files = self.data, self._keys, self._places, self._files
        count, last, number = self.memo.count, self.memo.next_wanted() - _ITEM_ENTRIES - 1, int.from_bytes
        while count <= last and (found := pattern.match(data, at)):
            key, place, file, offset, length = found.groups()
            if key[0] == _TEXT and key[1] != len(key) - 3:
                break
            start = number(offset[1 + (offset[0] == _LONG) :], "little")
            keys[key].extend((places[place], files[file], start, number(length[1 + (length[0] == _LONG) :], "little")))
            at, count = found.end(), count + _ITEM_ENTRIES + (key[0] == _TEXT)
        self.memo.count = count
        return at

    def _value(self, code: bytes) -> Any:
        return unpickler.loads(code + b".", self.persistent)[0]

    def _text(self, code: bytes) -> Any:
        return self._value(code) if code[0] == _TEXT else self.memo[int.from_bytes(code[1:], "little")]

    def _box(self, offsets: Shape, shape: Shape) -> Box:
        return self._same.setdefault(box := Box(offsets, shape), box)

    def _file_number(self, name: str, compressed: bool) -> int:
        if "/" in name or "\0" in name or not name.endswith(DATA_SUFFIX):
            cause = f"names {name[:200]!r}, which is not a data file beside it"
            raise DamagedError(cause, file=self.file, code="file-corrupt")
        return self._index.file(name, compressed)

    def _is_compressed(self, where: Mapping[str, Any]) -> bool:
        transforms = where.get("transform_descriptors") or []
        if unknown := [t if isinstance(t, str) else "?" for t in transforms if t != _ZSTD or transforms[1:]]:
            cause = f"holds data that was transformed ({abbreviate(unknown)}), which Shardwright cannot read"
            raise UnsupportedError(cause, file=self.file.parent, advice="Save it again without that extension.")
        return bool(transforms)


def fields(value: Any) -> dict[Any, Any]:
    """The attributes of a pickled object."""
    return as_dict(value.state)


def _is_a(value: Any, name: str) -> bool:
    return isinstance(value, Call) and isinstance(value.target, Global) and value.target.name == name


def _shapes(chunk: Call) -> tuple[Shape, Shape]:
    return as_shape(fields(chunk)["offsets"]), as_shape(fields(chunk)["sizes"])
