"""Several processes that share one command's work, each with a part of the plan."""

from __future__ import annotations

import contextlib
import heapq
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from shardwright.errors import ShardwrightError

T = TypeVar("T")


class Team:
    """`exchange` gives each process every process's value, in rank order. The default is a team of one."""

    def __init__(self, rank: int = 0, size: int = 1, exchange: Callable[[Any], list[Any]] = lambda x: [x]) -> None:
        self.rank, self.size, self._exchange = rank, size, exchange
        self._failed = False

    def share(self, value: T) -> list[T]:
        """All call this at the same point. It raises if any of them has failed instead."""
        replies = self._exchange((None, value))
        self._raise_first([error for error, _ in replies])
        return [value for _, value in replies]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Nobody leaves the block until all have finished it, and then all raise the same error, or none does."""
        try:
            yield
        except ShardwrightError as error:
            if self._failed or self.size == 1:
                raise
            self._raise_first([failure for failure, _ in self._exchange((error, None))])
        else:
            self.share(None)

    def _raise_first(self, errors: list[ShardwrightError | None]) -> None:
        if error := next(filter(None, errors), None):
            self._failed = True
            raise error

    def deal(self, sizes: Sequence[int]) -> list[int]:
        """A rank for each piece of work, the largest first to whoever has least. The same on every rank."""
        loads = [(0, rank) for rank in range(self.size)]
        ranks = [0] * len(sizes)
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            load, ranks[index] = loads[0]
            heapq.heapreplace(loads, (load + sizes[index], ranks[index]))
        return ranks


#: Set only by the command line, under a launcher. A library call inside a training job works alone.
TEAM: ContextVar[Team] = ContextVar("team", default=Team())  # noqa: B039 (a team of one has no state)
