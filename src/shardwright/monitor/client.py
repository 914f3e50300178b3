"""A watchdog's side of the job's store: it posts this rank's state, reads the others', and leaves in order."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Mapping
from dataclasses import replace

from shardwright.distributed.job import Job, launcher_hosts_store
from shardwright.monitor import report
from shardwright.monitor.activity import Activity, Sample
from shardwright.monitor.rank_states import RankState, examine, flight_recorder, read_rank_states
from shardwright.monitor.report import RankStates
from shardwright.monitor.stacks import FreezeDump, Position
from shardwright.runs.heartbeats import this_machine


class WatchdogClient:
    """For the watchdog's thread.

    Attributes:
        closing: Rank 0 is about to take the store away.
        someone_left: Some rank has ended, so no gate can open again.
        in_store: This thread is awake, and so may be waiting for the store.
    """

    def __init__(self, job: Job, activity: Activity, nccl: bool) -> None:
        self.closing = self.someone_left = self.in_store = False
        self._job, self._store, self._activity, self._nccl = job, job.keys("watch"), activity, nccl
        self._count, self._last = 0, Position()
        self._unmet = [rank for rank in (activity.rank - 1, activity.rank + 1) if 0 <= rank < activity.world_size]
        self._neighbours: dict[int, RankState] = {}
        self._buried: set[int] = set()
        self._dump: FreezeDump | None = None
        with contextlib.suppress(OSError):  # no temporary folder that can be written
            self._dump = FreezeDump()

    @property
    def speaks_for_machine(self) -> bool:
        """News about rank 0 is told once on each machine."""
        rank = self._activity.rank
        return rank == 1 or (rank > 1 and rank - 1 not in self._neighbours)

    def sleep(self, stop: threading.Event) -> bool:
        """Wait for one tick. With no neighbour to read its stacks, a frozen rank prints them."""
        alone, patience = not self._neighbours, self._activity.options.hang_report
        seconds = self._activity.tick + (patience if alone else patience / 3)
        self.in_store = False
        with self._dump.armed(seconds, to_stderr=alone) if self._dump else contextlib.nullcontext():
            stopped = stop.wait(self._activity.tick)
        self.in_store = True
        return stopped

    def post(self, sample: Sample) -> bool:
        """Whether this rank is the first to find a neighbour dead."""
        self._meet_neighbours()
        seen = {rank: found for rank, sign in self._neighbours.items() if (found := examine(sign))}
        beat, call = sample.beat, self._activity.waiting
        if beat.place:
            self._last = Position(beat.place, beat.code)
        self._count += 1
        sign = RankState(
            beat=replace(beat, place=self._last.place, code=self._last.code),
            count=self._count,
            thread=self._activity.thread,
            stack=sample.stack,
            moving=sample.moving,
            call=call.name if call else "",
            recorder="" if sample.moving else flight_recorder(),
            dump=self._dump.path if self._dump else "",
            neighbours={str(rank): found for rank, found in seen.items()},
        )
        self._store.set(f"sign/{beat.rank}", sign.encode())
        gone = [rank for rank, found in seen.items() if found == ["gone"] and rank not in self._buried]
        self._buried.update(gone)
        if gone:
            self.declare_gone(gone[0])
        return any([self._sign_off(rank) for rank in gone])  # noqa: C419 (each must be signed off)

    def declare_gone(self, rank: int) -> None:
        """No save waits for this rank any longer, on any other."""
        self._store.compare_set("first-gone", "", str(rank))
        self._store.add("news", 1)

    def refresh(self) -> None:
        self.closing, self.someone_left = (bool(self._store.check([key])) for key in ("closing", "someone-left"))
        if self._store.check(["first-gone"]):
            self._job.gone.add(int(self._store.get("first-gone")))

    def signs(self) -> dict[int, RankState]:
        return read_rank_states(self._store, range(self._activity.world_size))

    def survey(self, earlier: Mapping[int, RankState] | None = None) -> RankStates:
        signs = self.signs()
        silent = [rank for rank, sign in (earlier or {}).items() if sign.count == signs[rank].count]
        seen = {int(rank): found for sign in signs.values() for rank, found in sign.neighbours.items()}
        running = frozenset(rank for rank in silent if signs[rank].beat.state == "running")
        return RankStates(self._activity.world_size, signs, running, seen, self._nccl)

    def roll_call(self) -> RankStates:
        """Listen until every rank is accounted for, or for a few ticks."""
        earlier, deadline = self.signs(), time.monotonic() + 4 * self._activity.tick
        while True:
            self.post(self._activity.sample())
            survey = self.survey(earlier)
            if all(map(survey.is_dead, survey.silent)) or time.monotonic() > deadline:
                return survey
            time.sleep(self._activity.tick / 4)

    def leave(self, *, everyone: bool) -> None:
        """Rank 0 waits for the rest if it hosts the store, since torch prints a long warning for each lost connection.

        With `everyone` all ranks wait, so that each has the verdict before the launcher ends it for another's failure.
        """
        activity, store = self._activity, self._store
        hosts = activity.rank == 0 and not launcher_hosts_store()
        if hosts:
            store.set("closing", "1")
            store.add("news", 1)
        self._sign_off(activity.rank)
        deadline = time.monotonic() + 1 + 6 * activity.tick
        while (hosts or everyone) and store.add("signed-off", 0) < activity.world_size and time.monotonic() < deadline:
            if hosts and activity.state != "running":
                self.post(activity.sample())  # a neighbour may have died meanwhile
            time.sleep(0.005)
        if hosts and everyone:
            time.sleep(0.05)  # the others are asking the same question

    def lost_host(self) -> str:
        first = self._neighbours.get(0)
        if first and examine(first) == ["gone"]:
            return f"{report.LOSS}\n  rank 0: DEAD (on {first.beat.host})\nFix: it was killed or crashed. See its log."
        return f"{report.LOSS}\n  rank 0: the store on its node has gone\nFix: see the end of that rank's log."

    def _sign_off(self, rank: int) -> bool:
        if self._store.add(f"signed-off/{rank}", 1) > 1:
            return False
        self._store.set("someone-left", "1")
        self._store.add("news", 1)
        self._store.add("signed-off", 1)
        return True

    def _meet_neighbours(self) -> None:
        for rank, sign in read_rank_states(self._store, self._unmet).items():
            self._unmet.remove(rank)
            if sign.beat.machine and sign.beat.machine == this_machine():
                self._neighbours[rank] = sign
