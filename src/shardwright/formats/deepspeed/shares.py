"""Several processes that read one save divide its ranks' files, so that they do not each open every one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_SHARE = ContextVar("share", default=(0, 1))


@contextlib.contextmanager
def as_reader(number: int, readers: int) -> Iterator[None]:
    """In the block, a save's reader checks only rank 0's files and this process's share of the others.

    It takes the rest to be like rank 0's, and opens one when its data is wanted. So every process must read the save,
    and a fault that any of them finds must stop them all.
    """
    token = _SHARE.set((number, readers))
    try:
        yield
    finally:
        _SHARE.reset(token)


def is_mine(rank: int, ranks: int) -> bool:
    """Whether this process checks the files of a rank. It gets those in which it is likely to find its own data."""
    number, readers = _SHARE.get()
    return rank == 0 or rank * readers // ranks == number
