"""The saved random generators of Trainer and Accelerate, for another number of ranks. It needs no torch."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from shardwright.serialization import pickler
from shardwright.serialization.inert import Call, as_dict
from shardwright.serialization.pickled_tensors import as_view, pickled_tensor
from shardwright.serialization.torch_reader import interpreting, open_torch_file
from shardwright.serialization.torch_writer import torch_file
from shardwright.storage.paths import StoragePath
from shardwright.tensors import UINT8, Source, Tensor
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Raw

_WORDS = 624  # of 32 bits, in a Mersenne Twister: Python's, NumPy's and that of torch on the CPU
_TORCH_WORDS = 24  # where they start in torch's state, eight bytes apart. The initial seed comes before, and stays.
_PHILOX = 16  # a device's state ends in its seed and its offset


class Generators:
    """One file for each saved rank.

    A rank keeps its own. An added rank gets the common state of each generator that was the same on all ranks, and a
    stream of its own for each that was not. Those follow from the saved states, so a repeat gives the same.
    """

    def __init__(self, files: Mapping[int, StoragePath]) -> None:
        self._files = files

    def file(self, rank: int) -> Source:
        path = self._files.get(rank) or self._files[min(self._files)]
        with interpreting(path):
            states = dict(as_dict(open_torch_file(path).value))
            for key, state in states.items() if rank not in self._files else ():
                seed = b"%d %b" % (rank, _bytes(state)) if key in self._own else None
                states[key] = _for_added_rank(state, seed)
        # Accelerate steps when this count of micro-batches divides by the accumulation. Zero suits every one.
        return torch_file(states | {"step": 0} if "step" in states else states)

    @cached_property
    def _own(self) -> set[str]:
        seen: dict[str, set[bytes]] = {}
        for path in self._files.values():
            with interpreting(path):
                for key, state in as_dict(open_torch_file(path).value).items():
                    device = _device_state(state)  # a device draws by the size of its batch, so only seeds tell
                    seen.setdefault(key, set()).add(device[:-8] if device else hashlib.sha256(_bytes(state)).digest())
        return {key for key, states in seen.items() if len(states) > 1}


def _bytes(state: Any) -> bytes:
    pickled, storages = pickler.dumps(state)
    return b"".join([pickled, *(read(storage.open()) for storage in storages)])


def _device_state(state: Any) -> bytes | None:
    """A rank saves the state of every device on its node. Its own is the one that has drawn the most."""
    views = [as_view(each) for each in (state if isinstance(state, list) else [state])]
    found = [bytes(read(view.tensor().source)) for view in views if view and view.dtype == UINT8]
    found = [each for each in found if _PHILOX <= len(each) < 8 * _WORDS]
    return max(found, key=lambda each: int.from_bytes(each[-8:], "little"), default=None)


def _for_added_rank(state: Any, seed: bytes | None) -> Any:
    noise = hashlib.shake_256(seed or b"").digest(4 * _WORDS)
    if device := _device_state(state):
        own = _tensor(device[:-_PHILOX] + noise[:8] + device[-8:] if seed else device)
        return [own] * len(state) if isinstance(state, list) else own
    if seed is None:
        return state
    words = [noise[at : at + 4] for at in range(0, len(noise), 4)]
    if (view := as_view(state)) and len(data := bytes(read(view.tensor().source))) >= _TORCH_WORDS + 8 * _WORDS:
        wide = b"".join(word + bytes(4) for word in words)
        return _tensor(data[:_TORCH_WORDS] + wide + data[_TORCH_WORDS + len(wide) :])
    match state:
        case (int() as version, tuple() as saved, _) if len(saved) == _WORDS + 1:
            return version, (*(int.from_bytes(word, "little") for word in words), _WORDS), None
        case ("MT19937", Call(state=(*form, raw)) as array, *_):
            new = replace(raw, args=(noise.decode("latin1"), "latin1")) if isinstance(raw, Call) else noise
            return "MT19937", replace(array, state=(*form, new)), _WORDS, 0, 0.0
    return int.from_bytes(noise[:4], "little") if type(state) is int else state  # XLA's is a seed


def _tensor(data: bytes) -> Call:
    return pickled_tensor(Tensor(UINT8, (len(data),), Raw(data)))
