"""Tells this start of the job from earlier ones that used the same store.

torchrun keeps its store when it restarts the ranks. Its restart count will not do: each node counts its own failures.
"""

from __future__ import annotations

import itertools
import logging
import time
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.training.channel import named_ranks, nap

_SPEAK_AFTER = 20.0
_ADVICE = "Call shardwright.attach and save_model on every rank."


def attempt(store: Any, rank: int, world_size: int, timeout: float | None) -> str:
    """A name that all ranks of this start get, and no other start had.

    Each rank takes its seat in the first attempt that is open, and closes one in which its seat is taken. An earlier
    start may have died with only some seats taken, so ranks wait until all have confirmed. With no `timeout` they do
    not, which is right for a store that ends with its ranks.
    """
    for number in itertools.count():
        name = f"{world_size}.{number}"
        if store.check([f"{name}/closed"]):
            continue
        if store.add(f"{name}/seat{rank}", 1) > 1:
            store.set(f"{name}/closed", "1")
        elif timeout is None or all(_fills(store, name, step, world_size, timeout) for step in ("seated", "confirmed")):
            break
    return name


def _fills(store: Any, name: str, step: str, world_size: int, timeout: float) -> bool:
    """Whether all ranks take this step before the attempt is closed."""

    def missing() -> str:
        ranks = [rank for rank in range(world_size) if not store.check([f"{name}/seat{rank}"])]
        return named_ranks(ranks) if ranks else "some ranks"

    start, speaks = time.monotonic(), store.add(f"{name}/{step}", 1) == 1
    while True:
        closed = store.check([f"{name}/closed"])
        if store.add(f"{name}/{step}", 0) == world_size:
            return True
        if closed:
            return False
        waited = time.monotonic() - start
        if waited > timeout:
            raise ShardwrightError(f"{missing()} did not join within {timeout:g} s", advice=_ADVICE, code="ranks-late")
        if speaks and waited > _SPEAK_AFTER:
            speaks = False
            logging.getLogger("shardwright").warning("Still waiting for %s to join. %s", missing(), _ADVICE)
        time.sleep(nap(waited, world_size))
