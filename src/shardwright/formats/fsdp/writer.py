"""The shards from which an unmodified FSDP job of Trainer, Accelerate or Lightning resumes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from shardwright.checkpoint.compatibility import require_recuttable
from shardwright.checkpoint.conventions import (
    ACCELERATE_FSDP,
    ENGINE,
    LIGHTNING,
    LIGHTNING_LOADERS,
    LIGHTNING_META,
    TRAINER,
)
from shardwright.checkpoint.state import CheckpointState, Partitioning
from shardwright.checkpoint.write_plan import WritePlan, WriteRequest
from shardwright.errors import UnsupportedError
from shardwright.formats.dcp.writer import DcpFiles, expected_of, state_dicts
from shardwright.formats.deepspeed.writing.groups import ParameterGroup
from shardwright.formats.deepspeed.writing.moments import rescaled
from shardwright.formats.fsdp.groups import trainers_groups
from shardwright.formats.state_dicts.contents import LEFT_OUT, NEW_JOB, without_adapter_name
from shardwright.serialization.inert import dig
from shardwright.serialization.pickled_tensors import pickled_tensor
from shardwright.serialization.torch_reader import interpreting
from shardwright.serialization.torch_writer import torch_file
from shardwright.tensors import Source, Tensor
from shardwright.transfer.outputs import LazyFiles

Makers = dict[str, Callable[[], Source]]
_OWN_GROUPS = "the optimizer that Trainer makes itself, with its two groups"


def plan_fsdp(source: CheckpointState, request: WriteRequest) -> WritePlan:
    framework, revision, ranks = request.framework, request.revision, request.world_size
    if framework is ENGINE:
        cause = "was not saved by Trainer, Accelerate or Lightning, so the new job's script decides what it loads"
        raise UnsupportedError(cause, file=source.folder, advice="Use --to dcp, and load it with dcp.load.")
    require_recuttable(source)
    batch, keep = revision.new_batch, ["the same optimizer groups, in the same order", "fp32 parameters"]
    # Lightning and DeepSpeed each divided the loss by the accumulation. Under FSDP only Lightning does.
    divided_twice = framework is LIGHTNING and source.partitioning.stage is not None
    if divided_twice and batch and (scale := revision.gradient_scale * batch.accumulation) != 1:
        source = _rescaled(source, scale)
        keep.append(f"any gradient clipping at {scale} times what it was")
    step = source.step if revision.step is None else revision.step
    with interpreting(source.header.file):
        if groups := trainers_groups(source) if framework is TRAINER else None:
            source, keep[0] = replace(source, optimizer=replace(source.optimizer, groups=groups)), _OWN_GROUPS
        state = state_dicts(source)
        whole = state["model"]
        expected = replace(expected_of(source), partitioning=Partitioning(ranks), step=step)
        if framework is TRAINER and any(name != without_adapter_name(name) for name in state["model"]):
            trained = state["optimizer"]["state"]  # Trainer saves and loads PEFT's adapter alone
            state["model"], whole = _adapter({n: t for n, t in state["model"].items() if n in trained})
            state.pop(LEFT_OUT, None)
            expected = replace(expected, tensors={key: t for key, t in expected.tensors.items() if key[1] in trained})
        facts = {NEW_JOB: (ranks, step, *((batch.total, batch.micro, batch.accumulation) if batch else [None] * 3))}
        facts |= {key: state[key] for key in state.keys() & {LEFT_OUT}}
        write = _lightning if framework is LIGHTNING else partial(_accelerate, whole=whole)
        files = write(source, request, state, facts)
    notes, origins = source.optimizer.notes, [0] * len(groups) if groups else None
    return WritePlan(LazyFiles(files), expected, None, keep, notes, revision.batch, batch, origins=origins)


def _adapter(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Under PEFT's keys for the DCP folder, and under the model's for the one file, as FSDP2 loads it.

    FSDP1 hands that file to PEFT, whose older releases would pass over the model's keys in silence. So it starts
    with a text under one of PEFT's keys, on which they fail. FSDP2 ignores it, and later releases overwrite it.
    """
    guard = {key: "Resume with SHARDED_STATE_DICT." for name in tensors if (key := without_adapter_name(name)) != name}
    return {without_adapter_name(name): t for name, t in tensors.items()}, dict([*guard.items()][:1]) | tensors


def _lightning(source: CheckpointState, request: WriteRequest, state: dict[str, Any], facts: dict[str, Any]) -> Makers:
    """`FSDPStrategy` and `ModelParallelStrategy` look for the weights under different keys, which share their bytes."""
    shards = DcpFiles(
        {"model": state["model"], "state_dict": state["model"], "optimizer_0": state["optimizer"], **facts}
    )
    rest = {
        key: v
        for key, v in {**source.header.client_state, **request.revision.entries}.items()
        if key != LIGHTNING_LOADERS
    }
    return {LIGHTNING_META: partial(torch_file, rest)} | shards.files()


def _accelerate(
    source: CheckpointState, request: WriteRequest, state: dict[str, Any], facts: dict[str, Any], whole: dict[str, Any]
) -> Makers:
    """A job loads only the form of its own `state_dict_type`, and Trainer's default is not Accelerate's. So both are
    written. `whole` is the model as its one file has it.
    """
    files: Makers = {
        f"{ACCELERATE_FSDP}.bin": partial(torch_file, _pickled(whole, {})),
        "optimizer.bin": partial(torch_file, _pickled(state["optimizer"], None)),
        **LazyFiles(DcpFiles({"optimizer": state["optimizer"]}).files()).makers("optimizer_0"),
        **LazyFiles(DcpFiles({"model": state["model"], **facts}).files()).makers(f"{ACCELERATE_FSDP}_0"),
    }
    if (scheduler := request.revision.entries.get("lr_scheduler", source.header.scheduler)) is not None:
        if dig(scheduler, "last_epoch") is None:
            cause = "has a schedule from DeepSpeed's config, which a job without DeepSpeed cannot load"
            raise UnsupportedError(
                cause, file=source.folder, advice="Use --to dcp, and set the schedule in the script."
            )
        files[request.framework.scheduler] = partial(torch_file, scheduler)
    return files


def _pickled(value: Any, made: dict[Tensor, Any] | None) -> Any:
    """With `made`, tied weights share a storage. Step counts must not, since each is added to in place."""
    if isinstance(value, Tensor):
        return pickled_tensor(value) if made is None else made.setdefault(value, pickled_tensor(value))
    return {key: _pickled(each, made) for key, each in value.items()} if isinstance(value, dict) else value


def _rescaled(source: CheckpointState, scale: Fraction) -> CheckpointState:
    old = source.optimizer
    new = replace(old, groups=[], state={name: {} for name in old.state})
    for group in old.groups:
        by_key: dict[str, dict[str, Tensor]] = {}
        for name in group.shapes:
            for key, tensor in old.state.get(name, {}).items():
                by_key.setdefault(key, {})[name] = tensor
        scaled = rescaled(ParameterGroup(group.shapes, by_key, group.settings, group.scalars), scale, source.folder)
        new.groups.append(replace(group, settings=scaled.settings))
        for key, named in scaled.tensors.items():
            for name, tensor in named.items():
                new.state[name][key] = tensor
    return replace(source, optimizer=new)
