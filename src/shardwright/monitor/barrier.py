"""Ranks meet at a gate in the store before a collective save or load.

Held there, a rank can say whom it waits for, can fail with an ordinary exception, and cannot have the call's first
barrier pair up with some other barrier on a rank that never makes the call.
"""

from __future__ import annotations

import time
from typing import Any

from shardwright.distributed.channel import nap
from shardwright.errors import ShardwrightError
from shardwright.monitor.activity import Activity, CollectiveCall
from shardwright.monitor.watchdog import Watchdog


class MonitoredBarrier:
    """For the training thread."""

    def __init__(self, store: Any, activity: Activity, watchdog: Watchdog) -> None:
        self._store, self._activity, self._watchdog = store, activity, watchdog
        self._count, self._previous = 0, ""

    def meet(self, name: str) -> None:
        """Return once every rank has made this same call as its next, or raise the watchdog's verdict."""
        activity = self._activity
        if activity.world_size == 1:
            return
        self._count += 1
        activity.waiting = call = CollectiveCall(name, self._count, time.monotonic())
        activity.note_advance()
        try:
            self._wait(call)
        finally:
            activity.waiting = None
            activity.note_advance()

    def _wait(self, call: CollectiveCall) -> None:
        store, watchdog, everyone = self._store, self._watchdog, self._activity.world_size
        key = call.key
        try:
            arrived = 0 if watchdog.ended.is_set() else store.add(key, 1)
            if arrived == everyone and self._previous:
                store.delete_key(self._previous)  # nobody can be waiting there now
            while arrived < everyone and not watchdog.ended.is_set():
                watchdog.ended.wait(nap(time.monotonic() - call.since, everyone))
                arrived = 0 if watchdog.ended.is_set() else store.add(key, 0)
        except RuntimeError:  # torch's store errors
            arrived = 0
            watchdog.ended.wait(5 * self._activity.tick)
        self._previous = key
        if arrived < everyone:
            cause, _, advice = watchdog.verdict_for(call.name).partition("\nFix: ")
            raise ShardwrightError(cause, advice=advice and f"Fix: {advice}", code="ranks-missing")
