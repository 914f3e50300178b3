"""A running job, and how each of its processes ended."""

import contextlib
import pickle
import signal
import time
from dataclasses import dataclass, field

import psutil

from tests.live.rank import DUMP_STACKS

POLL_SECONDS = 0.02
GRACE_SECONDS = 1  # after one rank fails, time for the others to report their side


class JobFailed(AssertionError):
    """Some rank failed or hung. The message holds each rank's status and last output."""


@dataclass(frozen=True)
class Outcome:
    """How one rank ended (under ``torchrun``: one node's launcher)."""

    name: str
    status: int  # as in subprocess: -9 after SIGKILL
    stopped: bool  # still running when the harness gave up on it
    value: object = field(repr=False)  # what the function returned, else None
    error: str  # the traceback of an uncaught exception, else ""
    stdout: str = field(repr=False)
    stderr: str = field(repr=False)

    @property
    def output(self):
        return self.stdout + self.stderr

    def describe(self):
        state = "still running, so stopped" if self.stopped else f"exit status {self.status}"
        lines = [*self.stdout.splitlines()[-15:], *self.stderr.splitlines()[-80:]]
        return "\n".join([f"----- {self.name}: {state} -----", *lines])


class Job:
    """The handle from ``Jobs.start`` and ``Jobs.torchrun``. Every wait shares the job's one deadline."""

    def __init__(self, processes, folders, port, timeout, *, forked):
        self.pids = [process.pid for process in processes]
        self._processes = processes
        self._folders = folders
        self._port = port
        self._deadline = time.monotonic() + timeout
        self._forked = forked
        self._descendants = set()
        self._outcomes = None

    def output(self, index):
        """What the rank has printed so far: stdout, then stderr."""
        return self._read(index, "stdout") + self._read(index, "stderr")

    def status(self, index):
        """The rank's exit status, or None while it runs."""
        return self._outcomes[index].status if self._outcomes else self._processes[index].poll()

    def signal(self, index, number):
        if self.status(index) is None:
            self._note_descendants()
            psutil.Process(self.pids[index]).send_signal(number)

    def wait_until(self, condition):
        """Return once ``condition()`` holds. Fails if the job ends or runs out of time first."""
        while True:
            over = not self._running() or time.monotonic() > self._deadline
            if condition():
                return
            if over:
                raise JobFailed(_report("the job never got to the awaited point", self.stop(dump_stacks=True)))
            time.sleep(POLL_SECONDS)

    def wait_for_output(self, index, text):
        self.wait_until(lambda: text in self.output(index))

    def wait(self):
        """Let every rank end by itself, up to the deadline, and return the outcomes. Never raises."""
        while self._running() and time.monotonic() < self._deadline:
            time.sleep(POLL_SECONDS)
        return self.stop(dump_stacks=True)

    def results(self):
        """Each rank's return value. Raises ``JobFailed`` soon after any rank fails."""
        while self._running() and time.monotonic() < self._deadline:
            if any(self.status(index) for index in range(len(self.pids))):
                self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
            time.sleep(POLL_SECONDS)
        outcomes = self.stop(dump_stacks=True)
        if any(outcome.status for outcome in outcomes):
            failed = any(outcome.status and not outcome.stopped for outcome in outcomes)
            raise JobFailed(_report("the job failed" if failed else "the job timed out", outcomes))
        return [outcome.value for outcome in outcomes]

    def stop(self, *, dump_stacks=False):
        """Kill whatever is left of the job, its ranks' own children included, and return the outcomes."""
        if self._outcomes is None:
            running = self._running()
            if running and dump_stacks and self._forked:
                for index in running:
                    self.signal(index, DUMP_STACKS)
                time.sleep(0.2)
            for index in running:
                self.signal(index, signal.SIGKILL)
            for process in self._descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            statuses = [process.wait() for process in self._processes]
            self._port.close()
            self._outcomes = []  # nothing is left to stop, even if a result fails to load
            self._outcomes = [self._outcome(i, status, i in running) for i, status in enumerate(statuses)]
        return self._outcomes

    def _running(self):
        return [index for index in range(len(self.pids)) if self.status(index) is None]

    def _note_descendants(self):
        """Find them before a signal can orphan them: torchrun puts each worker in a session of its own."""
        for index in self._running():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._descendants.update(psutil.Process(self.pids[index]).children(recursive=True))

    def _read(self, index, name):
        file = self._folders[index] / name
        return file.read_bytes().decode(errors="replace") if file.exists() else ""

    def _outcome(self, index, status, stopped):
        result = self._folders[index] / "result"
        value = pickle.loads(result.read_bytes()) if result.exists() else None
        texts = [self._read(index, name) for name in ("error", "stdout", "stderr")]
        return Outcome(f"{'rank' if self._forked else 'node'} {index}", status, stopped, value, *texts)


def _report(headline, outcomes):
    return "\n".join([headline, *(outcome.describe() for outcome in outcomes)])
