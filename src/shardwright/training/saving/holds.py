"""Keeps tensors as they are until a background save has read them. Whatever would use one meanwhile waits.

A held tensor's class is changed to one that overrides every torch function, so it does not matter how the script
comes by it. A view that was made earlier would get past that, so memory is held only if no unknown view of it exists.
torch asks no override when it makes a view by `other.data = held` or `other.set_(held)`, so such a view fails the save.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils.weak import TensorWeakRef

from shardwright.distributed import phases
from shardwright.errors import ShardwrightError

#: These neither touch the elements nor lead to them. With offload, the backward pass fills the masters' gradients.
_HARMLESS = {
    *(getattr(torch.Tensor, name).__get__ for name in ("grad", "requires_grad", "dtype", "device", "shape")),
    *(torch.Tensor.grad.__set__, torch.Tensor.numel, torch.Tensor.size, torch.Tensor.dim),
}

#: A context in which this thread may use held tensors.
unheld = torch._C.DisableTorchFunctionSubclass


class _Held(torch.Tensor):  # type: ignore[misc, unused-ignore]
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _HARMLESS:
            with unheld():
                return function(*args, **kwargs or {})
        settle()
        return function(*args, **kwargs or {})

    # torch consults no override for these two.
    def set_(self, *args: Any, **kwargs: Any) -> Any:
        settle()
        return torch.Tensor.set_(self, *args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        settle()
        return torch.Tensor.as_subclass(self, cls)


def _address(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _users(tensor: Any) -> int:
    """The tensors that view its memory, and the references to its storage that Python code has."""
    return int(torch._C._storage_Use_Count(_address(tensor))) + sys.getrefcount(tensor.untyped_storage())


@functools.cache
def _overhead() -> int:
    """What `_users` gives for torch's own references, and for the asking."""
    return _users(torch.empty(1, device="cpu")) - 1


def _with_bases(tensors: Iterable[Any]) -> dict[int, Any]:
    return {id(each): each for tensor in tensors for each in (tensor, tensor._base) if each is not None}


def holdable(storages: Sequence[Any], resting: Iterable[Any], views: Iterable[Any]) -> dict[int, list[Any]]:
    """The places in `storages` that can be held, each with all the other tensors that view it.

    Args:
        storages: The save's own flat tensors.
        resting: Only their memory is wanted.
        views: Whatever else is known to view it.
    """
    plain = [each for each in resting if type(each) is torch.Tensor]
    wanted = set(map(_address, plain))
    places = [index for index, storage in enumerate(storages) if storage.numel() and _address(storage) in wanted]
    if not places:
        return {}
    known: dict[int, list[Any]] = defaultdict(list)
    for tensor in _with_bases(each for each in (*plain, *views) if type(each) is torch.Tensor).values():
        if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_inference():
            known[_address(tensor)].append(tensor)
    found = {index: known[_address(storages[index])] for index in places}
    return {index: tensors for index, tensors in found.items() if _only_through(storages[index], tensors)}


def _only_through(storage: Any, tensors: list[Any]) -> bool:
    """Whether nothing else leads to its memory: no weight, view, array or storage, and no other process."""
    private = storage.device.type == "cuda" or (storage.device.type == "cpu" and not storage.is_shared())
    return bool(private and _users(storage) == len(tensors) + len(_with_bases([storage])) + _overhead())


def lent(storage: Any) -> Any:
    """The same bytes, as one user of their memory however many views are made of the result."""
    return storage.new_empty(0).set_(storage.untyped_storage()[:])


class Hold:
    """Holds `tensors` for `work`, which runs in a thread once it is started or waited for.

    `work` reads them through `storages`, which are `lent`. It is given a function to call once it has read them all.

    Attributes:
        waited: The seconds for which it has held up other code.
    """

    def __init__(
        self, tensors: Sequence[Any], storages: Iterable[Any], work: Callable[[Callable[[], None]], None], shown: object
    ) -> None:
        self._work: Callable[[Callable[[], None]], None] | None = work
        self._shown, self.waited = shown, 0.0
        self._storages = list(storages)  # kept until the release, so that the number of users stays the same
        self._before = [(tensor, _address(tensor), tensor._version, _users(tensor)) for tensor in tensors]
        self._held = [TensorWeakRef(tensor) for tensor in tensors]  # a script may delete its engine and build another
        self._starting = threading.Lock()
        self._released, self._done = threading.Event(), threading.Event()
        self._error: BaseException | None = None
        _holds.append(self)
        for tensor in tensors:
            tensor.__class__ = _Held

    def start(self) -> None:
        with self._starting:
            work, self._work = self._work, None
        if work:
            try:
                threading.Thread(target=self._run, args=(work,), name="shardwright-copy").start()
            except RuntimeError:  # no more threads, as while Python exits
                self._run(work)

    def finish(self) -> None:
        """Wait for all of the work, and raise its error."""
        self.start()
        self._done.wait()
        if self._error:
            raise self._error

    def cancel(self) -> None:
        """Return once none of the work is under way."""
        with self._starting:
            work, self._work = self._work, None
        if work:
            self._run(lambda _: None)
        self._done.wait()

    def _run(self, work: Callable[[Callable[[], None]], None]) -> None:
        try:
            work(self._release)
        except BaseException as error:
            self._error = error
        finally:
            self._release()
            self._done.set()

    def _release(self) -> None:
        if not self._error and (what := self._disturbance()):
            self._error = ShardwrightError(
                f"the optimizer's state was {what} before the save had copied it",
                file=self._shown,
                advice="Call shardwright.wait() before the code that does that.",
                code="state-changed",
            )
        self._before, self._storages = [], []
        self._released.set()

    def _disturbance(self) -> str | None:
        """What code that got past the overrides has done."""
        with unheld():
            for tensor, address, version, users in self._before:
                if _address(tensor) == address:
                    if tensor._version != version:
                        return "changed"
                    if _users(tensor) > users:
                        return "given to another tensor, as by `other.data = moment`,"
        return None

    def _wait(self) -> None:
        if not self._released.is_set():
            started = time.monotonic()
            with phases.phase(f"copying the state for {self._shown}"):
                self.start()
                self._released.wait()
            self.waited += time.monotonic() - started

    def _restore(self) -> None:
        for reference in self._held:
            if (tensor := reference()) is not None:
                tensor.__class__ = torch.Tensor


_holds: list[Hold] = []


def settle() -> None:
    """Wait until nothing is held. The save's own threads never put a class back, since torch may be looking at it."""
    waiting = list(_holds)
    for hold in waiting:
        hold.start()
    for hold in waiting:
        hold._wait()
    _forget(waiting)


def _forget(holds: list[Hold]) -> None:
    for hold in holds:
        with _restoring:
            if hold in _holds:
                hold._restore()
                _holds.remove(hold)


def _in_child() -> None:
    """A forked process has memory of its own, and no thread to wait for."""
    global _restoring
    _restoring = threading.RLock()
    _forget(list(_holds))


_restoring = threading.RLock()
os.register_at_fork(after_in_child=_in_child)
