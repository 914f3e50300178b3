"""The text of a hang report: a headline, one line for each group of ranks, and the fix."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from shardwright.monitor.rank_states import RankState
from shardwright.monitor.stacks import Position, in_collective
from shardwright.runs.heartbeats import Heartbeat, format_duration
from shardwright.text import abbreviate, named_ranks

LOSS = "The job has lost a rank:"
_MAX_GROUPS = 12
_NCCL = {
    "NCCL_DEBUG": "NCCL_DEBUG=INFO shows the transport and its errors",
    "NCCL_SOCKET_IFNAME": "NCCL_SOCKET_IFNAME=<interface> picks the network between nodes",
    "NCCL_IB_DISABLE": "NCCL_IB_DISABLE=1 rules out InfiniBand",
    "NCCL_P2P_DISABLE": "NCCL_P2P_DISABLE=1 rules out GPU peer-to-peer (ACS, IOMMU)",
}
_BETWEEN_NODES = ("NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE")


class RankStates(NamedTuple):
    """What each rank last posted. `silent` ranks posted nothing while we listened, and have not said goodbye."""

    world_size: int
    signs: Mapping[int, RankState]
    silent: frozenset[int]
    seen: Mapping[int, list[Any]]
    nccl: bool

    @property
    def calls(self) -> set[str]:
        return {sign.call for rank, sign in self.signs.items() if sign.call and not self.is_absent(rank)}

    @property
    def ended(self) -> list[int]:
        return [rank for rank, sign in self.signs.items() if sign.beat.state != "running" or self.is_dead(rank)]

    @property
    def winding_down(self) -> bool:
        """Some ranks have finished and nobody waits for them: the rest are uploading a model, or the like."""
        states = {"absent" if self.is_absent(rank) else sign.beat.state for rank, sign in self.signs.items()}
        return states == {"running", "finished"} and not any(map(_in_collective, self.signs.values()))

    def is_dead(self, rank: int) -> bool:
        return self.seen.get(rank) == ["gone"] and self.signs[rank].beat.state == "running"

    def is_absent(self, rank: int) -> bool:
        return rank not in self.signs or rank in self.silent or self.is_dead(rank)


def gate_report(survey: RankStates, call: str, waited: float, timeout: float | None) -> str:
    """The report when some ranks wait at `call` for the others. `timeout` is None once they have given up."""

    def standing(rank: int) -> str:
        sign = survey.signs.get(rank)
        if absence := _absence(survey, rank):
            return f"MISSING, {absence}"
        assert sign is not None
        if sign.call == call:
            return f"ARRIVED at {_at(sign.beat)}"
        doing = f"calls {sign.call} instead" if sign.call else "still working" if sign.moving else "stands"
        return f"MISSING, {doing} at {_at(sign.beat)}"

    groups = _grouped(range(survey.world_size), standing)
    lines = [f"Not all ranks have reached {call} after {format_duration(waited)}:"]
    lines += _lines(sorted(groups.items(), key=lambda group: not group[0].startswith("ARRIVED")))
    if any(map(survey.is_absent, survey.signs)):
        lines += _absence_advice(survey)
    elif any(sign.beat.state == "failed" for sign in survey.signs.values()):
        lines.append("Fix: start with the error of the rank that failed.")
    else:
        lines.append(
            f"Fix: {call} is collective, so call it on every rank. Move it out of any `if rank == 0`, "
            "`is_main_process` or `should_save` block, and keep only the writing of its result there."
        )
    if timeout and not survey.ended and len(survey.calls) < 2:
        lines.append(
            f"If the missing ranks are only slow, all is well: they have {format_duration(timeout)} to arrive."
        )
    return "\n".join(lines)


def stall_report(survey: RankStates, step: int | None, waited: float) -> str:
    def standing(rank: int) -> tuple[str, int]:
        if absence := _absence(survey, rank):
            return absence, 0
        sign = survey.signs[rank]
        if sign.moving:
            return f"still working at {_at(sign.beat)}", 0
        return f"at {_at(sign.beat)}{f' in {sign.beat.inside}' if sign.beat.inside else ''}", sign.stack

    groups = _grouped(range(survey.world_size), standing)
    # Ranks in a collective wait for the others. Failing that, the few are more likely to be wrong than the many.
    odd = [key for key, ranks in groups.items() if _absence(survey, ranks[0])]
    waiting = [key for key, ranks in groups.items() if key not in odd and _in_collective(survey.signs[ranks[0]])]
    if not odd and len(groups) > 1:
        largest = max(map(len, groups.values()))
        odd = [key for key in groups if waiting and key not in waiting] or [
            k for k in groups if len(groups[k]) < largest
        ]
    ordered = sorted(groups, key=lambda key: key not in odd)
    lines = [f"No step for {format_duration(waited)}{'' if step is None else f' since step {step}'}:"]
    lines += _lines((f"{key[0]}{'  <-- look here' if key in odd else ''}", groups[key]) for key in ordered)
    if survey.world_size > 1:
        recorded = _grouped(survey.signs, lambda rank: "" if survey.is_absent(rank) else survey.signs[rank].recorder)
        lines += _lines(((text, ranks) for text, ranks in recorded.items() if text), "Flight recorder, ")
    if any(map(survey.is_absent, survey.signs)):
        lines += _absence_advice(survey)
    elif survey.ended:
        lines.append("Fix: every rank must make the same number of steps. Check that each gets as many batches.")
    elif len(groups) > 1:
        lines.append("Fix: every rank must make the same collective calls in the same order. See why these differ.")
    elif survey.nccl and survey.world_size > 1 and not any(sign.moving for sign in survey.signs.values()):
        one_node = len({sign.beat.host for sign in survey.signs.values()}) == 1
        tips = [
            tip for name, tip in _NCCL.items() if name not in os.environ and not (one_node and name in _BETWEEN_NODES)
        ]
        lines.append(f"All ranks stand at one place, so suspect the GPUs or the network. {'; '.join(tips)}".strip())
    lines.append("The job has not been stopped. If this wait is normal, raise attach's hang_report.")
    return "\n".join(lines)


def loss_report(survey: RankStates) -> str:
    """Names the ranks that have vanished. Empty if there are none."""
    groups = _grouped(filter(survey.is_absent, survey.signs), lambda rank: _absence(survey, rank))
    return "\n".join([LOSS, *_lines(groups.items()), *_absence_advice(survey)]) if groups else ""


def _absence(survey: RankStates, rank: int) -> str:
    """Why a rank cannot take part. Empty if it can."""
    sign, seen = survey.signs.get(rank), survey.seen.get(rank, [None])
    if sign is None:
        return "has not attached Shardwright to an engine"
    beat = sign.beat
    if beat.state != "running":
        return f"has failed: {beat.error}" if beat.error else f"has exited, last seen at {_at(sign.beat)}"
    if not survey.is_absent(rank):
        return ""
    if seen[0] == "native":
        frozen = Position(*seen[1:])
        return f"stuck in native code at {_at(frozen)}{f' in {frozen.inside}' if frozen.inside else ''}"
    state = {"gone": "DEAD", "stopped": "stopped by a signal"}.get(seen[0], "no answer")
    return f"{state} (on {beat.host}), last seen at {_at(sign.beat)}"


def _absence_advice(survey: RankStates) -> Iterator[str]:
    absent = list(filter(survey.is_absent, survey.signs))
    states = {survey.seen.get(rank, [None])[0] for rank in absent}
    hosts = abbreviate(sorted({survey.signs[rank].beat.host for rank in absent}))
    if "gone" in states:
        yield f"Fix: it was killed or crashed. See the end of its log, and `dmesg` on {hosts} for lack of memory."
    if "native" in states:
        yield "Fix: that call has not returned to Python. `py-spy dump --native` shows where it is."
    if "stopped" in states:
        yield "Fix: `kill -CONT` resumes a stopped process."
    if None in states:
        yield f"Fix: check {hosts}. A rank that is alive but stuck in native code prints its stack in its own log."


def _in_collective(sign: RankState) -> bool:
    return not sign.moving and in_collective(sign.beat.inside)


def _at(where: Heartbeat | Position) -> str:
    return f"{where.place} `{where.code}`" if where.code else where.place or "an unknown line"


def _grouped(ranks: Iterable[int], key: Callable[[int], Any]) -> dict[Any, list[int]]:
    groups: dict[Any, list[int]] = {}
    for rank in ranks:
        groups.setdefault(key(rank), []).append(rank)
    return groups


def _lines(groups: Iterable[tuple[str, list[int]]], lead: str = "  ") -> list[str]:
    lines = [f"{lead}{named_ranks(ranks)}: {text}" for text, ranks in groups]
    return lines if len(lines) <= _MAX_GROUPS else [*lines[:_MAX_GROUPS], f"  and {len(lines) - _MAX_GROUPS} more"]
