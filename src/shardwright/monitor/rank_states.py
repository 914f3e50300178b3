"""What a rank tells the others through the store: its heartbeat, and what only a hang report needs."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardwright.distributed.channel import get_all
from shardwright.monitor import stacks
from shardwright.runs.heartbeats import HEARTBEAT, Heartbeat, process_state


@dataclass(frozen=True)
class RankState:
    """What one rank last posted. Two of one rank are equal only if it has posted nothing in between.

    Attributes:
        call: The collective call at whose gate the rank waits.
        moving: Its stack has changed lately.
        recorder: The flight recorder's counts of collectives entered and finished, for each process group.
        dump: Where its stacks are written if native code keeps the GIL.
        neighbours: What it sees of the next ranks on its machine, which may be unable to speak for themselves.
    """

    beat: Heartbeat
    count: int
    thread: int
    stack: int
    moving: bool
    call: str
    recorder: str
    dump: str
    neighbours: dict[str, list[Any]] = field(default_factory=dict)

    def encode(self) -> str:
        return json.dumps(vars(self) | {"beat": HEARTBEAT.fields(replace(self.beat, report=""))})

    @classmethod
    def decode(cls, data: bytes) -> RankState:
        fields = json.loads(data)
        return cls(**fields | {"beat": HEARTBEAT.convert(fields["beat"], None)})


def read_rank_states(store: Any, ranks: range | list[int]) -> dict[int, RankState]:
    """Those of `ranks` that have ever posted. `get` would wait for the rest."""
    if not ranks or not store.check([f"sign/{rank}" for rank in ranks]):
        ranks = [rank for rank in ranks if store.check([f"sign/{rank}"])]
    return dict(zip(ranks, map(RankState.decode, get_all(store, [f"sign/{rank}" for rank in ranks])), strict=True))


def examine(neighbour: RankState) -> list[Any] | None:
    """From outside its process: "gone", "stopped", or "native" and a position. None if nothing is amiss."""
    state = process_state(neighbour.beat)
    if state != "alive":
        return [state] if state else None
    with contextlib.suppress(OSError):
        dump = Path(neighbour.dump).read_text(errors="replace") if neighbour.dump else ""
        if position := stacks.dumped_position(dump, neighbour.thread):
            return ["native", *position]
    return None


def flight_recorder() -> str:
    """Only the counters: asking for the entries would query CUDA, which may be what hangs."""
    import torch

    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            groups = json.loads(getattr(torch._C._distributed_c10d, name)(False, False))["pg_status"]
            counts = [
                f"group {group}: entered {int(each['last_enqueued_collective'])}, "
                f"finished {max(0, int(each['last_completed_collective']))}"
                for group, each in sorted(groups.items())[:4]
            ]
            if counts:
                return "; ".join(counts)
    return ""
