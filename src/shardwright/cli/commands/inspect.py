"""`shardwright inspect`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import click

from shardwright.cli import options
from shardwright.cli.output import Output, with_output
from shardwright.cli.reports import VERDICTS, finding_lines, table
from shardwright.commands.inspect import DiskUse, InspectResult, inspect
from shardwright.text import format_ranks, format_size, pluralize

_MAX_DRAWN = 64  # ranks; more are given as ranges

_FORMATS = {"DCP": "PyTorch Distributed Checkpoint", "FSDP": "PyTorch state dicts (FSDP or DDP)"}


@click.command("inspect")
@options.checkpoint
@options.tag
@options.also
@click.option("--tensors", is_flag=True, help="List every tensor.")
@with_output
def command(output: Output, **arguments: Any) -> None:
    """Say what a checkpoint is and what it is good for, without reading its tensors.

    For a run folder, list its checkpoints too.
    """
    result = inspect(**arguments)
    output.result(result, _lines(result))


def _lines(result: InspectResult) -> Iterator[str]:
    if result.checkpoints:
        rows: list[tuple[object, ...]] = [("Checkpoint", "Step", "Stage", "Ranks", "Size", "Good for", "")]
        for row in result.checkpoints:
            use = f"{row.good_for} ({row.problem})" if row.problem else row.good_for
            name, size = os.path.basename(row.path), format_size(row.bytes)
            rows.append((name, row.step, row.stage, row.world_size, size, use, "best" if row.best else ""))
        yield from (*table(rows), "")
    yield from table([(label, text) for label, text in _facts(result) if text])
    yield from finding_lines(result.findings)
    if result.tensors:
        yield ""
        yield from table(
            [(t.name, list(t.shape), t.dtype, f"tied to {t.tied_to}" if t.tied_to else t.role) for t in result.tensors]
        )


def _facts(result: InspectResult) -> Iterator[tuple[str, str]]:
    yield "Checkpoint", f"{result.path} ({result.chosen})"
    engine = f"DeepSpeed {result.release or ''}".strip()
    if result.format != "DeepSpeed":
        yield "Format", _FORMATS.get(result.format, result.format)
        yield "Saved by", result.framework * (result.framework != result.format)
    else:
        yield "Saved by", engine if result.framework == "DeepSpeed" else f"{result.framework}, with {engine}"
    stage = result.stage is not None and f"ZeRO stage {result.stage}"
    yield (
        "Job",
        _joined(stage, result.world_size and f"world size {result.world_size}", result.precision, *result.kinds),
    )
    samples = result.samples is not None and f"{pluralize(result.samples, 'sample')} seen"
    batch = result.global_batch and f"global batch {result.global_batch:,}"
    yield "Progress", _joined(result.step is not None and f"step {result.step}", samples, batch)
    rates = _joined(*dict.fromkeys(f"{rate:.6g}" for rate in result.learning_rates if rate is not None))
    yield "Optimizer", _joined(result.optimizer, rates and f"learning rate {rates}")
    if count := result.parameters:
        yield "Parameters", f"{count.total:,} ({count.trained:,} trained, {count.frozen:,} frozen)"
    uncounted = result.good_for == "resuming" and not (result.disk.masters or result.disk.moments or result.optimizer)
    yield "Disk", _disk(result.disk, result.precision, known=result.parameters is not None and not uncounted)
    for number, each in enumerate(result.shards):
        yield "" if number else "Shards", f"{_ranks(each.ranks)}  {each.files}"
    yield "Best of run", result.best or ""
    yield "Verdict", f"{VERDICTS[result.good_for]}, by its structure"


def _joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _disk(disk: DiskUse, precision: str | None, known: bool) -> str:
    roles = {
        "masters": disk.masters,
        "moments": disk.moments,
        "fp32 copy" if precision == "fp32" else "16-bit copy": disk.working_copy,
        "frozen": disk.frozen,
        "buffers": disk.buffers,
        "waste" if known else "shards": disk.waste,
        "other files": disk.beside,
    }
    parts = _joined(*(f"{role} {format_size(size)}" for role, size in roles.items() if size))
    return f"{format_size(disk.total)}: {parts}" if parts else format_size(disk.total)


def _ranks(ranks: str) -> str:
    words = {"#": "present", ".": "missing", "x": "damaged"}
    by_mark = {mark: [rank for rank, _ in run] for mark, run in groupby(sorted(enumerate(ranks), key=_mark), _mark)}
    legend = "; ".join(f"{words[mark]} {format_ranks(found)}" for mark, found in by_mark.items() if mark != "#")
    count = f"{ranks.count('#')} of {len(ranks)}" + (f" ({legend})" if legend and len(ranks) > 1 else "")
    if len(ranks) > _MAX_DRAWN:
        return count
    return f"[{' '.join(ranks[start : start + 8] for start in range(0, len(ranks), 8))}] {count}"


def _mark(pair: tuple[int, str]) -> str:
    return pair[1]
