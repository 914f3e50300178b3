"""`latest --follow`: each of a run's checkpoints as it becomes whole."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from shardwright.commands.latest import LatestResult, Skipped, first_blocking_finding, result_for
from shardwright.errors import DamagedError, ShardwrightError, UsageError
from shardwright.runs.history import oldest_first
from shardwright.runs.saves import Save, find_saves, one_each
from shardwright.runs.selection import Paths, one_run, run_history
from shardwright.storage.addresses import locate
from shardwright.storage.paths import DeniedError, StoragePath, UnreachableError
from shardwright.transfer.executor import Progress

_FIRST_RETRY = 10.0  # seconds until a save whose files look unchanged is judged again. It doubles each time


def follow(
    run: str | os.PathLike[str],
    *,
    quick: bool = False,
    also: Paths = (),
    interval: float = 2.0,
    waiting: Callable[[str], None] | None = None,
    progress: Progress | None = None,
) -> Iterator[LatestResult]:
    """The newest whole checkpoint under `run`, if it has one, and then each that becomes whole. It never ends.

    It looks every `interval` seconds, and less often where looking is slow. `waiting` is told once of each reason for
    a wait that may last: a folder that is not there yet, a host that has stopped answering, a save that stays damaged.
    """
    if not 0 < interval < 1e6:
        raise UsageError(f"{interval} is not an interval", advice="Give a positive number of seconds.")
    return _Follower(run, also, quick, waiting or (lambda _reason: None), progress).results(interval)


@dataclass
class _Pending:
    """A save that was not whole, the `files` that it had then, and when to judge it again if they stay the same."""

    files: object
    skipped: Skipped
    pause: float
    due: float


class _Follower:
    """A save is known by its path and its digest, since a job may write last.ckpt again and again."""

    def __init__(
        self,
        run: str | os.PathLike[str],
        also: Paths,
        quick: bool,
        waiting: Callable[[str], None],
        progress: Progress | None,
    ) -> None:
        self._run, self._also, self._quick, self._waiting, self._progress = run, also, quick, waiting, progress
        self._settled: dict[str, str] = {}
        self._pending: dict[str, _Pending] = {}
        self._told: set[str] = set()

    def results(self, interval: float) -> Iterator[LatestResult]:
        started = False
        while True:
            spent = 0.0
            try:
                clock, path = time.monotonic(), locate(self._run, self._also)  # a remote path remembers what it saw
                saves = self._unsettled(path)
                spent = time.monotonic() - clock
                yield from filter(None, map(self._judge, oldest_first(saves))) if started else self._first(path, saves)
                started = True
            except (UnreachableError, DamagedError) as error:  # or a job has deleted what was being listed
                if isinstance(error, DeniedError) or (isinstance(error, UnreachableError) and not started):
                    raise
                self._tell(error.summary)
            time.sleep(max(interval, 4 * spent))

    def _unsettled(self, path: StoragePath) -> list[Save]:
        if not path.is_dir():
            if path.is_file() or isinstance(path.not_found(), DeniedError):
                run_history(path)  # says what is wrong with it
            self._tell(f"{path} does not exist yet")
            return []
        saves = list(find_saves(path))
        fresh = [save for save in one_each(saves) if self._settled.get(str(save.path)) != save.digest]
        own = set(one_run(path, saves)) if fresh else set()
        self._settled |= {str(save.path): save.digest for save in fresh if save not in own or save.thinned}
        return [save for save in fresh if save in own and not save.thinned]

    def _first(self, path: StoragePath, saves: list[Save]) -> Iterator[LatestResult]:
        """As `latest` chooses. What is older is passed over for good, and what is newer may yet become whole."""
        line = run_history(path).line if saves else []
        older, found, skipped = {str(save.path): save for save in saves}, None, []
        for save in reversed(line):
            if not found and (own := older.pop(str(save.path), None)):
                found = self._judge(own)
                skipped += [pending.skipped] if (pending := self._pending.get(str(save.path))) else []
        self._settled |= {name: save.digest for name, save in older.items()}
        if found:
            yield replace(found, skipped=tuple(skipped))

    def _judge(self, save: Save) -> LatestResult | None:
        name, files = str(save.path), (save.digest, _sizes(save))
        pending = self._pending.get(name)
        same = pending if pending and pending.files == files else None
        if same and time.monotonic() < same.due:
            return None
        if finding := first_blocking_finding(save.models(), self._quick, self._progress):
            pause = 2 * same.pause if same else _FIRST_RETRY
            self._pending[name] = _Pending(files, Skipped(name, save.step, finding), pause, time.monotonic() + pause)
            if same:
                self._tell(f"{name} is not whole [{finding.code}] {finding.summary}")
            return None
        self._pending.pop(name, None)
        if replace(save).digest != save.digest:  # it was finished meanwhile, and would come up again
            return None
        self._settled[name] = save.digest
        return result_for(save)

    def _tell(self, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            self._waiting(reason)


def _sizes(save: Save) -> list[tuple[str, int]]:
    """Of its shards, and of the framework's files beside them."""
    sizes = []
    with contextlib.suppress(ShardwrightError):
        for file in (*save.shards(), *save.path.iterdir()):
            sizes.append((file.name, file.size() if file.is_file() else 0))
    return sizes
