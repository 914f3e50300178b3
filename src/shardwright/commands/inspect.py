"""`inspect` from start to end."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from shardwright.checkpoint.batches import global_batch
from shardwright.checkpoint.conventions import ENGINE
from shardwright.checkpoint.findings import Finding, GoodFor, blocking_finding, good_for, worst_first
from shardwright.checkpoint.format import RankMap
from shardwright.checkpoint.names import own_names
from shardwright.checkpoint.state import CheckpointState
from shardwright.errors import ShardwrightError
from shardwright.runs.best import find_best
from shardwright.runs.saves import list_saves
from shardwright.runs.selection import Chosen, Paths, choose
from shardwright.runs.validation.hints import model_file_findings, world_size_findings
from shardwright.runs.validation.report import ValidationReport
from shardwright.runs.validation.structure import validate
from shardwright.serialization.pickled_tensors import as_number
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.paths import StoragePath
from shardwright.tensors import PRECISIONS, Shape, Tensor


@dataclass(frozen=True)
class Row:
    """One of a run's checkpoints. `problem` is the code of the finding that stops a resume."""

    path: str
    step: int | None
    stage: int | None
    world_size: int | None
    bytes: int
    good_for: GoodFor
    problem: str | None
    best: bool


@dataclass(frozen=True)
class InspectResult:
    """One save. A figure is None where the files that are left do not tell.

    Attributes:
        path: The tag folder, and `chosen` says why that one.
        release: That of the library that wrote it.
        world_size: The number of data-parallel ranks.
        kinds: What it is besides plain ZeRO, such as "pipeline".
        learning_rates: One for each of the optimizer's groups.
        good_for: By structure alone. `verify` checks the bytes.
        tensors: Only on request.
        checkpoints: Every save under the path given, by step, if there are several.
        format: How the files are laid out. `framework` repeats it where no framework is known to have saved them.
        best: The checkpoint that Trainer or Lightning recorded as the run's best, if it is still there.
    """

    path: str
    chosen: str
    framework: str
    release: str | None
    stage: int | None
    world_size: int | None
    kinds: tuple[str, ...]
    precision: str | None
    step: int | None
    samples: int | None
    global_batch: int | None
    learning_rates: tuple[float | None, ...]
    optimizer: str | None
    parameters: Parameters | None
    disk: DiskUse
    shards: tuple[RankMap, ...]
    good_for: GoodFor
    findings: tuple[Finding, ...]
    tensors: tuple[TensorRow, ...]
    checkpoints: tuple[Row, ...]
    format: str
    best: str | None


def inspect(
    path: str | os.PathLike[str], *, tag: str | None = None, tensors: bool = False, also: Paths = ()
) -> InspectResult:
    """Describe the checkpoint at `path`, however damaged, and list the others if `path` is a run folder.

    `tensors` adds every tensor's name, shape and role. `also` names further folders that hold more of the shards.
    """
    chosen = choose(path, tag, also)
    report = validate(chosen.save)
    header, state, format = report.header, report.state, chosen.save.format
    findings = [*report.findings, *world_size_findings(report, None), *model_file_findings(report, chosen.given)]
    findings += [each for save in chosen.other_models(tag) for each in validate(save).findings]
    findings += chosen.findings_besides(findings)
    best = found.save.path if (found := find_best(chosen.save, header)) else None
    return InspectResult(
        path=str(chosen.save.folder),
        chosen=chosen.reason,
        framework=format.name if report.framework is ENGINE else report.framework.name,
        release=header.release if header else None,
        stage=report.shards.partitioning.stage,
        world_size=report.world_size,
        kinds=report.shards.partitioning.kinds,
        precision=next((name for name, each in PRECISIONS.items() if header and each == header.precision), None),
        step=report.step,
        samples=header.samples if header else None,
        global_batch=global_batch(header) if header else None,
        learning_rates=learning_rates(state) if state else (),
        optimizer=optimizer_name(state) if state else None,
        parameters=parameters(state) if state else None,
        disk=disk_use(report),
        shards=rank_maps(report),
        good_for=good_for(findings),
        findings=worst_first(findings),
        tensors=tensor_rows(state) if state and tensors else (),
        checkpoints=_rows(chosen, report, best) if tag is None else (),
        format=format.name,
        best=str(best) if best else None,
    )


def _rows(chosen: Chosen, known: ValidationReport, best: StoragePath | None) -> tuple[Row, ...]:
    saves = list_saves(chosen.given) if chosen.given.is_dir() else []
    rows = []
    for save in saves if len(saves) > 1 else ():
        report = known if save.folder == known.save.folder else validate(save)
        several = sum(other.path == save.path for other in saves) > 1
        problem = blocking_finding(report.findings)
        rows.append(
            Row(
                path=str(save.folder if several else save.path),
                step=report.step,
                stage=report.shards.partitioning.stage,
                world_size=report.world_size,
                bytes=disk_use(report).total,
                good_for=report.good_for,
                problem=problem.code if problem else None,
                best=save.path == best,
            )
        )
    return tuple(rows)


Role = Literal["trained", "frozen", "buffer", "tied"]


@dataclass(frozen=True)
class Parameters:
    """Elements, with tied weights counted once, or in a pipeline once for each stage. The total omits buffers."""

    total: int
    trained: int
    frozen: int
    buffers: int


@dataclass(frozen=True)
class DiskUse:
    """Bytes by role.

    Attributes:
        working_copy: The trained weights again, in the training precision.
        waste: What else the tag folder holds: padding, pickles, repeats and stale shards. Unknown roles too.
        beside: The framework's files, any model file included.
    """

    total: int
    masters: int
    moments: int
    working_copy: int
    frozen: int
    buffers: int
    waste: int
    beside: int


@dataclass(frozen=True)
class TensorRow:
    name: str
    shape: Shape
    dtype: str
    role: Role
    tied_to: str | None


def tensor_rows(state: CheckpointState) -> tuple[TensorRow, ...]:
    weights, names = state.weights, own_names(state)
    return tuple(
        TensorRow(names[name], t.shape, t.dtype.name, _role(state, name), names.get(weights.tied.get(name, "")))
        for name, t in weights.tensors.items()
    )


def _role(state: CheckpointState, name: str) -> Role:
    weights = state.weights
    if name in weights.tied:
        return "tied"
    return "buffer" if name in weights.buffers else "frozen" if name in weights.frozen else "trained"


def _having(state: CheckpointState, role: Role) -> list[Tensor]:
    return [tensor for name, tensor in state.weights.tensors.items() if _role(state, name) == role]


def parameters(state: CheckpointState) -> Parameters:
    roles: tuple[Role, ...] = ("trained", "frozen", "buffer")
    trained, frozen, buffers = (sum(tensor.numel for tensor in _having(state, role)) for role in roles)
    return Parameters(trained + frozen, trained, frozen, buffers)


def disk_use(report: ValidationReport) -> DiskUse:
    save, state = report.save, report.state
    inside = 0 if save.unstarted else _size(save.folder)
    total = _size(save.path)
    masters = moments = copy = frozen = buffers = 0
    if state:
        trained, weights = state.optimizer, state.weights
        masters = _bytes(trained.masters.values())
        moments = _bytes(tensor for each in trained.state.values() for tensor in each.values())
        copy = _bytes(weights.working.values()) if state.optimizer.masters else _bytes(_having(state, "trained"))
        if trained.numbered is not None:  # naming its state takes tensor data, but counting it does not
            masters, copy = _bytes(trained.numbered_masters), _bytes(_having(state, "trained"))
            moments = _bytes(tensor for each in trained.numbered.values() for tensor in each.values() if tensor.shape)
        frozen, buffers = _bytes(_having(state, "frozen")), _bytes(_having(state, "buffer"))
    waste = max(inside - masters - moments - copy - frozen - buffers, 0)
    return DiskUse(total, masters, moments, copy, frozen, buffers, waste, total - inside)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _size(path: StoragePath, depth: int = 4) -> int:
    try:
        if path.is_dir() and not path.is_file():
            return sum(_size(entry, depth - 1) for entry in path.iterdir()) if depth else 0
        return path.size()
    except ShardwrightError:
        return 0


def rank_maps(report: ValidationReport) -> tuple[RankMap, ...]:
    damaged = {each.file.rpartition("/")[2] for each in report.findings if each.severity == "error"}
    return tuple(
        RankMap(kind, "".join("." if name is None else "x" if name in damaged else "#" for name in names))
        for kind, names in report.shards.files_by_rank.items()
    )


def learning_rates(state: CheckpointState) -> tuple[float | None, ...]:
    with contextlib.suppress(ShardwrightError), interpreting(state.header.file):
        rates = [as_number(group.settings.get("lr")) for group in state.optimizer.groups]
        return tuple(rate if rate is not None and math.isfinite(rate) else None for rate in rates)
    return ()


def optimizer_name(state: CheckpointState) -> str | None:
    """The config's word for it. A client's optimizer is not named in the files, so its state has to tell."""
    if state.optimizer.name:
        return state.optimizer.name
    settings = state.optimizer.groups[0].settings if state.optimizer.groups else {}
    states = (state.optimizer.numbered or state.optimizer.state).values()
    keys = {str(key) for each in states for key in each} - {"step"}
    if {"exp_avg", "exp_avg_sq"} <= keys:
        return "AdamW" if settings.get("decoupled_weight_decay") is True else "Adam or AdamW"
    if "nesterov" in settings:
        return "SGD"
    return f"one with {', '.join(sorted(keys))}" if keys else None
