"""The plan for a folder that DeepSpeed, and the framework around it, resume from."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from shardwright.checkpoint import resume_files
from shardwright.checkpoint.batches import Batch, advise, consequences, lightning_scaling, saved_batch, saved_config
from shardwright.checkpoint.format import WritePlan
from shardwright.checkpoint.names import LIGHTNING_KEY
from shardwright.checkpoint.state import ZeroState
from shardwright.commands.reshard.auxiliary import new_tag, other_models, surroundings
from shardwright.commands.reshard.read_back import prove_native
from shardwright.commands.reshard.recording import Recorder
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.writing import groups as optimizers
from shardwright.formats.deepspeed.writing import target as settings
from shardwright.formats.deepspeed.writing.files import NativeFiles
from shardwright.formats.deepspeed.writing.groups import (
    parameter_groups,
    rank_files,
    refuse_other_optimizers,
    used_round_robin,
)
from shardwright.formats.deepspeed.writing.target import TargetJob
from shardwright.launch.ds_config import DeepSpeedConfig
from shardwright.runs.opening import open_save
from shardwright.runs.saves import Save
from shardwright.runs.validation.frameworks import framework_of
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.paths import StoragePath
from shardwright.text import abbreviate, pluralize
from shardwright.transfer.sources import Raw


def plan_native(
    save: Save, contents: ZeroState, shown: object, world_size: int, stage: int | None, config: DeepSpeedConfig | None
) -> WritePlan:
    """`shown` is the output's name, for errors."""
    framework = framework_of(save, contents)
    if config and framework != "DeepSpeed":
        config = settings.filled_in(config)
    plan = _plan_tag(save, contents, shown, world_size, stage, config)
    steps, proofs = {new_tag(save): contents.model.step}, [plan.prove]
    others = other_models(save, framework)
    for other in others:
        its = open_save(other.folder).contents
        part = _plan_tag(other, its, shown, world_size, None, None)
        plan.files |= part.files
        steps[other.tag] = its.model.step
        proofs.append(part.prove)
        plan.notes.append(f"The model in {other.tag} keeps its stage and settings, on {pluralize(world_size, 'rank')}.")

    around = surroundings([save, *others], framework)
    changes = resume_files.changes_for(save.root, contents.model, world_size, plan.new_batch)
    plan.files |= {name: make for name, make in around.files.items() if name not in changes.dropped} | changes.files
    plan.files["latest"] = partial(Raw, new_tag(save).encode("utf-8", "surrogateescape"))
    plan.notes += changes.notes + around.notes
    recorder = Recorder(steps, world_size, "engine" if framework == "DeepSpeed" else framework.lower())
    plan.prove, plan.watch, plan.last = partial(_prove_all, proofs), recorder.watch, recorder.manifests
    return plan


def _prove_all(proofs: list[Callable[[StoragePath], None]], folder: StoragePath) -> None:
    for prove in proofs:
        prove(folder)


def _plan_tag(
    save: Save, contents: ZeroState, shown: object, world_size: int, stage: int | None, config: DeepSpeedConfig | None
) -> WritePlan:
    model, tag = contents.model, new_tag(save)
    if contents.layout == "plain":
        advice = "DeepSpeed loads it on any number of ranks as it is. For the weights, use `shardwright export`."
        raise UnsupportedError("was saved without ZeRO, so it has no partitions", file=save.folder, advice=advice)
    refuse_other_optimizers(contents, save.folder)
    with interpreting(model.path):
        saved = saved_config(model)
        configured = saved.round_robin_gradients is True if saved else None
        round_robin = used_round_robin(contents, rank_files(contents, save.folder), configured)
        groups = optimizers.fitted(parameter_groups(contents, round_robin), config or saved)
        batch = saved_batch(model, resume_files.trainer_micro_batch(save.root))
        new_batch, notes = _new_batch(batch, world_size, config, LIGHTNING_KEY in model.state)
        if saved and config:
            notes += optimizers.handovers(len(groups), saved, config, framework_of(save, contents))
        job = settings.new_job(contents, saved, round_robin, world_size, stage, config)
        job = settings.with_config(job, config or saved, new_batch)
        scaler, note = settings.loss_scaler(contents, job, config or saved)
        replaced: dict[str, Any] = {}
        if "loops" in model.state and LIGHTNING_KEY in model.state and batch and new_batch:
            replaced["loops"] = resume_files.lightning_loops(model.state["loops"], batch, new_batch)
        native = NativeFiles(contents, groups, job, scaler=scaler, replaced=replaced, keep_clipping=config is None)
    return WritePlan(
        files={f"{tag}/{name}": make for name, make in native.files().items()},
        prove=lambda folder: prove_native(folder / tag, shown, contents, groups, job, native),
        notes=[*notes, *filter(None, [note]), *_caveats(contents, job, native)],
        job=job,
        keep=settings.must_keep(job, None if config else saved, native.elastic),
        batch=batch,
        new_batch=new_batch,
    )


def _new_batch(
    old: Batch | None, ranks: int, config: DeepSpeedConfig | None, lightning: bool
) -> tuple[Batch | None, list[str]]:
    if old is None:
        return None, [
            "The checkpoint does not record its batch size. Keep ranks x micro-batch x accumulation as it was."
        ]
    given = (config.micro_batch_size, config.gradient_accumulation_steps) if config else (None, None)
    micro, accumulation = (value if isinstance(value, int) and value > 0 else None for value in given)
    if accumulation and not micro and old.total % (accumulation * ranks) == 0:
        micro = old.total // (accumulation * ranks)
    new, notes = advise(old, ranks, micro, lightning=lightning), []
    if lightning and (scaling := lightning_scaling(old, new) or lightning_scaling(old, advise(old, ranks, micro))):
        same = new.accumulation == old.accumulation
        notes.append(f"If a micro-batch of {new.micro} does not fit: {scaling}" if same else scaling)
    if change := consequences(old, new):
        notes.append(f"No accumulation keeps a batch of {old.total:,} on {pluralize(ranks, 'rank')}. {change}")
    total = config.train_batch_size if config else None
    if isinstance(total, int) and total > 0 and total != new.total and total % ranks == 0:
        theirs = Batch(total // ranks, 1, ranks)
    else:
        theirs = Batch(micro or new.micro, accumulation or new.accumulation, ranks)
    if theirs.total != new.total and (change := consequences(old, theirs)):
        notes.append(f"The config does not have the advised batch. If it stays so: {change}")
    return new, notes


def _caveats(contents: ZeroState, job: TargetJob, native: NativeFiles) -> list[str]:
    model, weights, notes = contents.model, contents.weights, list(contents.optimizer.notes)
    if native.elastic:
        notes.append(
            "This is an elastic save, with no optimizer settings: the job uses its own learning rate and so on."
        )
    if weights.frozen_saved is False or weights.missing:
        which = f" ({abbreviate(weights.missing)})" if weights.missing else ""
        notes.append(f"The source lacks its frozen weights{which}. The job must supply them, as it did before.")
    if native.module.strays and job.stage == 3 > contents.stage:
        notes.append(
            f"Neither trained nor frozen, and so written whole: {abbreviate(native.module.strays)}. Stage 3 "
            "cannot load "
            "such parameters: if these are any, freeze them, save again and reshard that."
        )
    if native.module.frozen and job.stage == 3 and model.release < (0, 9, 1):
        notes.append("At stage 3, DeepSpeed restores frozen weights only from release 0.9.1 on.")
    if model.release < (0, 6) and (job.stage == 3 or model.release < (0, 5, 10)):
        notes.append("The result needs DeepSpeed 0.6 or later: earlier releases lay their files out differently.")
    if contents.stage == 0 and job.bf16_optimizer:
        notes.append("Releases up to 0.18.4 also load the result at stage 0 in bf16, as the source was written.")
    return notes
