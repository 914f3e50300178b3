"""Saves whose weights are not finite: an automatic resume passes over them."""

from __future__ import annotations

from typing import Any

from shardwright import formats
from shardwright.backends.deepspeed.values import weights_are_finite
from shardwright.checkpoint import finiteness
from shardwright.cluster.union import DistributedSave
from shardwright.distributed import phases
from shardwright.errors import DamagedError, UnsupportedError
from shardwright.runs.validation.values import ValueScan


def refuse_marked(union: DistributedSave) -> None:
    if finiteness.recorded_finite(union.manifest) is False:
        raise _diverged(union)


def refuse_loaded(union: DistributedSave, engine: Any) -> None:
    """Collective. For a save with no mark, once the engine has it."""
    unknown = finiteness.recorded_finite(union.manifest) is None
    if unknown and not union.channel.decide(lambda: weights_are_finite(engine), all, f"checking {union.folder}"):
        raise _diverged(union)


def refuse_stored(union: DistributedSave) -> None:
    """Collective. For a save with no mark, where the choice must be made before there is an engine."""

    def scan() -> bool:
        format = formats.detect([entry.name for entry in union.folder.iterdir()])
        try:
            state = format.read(union.folder) if format else None
        except UnsupportedError:  # a layout that only DeepSpeed can read is checked once it is loaded
            state = None
        if state is None:
            return True
        values = ValueScan(state, union.job.rank, union.job.world_size, weights_only=True)
        with phases.phase(what, loading=True) as phase:
            union.run(values.plan, phase.progress, checksummed=False, only=None)
        return not any(fault == "weights" for fault, _ in values.counts)

    what = f"checking {union.folder}"
    if finiteness.recorded_finite(union.manifest) is None and not union.channel.decide(scan, all, what):
        raise _diverged(union)


def _diverged(union: DistributedSave) -> DamagedError:
    advice = "The run had diverged when it saved. Resume from an earlier checkpoint, or name this one to load it."
    return DamagedError("has weights that are NaN or infinite", file=union.folder, advice=advice, code="non-finite")
