"""`reshard` from start to end."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shardwright.checkpoint.format import WritePlan
from shardwright.checkpoint.state import ZeroState
from shardwright.commands.protect import protect_checkpoints, protect_runs, protect_sources, protect_strangers
from shardwright.errors import DamagedError, OutputError, UsageError
from shardwright.formats.dcp.writer import plan_dcp
from shardwright.formats.deepspeed.files import MAX_RANKS
from shardwright.formats.deepspeed.writing.groups import refuse_split_models
from shardwright.formats.deepspeed.writing.plan import plan_native
from shardwright.launch.ds_config import read_config
from shardwright.runs.opening import naming_a_whole_save, open_save
from shardwright.runs.saves import Save
from shardwright.runs.validation.frameworks import framework_of, resume_findings
from shardwright.runs.validation.structure import check_manifest
from shardwright.storage.addresses import Target, Where, target
from shardwright.storage.commit import check_output
from shardwright.storage.paths import LocalPath
from shardwright.tensors import PRECISIONS
from shardwright.text import abbreviate, pluralize
from shardwright.transfer.executor import Progress
from shardwright.transfer.outputs import Folder, write_outputs

#: Planning takes time for each rank, so a slip of the finger must not start it.
MAX_NEW_RANKS = min(1 << 16, MAX_RANKS)


@dataclass(frozen=True)
class ReshardResult:
    """What was written, or with `dry_run` would be.

    Attributes:
        source: The tag folder that was read, and `chosen` says why that one.
        stage: The new stage. It and `dtype` are None for DCP.
        files: Each file's size, by its path in the output. The manifest, a few kB, is not among them.
        samples: How many the run has consumed, if the checkpoint says.
        source_batch: The global batch until now. `global_batch` is the same if the new ranks can make it.
        micro_batch: For each rank of the new job, with `gradient_accumulation`.
        keep: Settings that the new job must have.
        unchecked: Source files that gave bytes which no checksum could vouch for.
    """

    source: str
    chosen: str
    source_stage: int
    source_world_size: int
    step: int
    output: str
    format: str
    stage: int | None
    world_size: int | None
    dtype: str | None
    files: Mapping[str, int]
    bytes: int
    dry_run: bool
    samples: int | None
    source_batch: int | None
    global_batch: int | None
    micro_batch: int | None
    gradient_accumulation: int | None
    keep: tuple[str, ...]
    unchecked: tuple[str, ...]
    notes: tuple[str, ...]


def reshard(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    world_size: int | None = None,
    stage: int | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    to: Literal["native", "dcp"] = "native",
    tag: str | None = None,
    also: Sequence[Where] = (),
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> ReshardResult:
    """Write the checkpoint at `path` to the folder `out`, for a job of `world_size` ranks, whole or not at all.

    `config` is that job's DeepSpeed config, as a path or a dict. The other options are those of
    `shardwright reshard`. `progress` is called with the bytes written and the bytes in all.
    """
    _check_arguments(world_size, stage, config, to)
    output, settings = target(out), None if config is None else read_config(config)
    opened = open_save(path, tag, also=also)
    save, contents = opened.save, opened.contents
    refuse_split_models(contents, save.folder)
    _protect(output, save, to, force)
    with naming_a_whole_save(opened.given, save):
        doubts = _doubts(save, contents, to)
        if to == "native" and world_size:
            plan = plan_native(save, contents, output, world_size, stage, settings)
        else:
            plan = plan_dcp(save, contents, output, world_size)
        protect_strangers(output, plan.files, checkpoint=True)
        sizes = {name: make().size for name, make in plan.files.items()}
        unchecked: list[str] = []
        if dry_run:
            check_output(output, folder=True, size=sum(sizes.values()), force=force)
        else:
            folder = Folder(sizes, lambda name: plan.watch(name, plan.files[name]()))
            written = write_outputs({output: folder}, force=force, progress=progress, last=plan.last, check=plan.prove)
            unchecked = written.unchecked
    if unchecked:
        plan.notes.append(f"Data from {pluralize(len(unchecked), 'file')} is unchecked: {abbreviate(unchecked, 1)}.")
    job, batch = plan.job, plan.new_batch
    return ReshardResult(
        source=str(save.folder),
        chosen=opened.reason,
        source_stage=contents.stage,
        source_world_size=contents.world_size,
        step=contents.model.step,
        output=str(output),
        format=to,
        stage=job.stage if job else None,
        world_size=world_size,
        dtype=next((name for name, dtype in PRECISIONS.items() if job and dtype == job.precision), None),
        files=sizes,
        bytes=sum(sizes.values()),
        dry_run=dry_run,
        samples=_samples(contents, plan),
        source_batch=plan.batch.total if plan.batch else None,
        global_batch=batch.total if batch else None,
        micro_batch=batch.micro if batch else None,
        gradient_accumulation=batch.accumulation if batch else None,
        keep=tuple(plan.keep),
        unchecked=tuple(unchecked),
        notes=(*doubts, *plan.notes),
    )


def _check_arguments(world_size: object, stage: object, config: object, to: object) -> None:
    if to not in ("native", "dcp"):
        raise UsageError(f"{to!r} is not a format to reshard to", advice="Choose native or dcp.")
    if world_size is None and to == "native":
        raise UsageError("the new job's size is missing", advice="Add --world-size N: its GPUs on all nodes together.")
    if world_size is not None and not (type(world_size) is int and 0 < world_size <= MAX_NEW_RANKS):
        advice = f"Give the new job's number of GPUs, from 1 to {MAX_NEW_RANKS:,}."
        raise UsageError(f"{world_size!r} is not a world size", advice=advice)
    if stage is not None and not (type(stage) is int and 1 <= stage <= 3):
        advice = "Choose 1, 2 or 3. For a job without ZeRO, take the weights with `shardwright export`."
        raise UsageError(f"{stage!r} is not a ZeRO stage to reshard to", advice=advice)
    if to == "dcp" and (stage is not None or config is not None):
        raise UsageError("a DCP checkpoint has no ZeRO stage or config", advice="Leave out --stage and --config.")


def _protect(output: Target, save: Save, to: str, force: bool) -> None:
    """`--force` may replace one checkpoint, such as an earlier result, but never a run of them."""
    protect_sources(output, save)
    inside = isinstance(output, Path) and isinstance(save.folder, LocalPath)
    if inside and Path(os.path.realpath(str(output))).is_relative_to(os.path.realpath(str(save.folder))):
        raise OutputError("is inside the source's tag folder", file=output, advice="Choose a folder outside it.")
    check_output(output, folder=True, force=force)
    (protect_checkpoints if to == "dcp" else protect_runs)(output)


def _doubts(save: Save, contents: ZeroState, to: str) -> list[str]:
    """The result gets a manifest of its own, so damage to the source must not pass into it unseen."""
    findings = check_manifest(save, ())[1]
    if to == "native":
        findings += resume_findings(save, framework_of(save, contents), contents, 0)
    findings = [each for each in findings if not each.code.startswith(("latest-", "manifest-", "beside-"))]
    for each in findings:
        if each.severity == "error":
            raise DamagedError(each.cause, file=each.file, advice=each.advice, code=each.code)
    return [f"{each.summary}." for each in findings]


def _samples(contents: ZeroState, plan: WritePlan) -> int | None:
    """Under tensor parallelism DeepSpeed counts a sample once for each rank that shares it."""
    state = contents.model.state
    if type(state.get("global_samples")) is int and state.get("mp_world_size", 1) == 1:
        return int(state["global_samples"])
    return plan.batch.total * contents.model.step if plan.batch else None
