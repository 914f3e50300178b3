"""Many requests at once, where each one waits."""

from __future__ import annotations

import contextlib
import itertools
import resource
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from shardwright.errors import DamagedError
from shardwright.storage.header_cache import SMALL
from shardwright.storage.paths import DeniedError, StoragePath

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")
A = TypeVar("A")

#: Requests that are kept in flight on distant storage.
REQUESTS = 96

# What a thread may take of each of the process's limits. Its stack counts as data, and its heap as addresses.
_COSTS = {resource.RLIMIT_NOFILE: 6, resource.RLIMIT_DATA: 32 << 20, resource.RLIMIT_AS: 192 << 20}


def most_threads(wanted: int) -> int:
    """As many of them as the process's limits have room for, which on a login node may be few. Four always fit."""
    limits = ((resource.getrlimit(kind)[0], cost) for kind, cost in _COSTS.items())
    return min([wanted, *(max(limit // cost, 4) for limit, cost in limits if limit != resource.RLIM_INFINITY)])


class _Share(threading.local):
    """How many requests the work on this thread may have in flight, so that pools within pools do not multiply."""

    requests = REQUESTS


_share = _Share()


def ahead(ask: Callable[[T], A], items: Iterable[T], most: int = REQUESTS) -> Callable[[T], A]:
    """A stand-in for `ask`, in a loop over `items`. Each call also starts on the items that follow, `most` at a time.

    Results and errors are those of `ask`, and come when their item is asked for.
    """
    order = list(dict.fromkeys(items))
    width = most_threads(min(most, _share.requests, len(order)))
    if width < 2:
        return ask
    from concurrent.futures import ThreadPoolExecutor

    # Its threads end once the stand-in is dropped.
    pool = ThreadPoolExecutor(width, "shardwright-ahead", setattr, (_share, "requests", _share.requests // width))
    places = {item: place for place, item in enumerate(order)}
    started: dict[T, Future[A]] = {}
    reached = 0

    def answer(item: T) -> A:
        nonlocal reached
        place = places.get(item, -1)
        try:
            for each in order[max(place, reached) : place + width] if place >= 0 else ():
                started[each] = pool.submit(ask, each)
        except RuntimeError:  # a limit on threads, or an interpreter on its way out
            places.clear()
        reached = max(reached, place + width) if place >= 0 else reached
        future = started.pop(item, None)
        return future.result() if future else ask(item)

    return answer


def opening_ahead(
    open: Callable[[StoragePath], A], files: Iterable[StoragePath], most: int = REQUESTS
) -> Callable[[StoragePath], A]:
    """`ahead`, for a loop that opens each of `files`. On a local disk threads would only queue for the GIL."""
    files = list(files)
    sample = files[:: len(files) // 8 + 1]  # a union may have some here and some on other hosts
    return ahead(open, files, most) if any(file.distant for file in sample) else open


def prefetch_ends(files: Iterable[StoragePath]) -> None:
    """Fetch both ends of distant files in one round trip, where opening them in turn would wait for each.

    It takes the first files, as far as one round goes. Damage to one is left for whoever opens it.
    """

    def fetch(end: tuple[StoragePath, bool]) -> None:
        file, last = end
        with contextlib.suppress(DamagedError, DeniedError):
            if (size := file.size()) > 2 * SMALL:
                file.read(size - SMALL if last else 0, SMALL)

    first = itertools.islice(files, _share.requests // 2)
    ends = [(file, last) for file in itertools.takewhile(lambda file: file.distant, first) for last in (False, True)]
    list(map(ahead(fetch, ends), ends))
