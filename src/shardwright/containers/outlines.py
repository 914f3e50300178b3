"""What each of many `torch.save` files stores, at little cost for each.

Under ZeRO-3 every rank saves a model file with a long pickle, and most of these pickles are the same.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from shardwright.containers.torch_reader import TorchFile, ZipFile, interpreting, is_zip, open_torch_file
from shardwright.storage.places import Place
from shardwright.transfer.ledger import Records

Fact = TypeVar("Fact")

_MOST_PICKLES = 32  # a pickle names its rank's device, so a save has one for each GPU of a node


class Outline(NamedTuple):
    """`saved_as` is that of a TorchFile."""

    saved_as: str | None
    records: Records


class Outliner(Generic[Fact]):
    """Finds the same faults as opening each file would.

    `pick` takes a plain fact from a file's value. The pickle of `opened` is not interpreted a second time.
    """

    def __init__(self, pick: Callable[[Any], Fact], opened: TorchFile | None = None) -> None:
        self._pick = pick
        self._opened = opened if isinstance(opened, ZipFile) else None
        self._known: dict[bytes, tuple[list[str], Fact]] = {}

    def read(self, place: Place) -> tuple[Outline, Fact]:
        with interpreting(place):
            if not is_zip(place):
                legacy = open_torch_file(place)
                return Outline(None, Records(place, legacy.records())), self._pick(legacy.value)
            file = ZipFile(place)
            pickle = file.pickle()
            digest = hashlib.sha256(pickle).digest()
            keys, fact = known = self._known.get(digest) or self._interpret(file, pickle)
            if len(self._known) < _MOST_PICKLES:
                self._known[digest] = known
            file.require(keys)
            return Outline(file.saved_as, Records(place, file.records())), fact

    def _interpret(self, file: ZipFile, pickle: bytes) -> tuple[list[str], Fact]:
        if self._opened and str(self._opened.place) == str(file.place) and self._opened.pickle() == pickle:
            file = self._opened
        else:
            file.load(pickle)
        return file.keys, self._pick(file.value)
