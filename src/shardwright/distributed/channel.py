"""How ranks agree: small values through the job's c10d store, with no collective call and in bounded time.

Each rank posts a value, rank 0 reads them all and posts one answer. That is a constant number of store calls for each
rank. Every rank fetches the answer, so it must not grow with their number: `gather` and `run` are for small jobs.
Nobody blocks inside the store, so Ctrl-C works and a shared connection is never held.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import pickle
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

from shardwright import errors
from shardwright.errors import ShardwrightError
from shardwright.text import named_ranks

T = TypeVar("T")
R = TypeVar("R")

_PIECE = 4 << 20  # the store refuses values over 8 MiB
_BATCH = 256  # keys in one request
_OWN_UP_AFTER = 10.0
_SPEAK_AFTER = 20.0
_JOIN_ADVICE = "Call shardwright.attach and save_model on every rank."


def nap(waited: float, askers: int) -> float:
    """Seconds until a waiting rank asks the store again. One thread serves all, so a large job must ask less often."""
    return 0.0001 + askers / 20_000 + min(0.1, waited / 16)


def get_all(store: Any, keys: Sequence[str]) -> list[bytes]:
    """The values of keys that exist."""
    return [value for start in range(0, len(keys), _BATCH) for value in store.multi_get(keys[start : start + _BATCH])]


class Channel:
    """Every rank must make the same calls on a channel, in the same order, from one thread at a time.

    Another thread adds to `gone` a rank whose process has ended, and then nobody waits for the timeout.
    """

    def __init__(self, store: Any, rank: int, world_size: int, timeout: float, gone: Collection[int] = ()) -> None:
        self._gone = gone
        self._store, self._rank, self._world_size = store, rank, world_size
        self.timeout = timeout
        self._round = 0
        self._hurried = False
        self._left: list[str] = []

    @contextlib.contextmanager
    def hurried(self) -> Iterator[None]:
        """A block in which a rank goes on as soon as it has an answer, and leaves its keys in the store.

        The ranks must meet again afterwards, on any channel, since rank 0 may host the store. Then they call `tidy`.
        """
        before, self._hurried = self._hurried, True
        try:
            yield
        finally:
            self._hurried = before

    def tidy(self) -> None:
        """Delete what `hurried` has left. Another thread may, if no call in such a block can end meanwhile."""
        left, self._left = self._left, []
        with contextlib.suppress(RuntimeError):  # the next call reports a store that is gone
            for key in left:
                self._store.delete_key(key)

    def gather(self, value: T, what: str) -> list[T]:
        """Each rank's value, by rank. `what` names the step in errors, as in "writing run/checkpoint-4"."""
        return self.decide(lambda: value, list, what)

    def run(self, work: Callable[[], T], what: str) -> list[T]:
        """Each rank's result of `work`. If it raises on any rank, the same error is raised on all."""
        return self.decide(work, list, what)

    def together(self, work: Callable[[], T], what: str) -> T:
        """As `run`, but the result stays on its rank, so it may be large."""
        mine: list[T] = []
        self.decide(lambda: mine.append(work()), len, what)
        return mine[0]

    def decide(self, work: Callable[[], T], choose: Callable[[list[T]], R], what: str) -> R:
        """Run `work` on every rank and `choose` on rank 0, with all the results. Every rank gets the choice."""
        return self._decide(work, choose, what, True)  # type: ignore[no-any-return]

    def tell(self, value: T, what: str, *, listens: bool) -> T | None:
        """Rank 0's `value` on each rank that `listens`. The others fetch none of it, so it may be large."""
        return self._decide(lambda: None, lambda _: value, what, listens)  # type: ignore[no-any-return]

    def _decide(self, work: Callable[[], Any], choose: Callable[[list[Any]], Any], what: str, listens: bool) -> Any:
        own: Exception | None = None
        try:
            posted = pickle.dumps((what, work(), None))
        except Exception as error:
            if getattr(error, "_round", None) == (id(self), self._round):
                raise  # from a call inside `work`, so every rank has it already
            own, posted = error, pickle.dumps((what, None, _describe(error)))
        self._round += 1
        try:
            choice, failure = pickle.loads(self._exchange(f"{self._round}/", posted, choose, what, own, listens))
        except RuntimeError as error:  # torch's store errors
            advice = "The rank or launcher that hosts the store has ended. Look for the first error in its log."
            cause = f"lost contact with the other ranks while {what}: {str(error).splitlines()[0]}"
            raise self._shared(ShardwrightError(cause, advice=advice, code="ranks-lost")) from own or error
        if failure:
            kind, cause, details = failure
            raise self._shared(kind(cause, **details)) from own
        return choice

    def _shared(self, error: ShardwrightError) -> ShardwrightError:
        vars(error)["_round"] = id(self), self._round
        return error

    def _exchange(
        self, base: str, posted: bytes, choose: Callable[..., Any], what: str, own: Exception | None, listens: bool
    ) -> bytes:
        store, awaited = self._store, base + ("go" if self._rank == 0 else "verdict")
        mine = self._post(f"{base}{self._rank}", posted)
        if store.add(f"{base}posted", 1) == self._world_size:
            store.set(f"{base}go", "1")
        if own and self.timeout > _OWN_UP_AFTER and not self._await(awaited, _OWN_UP_AFTER):
            # The others may be in a collective that this rank has left, and NCCL's timeout would end them unexplained.
            text = "Rank %d failed while %s, and waits to tell the others: %s"
            logging.getLogger("shardwright").error(text, self._rank, what, own, exc_info=own)
        proposed, verdict, common = "", "", []
        if not self._await(awaited, self.timeout):
            self._give_up(base, what)
        elif self._rank == 0 and not store.check([f"{base}verdict"]):
            proposed, answer = _answer(self._fetch([f"{base}{rank}" for rank in range(self._world_size)]), choose)
            common = self._post(base + proposed, answer)
            verdict = store.compare_set(f"{base}verdict", "", proposed).decode()
        verdict = verdict or store.get(f"{base}verdict").decode()
        if verdict != proposed:
            deaf = verdict == "choice" and not listens
            (answer,) = [pickle.dumps((None, None))] if deaf else self._fetch([base + verdict])
        common += [base + name for name in ("posted", "go", "verdict") if self._rank == 0]
        if self._hurried and verdict == "choice":
            self._left += mine + common
        else:
            if verdict == "failure":  # all have come this far, and perhaps no later save will tidy
                self.tidy()
            self._part(base, verdict, mine, common)
        return answer

    def _part(self, base: str, verdict: str, mine: list[str], common: list[str]) -> None:
        """Delete a round's keys. After a timeout they stay, for the ranks that are late."""
        store, in_time = self._store, not verdict.startswith("late")
        for key in mine if in_time else ():
            store.delete_key(key)
        if store.add(f"{base}read", 1) == self._world_size:
            store.set(f"{base}over", "1")
        # Rank 0 may host the store, so it leaves last.
        if self._rank == 0 and self._await(f"{base}over", self.timeout if in_time else 1):
            for key in {*common, base + verdict, f"{base}read", f"{base}over"}:
                store.delete_key(key)

    def _give_up(self, base: str, what: str) -> None:
        """Propose a timeout as the answer. The first proposal stands, so all ranks fail alike or none does."""
        if not self._store.check([f"{base}verdict"]):
            if self._gone:  # others may be missing too, but nobody has waited for them
                cause = f"{named_ranks(sorted(self._gone))} ended while {what}"
                error = ShardwrightError(cause, advice="See the end of that rank's log.", code="ranks-lost")
            else:
                late = [rank for rank in range(self._world_size) if not self._store.check([f"{base}{rank}"])] or [0]
                error = ShardwrightError(
                    f"{named_ranks(late)} did not answer within {self.timeout:g} s while {what}",
                    advice="Every rank must make this call. If it is only slow, raise attach's timeout.",
                    code="ranks-late",
                )
            self._post(f"{base}late{self._rank}", pickle.dumps((None, _describe(error))))
            self._store.compare_set(f"{base}verdict", "", f"late{self._rank}")
            self._store.set(f"{base}go", "1")

    def _await(self, key: str, timeout: float) -> bool:
        start = time.monotonic()
        while True:
            hopeless = bool(self._gone)  # first, since a rank that has its answer may well end
            if self._store.check([key]):
                return True
            waited = time.monotonic() - start
            if hopeless or waited > timeout:
                return False
            time.sleep(nap(waited, self._world_size if self._rank else 1))

    def _post(self, key: str, data: bytes) -> list[str]:
        """Returns the keys that it takes."""
        more = {f"{key}+{index}": start for index, start in enumerate(range(_PIECE, len(data), _PIECE))}
        for name, start in more.items():
            self._store.set(name, data[start : start + _PIECE])
        self._store.set(key, len(more).to_bytes(4, "big") + data[:_PIECE])
        return [key, *more]

    def _fetch(self, keys: list[str]) -> list[bytes]:
        values = []
        for key, first in zip(keys, get_all(self._store, keys), strict=True):
            more = range(int.from_bytes(first[:4], "big"))
            values.append(b"".join([first[4:], *(self._store.get(f"{key}+{index}") for index in more)]))
        return values


_Failure = tuple[type[ShardwrightError], str, dict[str, Any]]


def _describe(error: Exception) -> _Failure:
    if isinstance(error, ShardwrightError):
        kind = next(each for each in type(error).__mro__ if getattr(errors, each.__name__, None) is each)
        return kind, error.cause, {"file": error.file, "advice": error.advice, "code": error.code}
    return ShardwrightError, f"{type(error).__name__}: {error}", {"advice": "That rank's log has the traceback."}


def _answer(posted: list[bytes], choose: Callable[[list[Any]], Any]) -> tuple[str, bytes]:
    """What rank 0 posts, and under which key."""
    try:
        whats, values, failures = zip(*map(pickle.loads, posted), strict=True)
        if failed := [rank for rank, failure in enumerate(failures) if failure]:
            kind, cause, details = failures[failed[0]]
            if len(failed) < len(posted) or any(failure != failures[0] for failure in failures):
                also = f"; {named_ranks(failed[1:])} failed too" if failed[1:] else ""
                cause = f"{cause} (on rank {failed[0]}, while {whats[failed[0]]}{also})"
            return "failure", pickle.dumps((None, (kind, cause, details)))
        return "choice", pickle.dumps((choose(list(values)), None))
    except Exception as error:
        return "failure", pickle.dumps((None, _describe(error)))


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
            raise ShardwrightError(
                f"{missing()} did not join within {timeout:g} s", advice=_JOIN_ADVICE, code="ranks-late"
            )
        if speaks and waited > _SPEAK_AFTER:
            speaks = False
            logging.getLogger("shardwright").warning("Still waiting for %s to join. %s", missing(), _JOIN_ADVICE)
        time.sleep(nap(waited, world_size))
