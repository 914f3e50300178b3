"""`reshard` from start to end."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from shardwright import formats
from shardwright.checkpoint.batches import Batch
from shardwright.checkpoint.degrees import Degrees, asked_degrees
from shardwright.checkpoint.format import Format, Writing
from shardwright.checkpoint.position import recorded_position
from shardwright.checkpoint.resume_files import trainer_micro_batch
from shardwright.checkpoint.state import Header
from shardwright.checkpoint.write_plan import WriteRequest
from shardwright.commands.protect import mark_output, protect_checkpoint_folder, protect_sources
from shardwright.commands.reshard.lost_copy import noting_lost_copy
from shardwright.commands.reshard.model_config import find_model_config
from shardwright.commands.reshard.moving import plan_move
from shardwright.commands.reshard.plan import ReshardPlan, plan_reshard
from shardwright.commands.reshard.read_back import in_memory, read_back
from shardwright.commands.reshard.recording import ManifestRecorder
from shardwright.errors import OutputError, UsageError
from shardwright.launch.ds_config import read_config
from shardwright.runs.opening import naming_a_whole_save, open_save
from shardwright.runs.saves import Save
from shardwright.storage.addresses import Target, Where, target
from shardwright.storage.commit import check_output
from shardwright.storage.paths import LocalPath, StoragePath, local
from shardwright.storage.staging import is_marker
from shardwright.storage.union import UnionPath
from shardwright.tensors import PRECISIONS, Source
from shardwright.text import abbreviate, pluralize
from shardwright.transfer.executor import Progress
from shardwright.transfer.outputs import Folder, LazyFiles, write_outputs

#: Planning takes time for each rank, so a slip of the finger must not start it.
MAX_NEW_RANKS = 1 << 16
#: Warnings about the source that bear on the result.
_PASSED_ON = ("manifest-damaged", "save-only-model", "scheduler-missing", "lightning-state-missing")


@dataclass(frozen=True)
class ReshardResult:
    """What was written, or with `dry_run` would be.

    Attributes:
        source: The tag folder that was read, and `chosen` says why that one.
        source_world_size: The source's data-parallel ranks. Each had `source_pipeline_parallel` times
            `source_tensor_parallel` GPUs, whereas `world_size` counts all of the new job's.
        stage: The new stage. It and `dtype` are None for FSDP's formats.
        files: Each file's size, by its path in the output. The manifest, a few kB, is not among them.
        samples: How many the run has consumed, if the checkpoint says.
        source_batch: The global batch until now. `global_batch` is the one that the result is for.
        micro_batch: For each rank of the new job, with `gradient_accumulation`.
        new_step: The result's step. It is not `step` where Trainer needs another to find its place.
        keep: Settings that the new job must have.
        expert_parallel: The new job's degree, as are `pipeline_parallel` and `tensor_parallel`.
        unchecked: Source files that gave bytes which no checksum could vouch for.
    """

    source: str
    chosen: str
    source_stage: int | None
    source_world_size: int | None
    step: int | None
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
    new_step: int | None = None
    expert_parallel: int = 1
    pipeline_parallel: int = 1
    tensor_parallel: int = 1
    source_expert_parallel: int = 1
    source_pipeline_parallel: int = 1
    source_tensor_parallel: int = 1


def reshard(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    world_size: int | None = None,
    stage: int | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    expert_parallel: int | None = None,
    pipeline_parallel: int | None = None,
    tensor_parallel: int | None = None,
    pipeline_parts: Sequence[int] | None = None,
    model_config: str | os.PathLike[str] | None = None,
    model_parameters: Literal["list", "generator"] | None = None,
    global_batch: int | None = None,
    schedule: Literal["steps", "epochs"] | None = None,
    to: Literal["native", "dcp", "fsdp"] | None = None,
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
    _check_arguments(world_size, stage, to)
    _check_batch(global_batch, schedule)
    listed = _lists_parameters(model_parameters)
    output, settings = target(out), None if config is None else read_config(config)
    degrees = asked_degrees(expert_parallel, pipeline_parallel, tensor_parallel, pipeline_parts, settings)
    # The result gets a manifest of its own, so damage to the source's other files must not pass into it unseen.
    opened = open_save(path, tag, also=also, auxiliary=to != "dcp", any_model=to != "dcp")
    save, state = opened.save, opened.state
    name = to or _same_format(save)
    format, world_size = formats.FORMATS[name], world_size or (state.header.processes if to == "fsdp" else None)
    _check_request(format.writing, world_size, bool(stage) or config is not None, bool(global_batch or schedule))
    degrees = degrees if format.writing.zero else _unsplit(degrees)
    if settings and "autoep" in state.partitioning.kinds:  # a config that does not enable it is for plain ZeRO
        degrees = replace(degrees, expert=degrees.expert or 1)
    _protect(output, save, force)

    with naming_a_whole_save(opened.given, save):
        request = WriteRequest(opened.report.framework, world_size, stage, settings, trainer_micro_batch(save.root))
        find_config = partial(find_model_config, opened, model_config)
        request = replace(request, degrees=degrees, model_config=find_config, lists_parameters=listed)
        moves = format.writing.continues and not (format.writing.recuts and save.format is format)
        plan = (plan_move if moves else plan_reshard)(opened, format, request, global_batch, schedule)
        plan = noting_lost_copy(plan, opened)
        protect_checkpoint_folder(output, "reshard", plan.files)
        sizes = {name: source.size for name, source in plan.files.items()}
        if dry_run:
            check_output(output, folder=True, size=sum(sizes.values()), force=force)
        unchecked = [] if dry_run else _write(plan, format, request, output, sizes, force, progress, save.mode())

    doubts = [each for each in opened.report.findings if each.code in _PASSED_ON]
    notes = [*(f"{each.summary}." for each in doubts), *plan.notes]
    if unchecked:
        notes.append(f"Data from {pluralize(len(unchecked), 'file')} is unchecked: {abbreviate(unchecked, 1)}.")
    chosen, batch = plan.chosen, plan.chosen.new_batch
    before, parallel = state.partitioning.parallel, chosen.expected.partitioning.parallel
    position = recorded_position(save.manifest, save.folder)
    return ReshardResult(
        source=str(save.folder),
        chosen=opened.reason,
        source_stage=state.partitioning.stage,
        source_world_size=state.partitioning.world_size,
        step=state.step,
        output=str(output),
        format=name,
        stage=chosen.expected.partitioning.stage,
        world_size=world_size,
        dtype=next((name for name, dtype in PRECISIONS.items() if dtype == chosen.precision), None),
        files=sizes,
        bytes=sum(sizes.values()),
        dry_run=dry_run,
        samples=position.samples if position else _samples(state.header, chosen.batch),
        source_batch=chosen.batch.total if chosen.batch else None,
        global_batch=batch.total if batch else None,
        micro_batch=batch.micro if batch else None,
        gradient_accumulation=batch.accumulation if batch else None,
        new_step=chosen.expected.step,
        expert_parallel=parallel.expert,
        pipeline_parallel=parallel.pipeline,
        tensor_parallel=parallel.tensor,
        source_expert_parallel=before.expert,
        source_pipeline_parallel=before.pipeline,
        source_tensor_parallel=before.tensor,
        keep=tuple(chosen.keep),
        unchecked=tuple(unchecked),
        notes=tuple(notes),
    )


def _check_arguments(world_size: object, stage: object, to: object) -> None:
    if to not in (None, "native", "dcp", "fsdp"):
        raise UsageError(f"{to!r} is not a format to reshard to", advice="Choose native, fsdp or dcp.")
    if world_size is not None and not (type(world_size) is int and 0 < world_size <= MAX_NEW_RANKS):
        advice = f"Give the new job's number of GPUs, from 1 to {MAX_NEW_RANKS:,}."
        raise UsageError(f"{world_size!r} is not a world size", advice=advice)
    if stage is not None and not (type(stage) is int and 1 <= stage <= 3):
        advice = "Choose 1, 2 or 3. For a job without ZeRO, take the weights with `shardwright export`."
        raise UsageError(f"{stage!r} is not a ZeRO stage to reshard to", advice=advice)


def _same_format(save: Save) -> str:
    name = next((name for name, each in formats.FORMATS.items() if each is save.format), None)
    if name is None or not save.format.writing.recuts:
        cause = "loads on any number of ranks as it is, so there is only another format to reshard it to"
        raise UsageError(cause, file=save.folder, advice="Add --to native for DeepSpeed, or --to fsdp or --to dcp.")
    return name


def _check_request(writing: Writing, world_size: int | None, zero: bool, batch: bool) -> None:
    """`zero` and `batch` are whether options for those were given."""
    if world_size is None and writing.sized:
        raise UsageError("the new job's size is missing", advice="Add --world-size N: its GPUs on all nodes together.")
    if zero and not writing.zero:
        raise UsageError("only DeepSpeed's files have a ZeRO stage or config", advice="Leave out --stage and --config.")
    if batch and not writing.continues:
        raise UsageError(
            "these files have no place in the data to keep", advice="Leave out --global-batch and --schedule."
        )


def _unsplit(degrees: Degrees) -> Degrees:
    if degrees != Degrees():
        advice = "Leave out --expert-parallel, --pipeline-parallel, --pipeline-parts and --tensor-parallel."
        raise UsageError("only DeepSpeed's files can split the model among the ranks", advice=advice)
    return Degrees(expert=1, pipeline=1, tensor=1)


def _check_batch(global_batch: object, schedule: object) -> None:
    if global_batch is not None and not (type(global_batch) is int and global_batch > 0):
        advice = "Give the new job's ranks x micro-batch x accumulation."
        raise UsageError(f"{global_batch!r} is not a global batch", advice=advice)
    if schedule not in (None, "steps", "epochs"):
        raise UsageError(f"{schedule!r} is not what a schedule is measured in", advice="Choose steps or epochs.")


def _lists_parameters(given: object) -> bool | None:
    if given not in (None, "list", "generator"):
        raise UsageError(f"{given!r} is no way to give model_parameters", advice="Choose list or generator.")
    return None if given is None else given == "list"


def _protect(output: Target, save: Save, force: bool) -> None:
    """The checks of the output that need no plan."""
    protect_sources(output, save)
    on_disk = isinstance(output, Path) and isinstance(save.folder, LocalPath)
    if on_disk and Path(os.path.realpath(str(output))).is_relative_to(os.path.realpath(local(save.folder))):
        raise OutputError("is inside the source's tag folder", file=output, advice="Choose a folder outside it.")
    check_output(output, folder=True, force=force)


def _write(
    plan: ReshardPlan,
    format: Format,
    request: WriteRequest,
    output: Target,
    sizes: Mapping[str, int],
    force: bool,
    progress: Progress | None,
    mode: int,
) -> list[str]:
    """Returns the source files that gave bytes which no checksum covers."""
    recorder = ManifestRecorder(plan, request.world_size or 1, request.framework.key)

    def watched(name: str) -> Source:
        return recorder.watch(name, plan.files[name]) if format.writing.manifest else plan.files[name]

    def check(staged: StoragePath) -> None:
        # An object store is given the files that readers look for only after this.
        markers = filter(is_marker, plan.files) if "" in plan.saves else ()
        held = {name: in_memory(name, plan.files[name]) for name in markers}
        for tag, each in plan.saves.items():
            read_back(staged / tag if tag else UnionPath([staged], held), format, each.expected, output)
        mark_output(staged, "reshard")

    last = recorder.manifests if format.writing.manifest else None
    folder = Folder(LazyFiles({name: partial(watched, name) for name in plan.files}), sizes)
    return write_outputs({output: folder}, force=force, progress=progress, last=last, check=check, mode=mode).unchecked


def _samples(header: Header, batch: Batch | None) -> int | None:
    if header.samples is not None:
        return header.samples
    return batch.total * (header.step or 0) if batch else None
