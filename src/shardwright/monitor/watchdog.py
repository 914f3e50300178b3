"""The thread that notices a hang and has it explained. It talks through the job's store and makes no collective call.

Each tick a rank posts its state and reads one counter, whatever the size of the job. Only a rank that is itself held up
asks to investigate; the first to ask reads every state twice, some seconds apart, and posts the one report.
"""

from __future__ import annotations

import json
import logging
import threading
import time
from collections.abc import Callable

from shardwright.distributed.job import Job, node_name
from shardwright.monitor import report
from shardwright.monitor.activity import Activity, Sample
from shardwright.monitor.client import WatchdogClient
from shardwright.monitor.heartbeat_writer import say
from shardwright.monitor.rank_states import RankState
from shardwright.monitor.report import RankStates

_JUDGES = 3  # more than one, in case a judge dies
_HOST = "rank 0, or the launcher on its node,"


class Watchdog:
    """One rank's watchdog thread. `ended` is set once it has left the store: at exit, with a verdict, or because rank 0
    has gone.
    """

    def __init__(self, job: Job, activity: Activity, nccl: bool, abort: Callable[[], None]) -> None:
        self.ended = threading.Event()
        self._store, self._activity, self._abort = job.keys("watch"), activity, abort
        self._client = WatchdogClient(job, activity, nccl)
        self._patience = job.patience
        self._stop = threading.Event()
        self._broken_link = False
        self._keeps_vigil = False
        self._vigil: tuple[float, dict[int, RankState]] | None = None  # its start, and the reading then
        self._loss = False  # whether the last report was of a lost rank
        self._news = self._reports = 0
        self._verdict = ""
        self._reported: float | None = None
        self._inquiry: tuple[str, float, dict[int, RankState]] | None = (
            None  # the claim, its time, and the first reading
        )
        self._answered, self._complained = time.monotonic(), False
        self._client.post(activity.sample())
        threading.Thread(target=self._run, name="shardwright-watchdog", daemon=True).start()

    def note_broken_link(self) -> None:
        """The script has ended on an error that says a peer has gone. Its exit may still wait for a background save."""
        self._broken_link = True

    def close(self, broken_link: bool = False) -> None:
        """With `broken_link`, this rank is failing because another has vanished, and should find out which."""
        self._broken_link = broken_link
        self._stop.set()
        self.ended.wait(5 + 10 * self._activity.tick)

    def verdict_for(self, call: str) -> str:
        mine = self._activity.sample().beat
        return self._verdict or (
            f"Not all ranks can reach {call}:\n  rank {mine.rank}: ARRIVED at {mine.place} `{mine.code}`\n"
            f"  rank 0: MISSING, has ended\nFix: {call} is collective, so call it on every rank. "
            "If rank 0 was to go on, see the end of its log."
        )

    def check_store(self) -> None:
        """For another thread: a store whose host is frozen or cut off blocks ours, and raises nothing."""
        waited = time.monotonic() - self._answered
        frozen = waited > self._activity.options.hang_report and self._client.in_store and not self.ended.is_set()
        if frozen and not self._complained and self._client.speaks_for_machine:
            mine = self._activity.sample().beat
            text = f"The job's store has not answered for {waited:.0f} s: {_HOST} is frozen or cut off."
            self._activity.report = f"{text}\n  rank {mine.rank}: at {mine.place} `{mine.code}`"
            say(self._activity.report, logging.WARNING)
        self._complained = frozen

    def _run(self) -> None:
        try:
            while not self._client.sleep(self._stop):
                self._answered = time.monotonic()
                try:
                    if not self._tick():
                        break
                except Exception as error:
                    self._store.add("news", 0)  # raises too, if it is the store that has failed
                    self._activity.stumbled(error)
            else:
                self._client.post(self._activity.sample())
                if self._broken_link:
                    self._name_the_lost()
            self._client.leave(everyone=bool(self._verdict))
        except RuntimeError:  # torch's store errors
            expected = self._verdict or (self._stop.is_set() and not self._broken_link)
            if not expected and self._client.speaks_for_machine:
                self._activity.report = self._client.lost_host()
                say(self._activity.report, logging.ERROR)
        finally:
            if self._verdict and not self._activity.waiting and not self._stop.is_set():
                say(self._verdict, logging.ERROR)  # no exception can reach a thread that is inside a collective
                self._activity.error = self._verdict.partition("\n")[0].rstrip(":")
                self._activity.report = self._verdict
                self.ended.set()
                self._abort()
            self.ended.set()

    def _tick(self) -> bool:
        """Whether to go on."""
        sample = self._activity.sample()
        newly_dead = self._client.post(sample)
        self._read_news()
        if self._reported is not None and not self._activity.report and not self._verdict:
            say(f"The job is moving again, {time.monotonic() - self._reported:.0f} s after that report.")
            self._reported = None
        if newly_dead and not self._activity.waiting:
            self._publish(report.loss_report(self._client.survey()), loss=True)
        if self._broken_link:
            self._give_up_on_the_silent()
        if not self._verdict:
            self._investigate(sample)
        return not self._verdict and not (self._client.closing and not self._activity.waiting)

    def _read_news(self) -> None:
        news = self._store.add("news", 0)
        if news == self._news:
            return
        self._news = news
        self._client.refresh()
        while self._store.check([f"report/{self._reports}"]):
            text, node, self._loss = json.loads(self._store.get(f"report/{self._reports}"))
            self._reports += 1
            self._activity.report, self._inquiry = text, None
            if self._activity.rank == 0 and node != node_name():  # people watch the head node
                say(text, logging.WARNING)
        if self._store.check(["verdict"]):
            self._activity.report = self._verdict = self._store.get("verdict").decode()

    def _investigate(self, sample: Sample) -> None:
        options, call, now = self._activity.options, self._activity.waiting, time.monotonic()
        hopeless = call is not None and (
            self._client.someone_left or now - call.since > self._patience(options.timeout)
        )
        if call and hopeless and self._store.add(f"judge/{call.number}", 1) <= _JUDGES:
            survey = self._client.roll_call()
            if self._store.add(call.key, 0) < survey.world_size and self._activity.waiting is call:
                self._condemn(report.gate_report(survey, call.name, now - call.since, None))
            return
        listening = options.hang_report / 2
        head_start = 2 * self._activity.tick * (self._activity.rank > 0)  # a report by rank 0 need not be repeated
        if sample.overdue < head_start - listening or self._activity.report:
            self._drop_inquiry()
        elif self._inquiry is None:
            claim = f"claim/{self._reports}/{int(max(0, sample.overdue) // options.hang_report)}"
            if self._store.add(claim, 1) == 1:
                self._inquiry = claim, now, self._client.signs()
        elif sample.overdue >= 0 and now - self._inquiry[1] >= listening:
            earlier = self._inquiry[2]
            self._explain(self._client.survey(earlier), earlier, sample)
            self._drop_inquiry()

    def _explain(self, survey: RankStates, earlier: dict[int, RankState], sample: Sample) -> None:
        timeout, waited = self._patience(self._activity.options.timeout), sample.beat.time - sample.beat.advanced
        callers = [sign for rank, sign in survey.signs.items() if sign.call and not survey.is_absent(rank)]
        if (len(callers) == survey.world_size and len(survey.calls) == 1) or (survey.winding_down and not callers):
            return
        if callers:
            if (
                len({sign.call for sign in callers if sign.call == getattr(earlier.get(sign.beat.rank), "call", "")})
                > 1
            ):
                self._condemn(
                    report.gate_report(survey, callers[0].call, waited, None)
                )  # ranks that wait at two gates can never meet
            else:
                self._publish(report.gate_report(survey, callers[0].call, waited, timeout))
        elif all(sign.beat.advanced == survey.signs[rank].beat.advanced for rank, sign in earlier.items()):
            self._publish(report.stall_report(survey, sample.beat.step, waited))

    def _drop_inquiry(self) -> None:
        if self._inquiry:
            self._store.delete_key(self._inquiry[0])
            self._inquiry = None

    def _give_up_on_the_silent(self) -> None:
        """A node that is lost whole leaves no neighbour to see its ranks dead, so here silence counts as death."""
        now = time.monotonic()
        if self._vigil is None:
            self._keeps_vigil = self._store.add("vigil", 1) <= _JUDGES
            self._vigil = now, self._client.signs() if self._keeps_vigil else {}
        elif self._keeps_vigil and now - self._vigil[0] >= self._activity.options.hang_report:
            survey = self._client.survey(self._vigil[1])
            self._vigil = now, dict(survey.signs)
            if survey.silent:
                self._client.declare_gone(min(survey.silent))

    def _name_the_lost(self) -> None:
        self._read_news()
        if not (self._loss and self._activity.report) and self._store.add("mourner", 1) == 1:
            self._publish(report.loss_report(self._client.roll_call()), loss=True)

    def _publish(self, text: str, *, loss: bool = False) -> None:
        """Of two reports that cross, the first stands."""
        if text and self._store.add(f"author/{self._reports}", 1) == 1:
            self._store.set(f"report/{self._reports}", json.dumps([text, node_name(), loss]))
            self._store.add("news", 1)
            say(text, logging.WARNING)
            self._reported = None if loss else time.monotonic()
            self._read_news()

    def _condemn(self, text: str) -> None:
        self._store.compare_set("verdict", "", text)
        self._store.add("news", 1)
        self._read_news()
