"""Findings that take more than the shards: the run's other files, and the model files beside them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from shardwright.checkpoint import conventions
from shardwright.checkpoint.conventions import LIGHTNING, TRAINER, TRAINER_ARGUMENTS
from shardwright.checkpoint.findings import Finding, finding
from shardwright.errors import ShardwrightError
from shardwright.runs.history import number_in
from shardwright.runs.saves import Save, find_saves
from shardwright.runs.validation.report import ValidationReport
from shardwright.serialization.inert import Call, dig
from shardwright.serialization.torch_reader import open_torch_file
from shardwright.serialization.weights import WEIGHT_FILES, read_weights, weight_files
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Tensor
from shardwright.text import abbreviate, command, pluralize


def world_size_findings(report: ValidationReport, expected: int | None) -> Iterator[Finding]:
    """`expected` counts processes. With model parallelism, the number of data-parallel ranks passes too."""
    found, folder = report.world_size, report.save.folder
    processes = report.shards.processes
    if not found or report.thinned:
        return
    fix = command("doctor", "--", "LAUNCH", "COMMAND")
    if expected is not None:
        if expected not in (found, processes):
            cause = f"was saved by {pluralize(processes, 'rank')}, and {expected} were expected"
            yield finding("world-size-mismatch", folder, cause, _likely_mistake(report, processes, expected), fix)
        return
    for implied, sign in _implied(report):
        if implied not in (found, processes):
            cause = f"was saved by {pluralize(processes, 'rank')}, but {sign} {implied}"
            advice = f"Unless it was resized on purpose: {_likely_mistake(report, processes, implied)}"
            yield finding("world-size-mismatch", folder, cause, advice, fix, severity="warning")
            return


def _implied(report: ValidationReport) -> Iterator[tuple[int, str]]:
    save, found = report.save, report.world_size or 0
    ranks = [rank for entry in save.root.iterdir() if (rank := conventions.rng_rank(entry.name))]
    if ranks and max(ranks) >= found:
        yield max(ranks) + 1, "the RNG files beside it are of"
    with contextlib.suppress(ShardwrightError):
        arguments = open_torch_file(save.root / TRAINER_ARGUMENTS).value
        state = dig(arguments.state, "distributed_state") if isinstance(arguments, Call) else None
        recorded = dig(state.state, "num_processes") if isinstance(state, Call) else None
        if isinstance(recorded, int) and not report.manifest:  # reshard leaves this file as it was
            yield recorded, f"{TRAINER_ARGUMENTS} records"
    batch, micro, steps = report.header.batch_settings if report.header else (None, None, None)
    if batch and micro and steps:
        yield batch // (micro * steps), "the batch sizes in its config imply"
    if (previous := _previous(save)) and (count := _ranks_listed(previous)) > found:
        yield count, f"{previous.path.name}, of the same run, has the shards of"


def _previous(save: Save) -> Save | None:
    """By name, and only among folders that are named like this one."""
    stem, number = re.sub(r"\d+", "", save.path.name), number_in(save.name) or 0
    with contextlib.suppress(ShardwrightError):
        alike = [entry for entry in save.run.iterdir() if re.sub(r"\d+", "", entry.name) == stem and entry.is_dir()]
        earlier = [each for entry in alike for each in find_saves(entry) if (number_in(each.name) or 0) < number]
        return max(earlier, key=lambda each: number_in(each.name) or 0, default=None)
    return None


def _ranks_listed(save: Save) -> int:
    with contextlib.suppress(ShardwrightError):
        roles = (save.format.role_of(shard.name) for shard in save.shards())
        return max((role.rank + 1 for role in roles if role and role.optimizer and role.rank is not None), default=0)
    return 0


def _likely_mistake(report: ValidationReport, found: int, expected: int) -> str:
    if found == 1 and report.framework is LIGHTNING:
        return (
            "Under SLURM, Lightning starts no processes of its own, whatever `devices` says. "
            f"Launch with srun, and set --ntasks-per-node to the GPUs on a node, for {expected} tasks in all."
        )
    if found == 1:
        return (
            "The job ran as one process. It was started with plain python, or with one SLURM task, or saw one GPU; "
            "or --num_gpus came after the script's name, where the launcher never sees it."
        )
    if expected % found == 0:
        return (
            f"Probably 1 node of {expected // found} took part: the launcher did not find its hostfile, "
            "or each node started a job of its own, with no --nnodes."
        )
    return "Check the GPUs that were visible, the hostfile's slots, and that launcher flags precede the script's name."


def model_file_findings(report: ValidationReport, given: StoragePath) -> Iterator[Finding]:
    """Beside the shards, and in the run folder if that was named: Trainer saves the final model there."""
    save = report.save
    for folder in dict.fromkeys([save.root, *([given] if given == save.run else [])]):
        for file, code, cause in _model_faults(folder):
            if file in report.shards.records or (not save.format.tagged and not report.state):
                continue  # it is what the save was read from, and any fault has been reported
            if report.shards.records or report.good_for != "weights":
                advice = "The weights are in the shards. Export them; a resume does not use this file."
                yield finding(code, file, cause, advice, _rebuild(save, file))
            else:
                advice = "No shards are here to rebuild it from. Export another checkpoint of the run."
                yield finding(code, file, cause, advice, report.earlier, "nothing", "error")
    names = [entry.name for entry in save.root.iterdir()]
    needs_one = report.framework is TRAINER and save.format.tagged
    if needs_one and report.state and not any(name.startswith(WEIGHT_FILES) for name in names):
        cause = "is absent, as is any other model file. Older Trainers refuse to resume without one"
        advice = 'Only if a resume ends in "Can\'t find a valid checkpoint": export the weights under this name.'
        file = save.root / "pytorch_model.bin"
        yield finding("pytorch-model-bin-missing", file, cause, advice, command("export", save.folder, file))


def _rebuild(save: Save, file: StoragePath) -> str:
    adapter = ["--adapter"] if file.name.startswith("adapter_") else []
    return command("export", save.folder, file.parent / "exported", *adapter)


def _model_faults(folder: StoragePath) -> Iterator[tuple[StoragePath, str, str]]:
    files = {name: folder / name for name in WEIGHT_FILES if (folder / name).is_file() or (folder / name).is_dir()}
    try:
        files |= {file.name: file for file in weight_files(folder)}
    except ShardwrightError as error:
        yield folder, "model-file-damaged", f"the index of its model files {error.cause}"
    for file in files.values():
        if file.is_dir():
            cause = "is a folder where a file belongs: zero_to_fp32.py takes its second argument for a folder"
            yield file, "model-file-is-folder", cause
            continue
        try:
            tensors = read_weights(file)
        except ShardwrightError as error:
            yield file, "model-file-empty" if error.code == "file-empty" else "model-file-damaged", error.cause
            continue
        if not tensors:
            yield file, "model-file-empty", "holds no tensors: under ZeRO-3 the weights were not gathered for it"
        elif hollow := [name for name, tensor in tensors.items() if _is_placeholder(tensor)]:
            cause = f"has ZeRO-3's empty placeholders for {len(hollow)} of {pluralize(len(tensors), 'tensor')}"
            yield file, "model-file-placeholders", f"{cause} ({abbreviate(hollow, 2)})"


def _is_placeholder(tensor: Tensor) -> bool:
    return tensor.shape == (0,) and tensor.dtype.is_float
