"""Takes an engine's state for a save: at once what the script can change, and the rest before the next step."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from shardwright.backends.deepspeed.resting import resting, saved_sizes
from shardwright.backends.deepspeed.saving import collect_files
from shardwright.backends.deepspeed.values import MasterCheck, weights_are_finite
from shardwright.distributed import phases
from shardwright.distributed.job import node_name
from shardwright.serialization.torch_writer import torch_zip
from shardwright.tensors import Source
from shardwright.training.saving import files
from shardwright.training.saving.buffers import Buffers, on_stream
from shardwright.training.saving.committing import StagedSave
from shardwright.training.saving.holds import Hold, holdable, lent, unheld
from shardwright.training.saving.memory import Need, spare_memory
from shardwright.training.saving.snapshot import TensorBytes, take_apart
from shardwright.transfer.reader import Reader
from shardwright.transfer.sources import Chain

buffers = Buffers()


def prepare(engine: Any, ranks_on_node: int) -> None:
    """Allocate for the engine's saves, if every rank could take as much. Else they share by need when they save."""
    sizes = saved_sizes(engine)
    size = sizes.module - sizes.frozen + sizes.optimizer
    if size * ranks_on_node <= spare_memory():
        buffers.prepare(size)


def need_of(engine: Any) -> Need:
    sizes = saved_sizes(engine)
    at_once = max(buffers.used + sizes.module - buffers.held, 0)
    whole = max(buffers.used + sizes.module + sizes.optimizer - buffers.held, 0)
    return Need(node_name(), spare_memory(), at_once, whole - at_once)


class Taking:
    """One engine's part in a save, on one rank. Its files end up `written`, `waiting` or under a hold in `staged`."""

    def __init__(self, engine: Any, staged: StagedSave, tag: str, shown: Path, *, background: bool) -> None:
        self._engine, self._staged, self._tag, self._shown, self._background = engine, staged, tag, shown, background
        self._checked = False

    def run(self, save: Callable[[], object], *, keep_gathered: bool) -> None:
        """`save` calls DeepSpeed's own."""
        collect_files(self._engine, save, self._take, keep_gathered=keep_gathered)
        if not self._checked:
            self._staged.finite[self._tag] = weights_are_finite(self._engine)

    def _take(self, state: Any, path: Path) -> None:
        staged = self._staged
        name = path.relative_to(staged.staging).as_posix()
        pickled, storages = take_apart(state)
        if self._background and self._take_in_background(name, pickled, storages, state):
            return
        staged.stalled |= self._background
        with phases.phase(f"writing {self._shown}") as phase:
            self._write(name, torch_zip(pickled, [TensorBytes(storage) for storage in storages]), phase)

    def _take_in_background(self, name: str, pickled: bytes, storages: list[Any], state: Any) -> bool:
        """False if there is no room for what cannot be held."""
        tensors, views = resting(self._engine)
        held = holdable(storages, tensors, chain(views, _tensors_in(state)))
        now = [index for index in range(len(storages)) if index not in held]
        with phases.phase(f"copying the state for {self._shown}"):
            copies = buffers.copy([storages[index] for index in now])
        if copies is None:
            return False
        sources = dict(zip(now, copies, strict=True))
        if not held:
            self._staged.waiting[name] = partial(_file, pickled, sources)
            return True
        kept = [tensor for each in held.values() for tensor in each]
        check = MasterCheck.among(self._engine, kept)
        self._checked |= check is not None
        late = {index: lent(storages[index]) for index in held}
        storages.clear()  # the hold counts the users that are left
        work = partial(self._finish, name, pickled, sources, late, check)
        self._staged.holds.append(Hold(kept, late.values(), work, self._shown))
        return True

    def _finish(
        self,
        name: str,
        pickled: bytes,
        sources: dict[int, Source],
        held: dict[int, Any],
        check: MasterCheck | None,
        release: Callable[[], None],
    ) -> None:
        """Copy what fits, from the file's end. What does not is written first, so the step waits for that alone."""
        if check:
            with unheld():
                self._staged.finite[self._tag] = check.run()
        ends = buffers.copy_end(list(held.values()))
        starts = [tensor[: tensor.numel() - end.size] for tensor, end in zip(held.values(), ends, strict=True)]
        if not any(map(len, starts)):
            self._staged.waiting[name] = partial(_file, pickled, sources | dict(zip(held, ends, strict=True)))
            return
        self._staged.uncopied = True
        left = _Countdown(sum(map(len, starts)), release)
        for index, end in zip(list(held), ends, strict=True):
            sources[index] = Chain([_Live(starts[0], left), end]) if len(starts[0]) else end
            del held[index], starts[0]  # so that the memory can be freed, should the script offload its state
        with phases.phase(f"writing {self._shown}", background=True) as phase:
            self._write(name, _file(pickled, sources), phase)

    def _write(self, name: str, source: Source, phase: phases.Phase) -> None:
        staged = self._staged
        staged.written.update(
            files.write({name: source}, staged.staging, staged.root, staged.disks.rank, phase.progress)
        )


def _file(pickled: bytes, sources: Mapping[int, Source]) -> Source:
    return torch_zip(pickled, [sources[index] for index in range(len(sources))])


def _tensors_in(value: Any, depth: int = 6) -> Iterator[Any]:
    """As deep as an optimizer's state dict goes."""
    if torch.is_tensor(value):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(each, depth - 1)


class _Countdown:
    def __init__(self, count: int, then: Callable[[], None]) -> None:
        self._count, self._then, self._lock = count, then, threading.Lock()

    def subtract(self, count: int) -> None:
        with self._lock:
            self._count -= count
            if not self._count:
                self._then()


class _Live(Source):
    """A held tensor that is read once, while training goes on. Its memory is let go of with its last byte."""

    def __init__(self, tensor: Any, left: _Countdown) -> None:
        self._bytes: TensorBytes | None = TensorBytes(tensor)
        self._device, self.size = tensor.device, len(tensor)
        self._stream = torch.cuda.Stream(tensor.device) if tensor.device.type == "cuda" else None
        self._counts = _Countdown(self.size, partial(setattr, self, "_bytes", None)), left

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        assert self._bytes is not None
        with on_stream(self._device, self._stream) if self._stream else contextlib.nullcontext():
            self._bytes.fill(start, out, reader)
        for count in self._counts:
            count.subtract(len(out))
