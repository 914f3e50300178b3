"""`inspect` from start to end."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shardwright.checkpoint.findings import Finding, GoodFor, blocking_finding, good_for, worst_first
from shardwright.checkpoint.names import own_names
from shardwright.checkpoint.state import ZeroState
from shardwright.errors import ShardwrightError
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.runs.saves import list_saves
from shardwright.runs.selection import Chosen, Paths, choose
from shardwright.runs.validation.hints import model_file_findings, world_size_findings
from shardwright.runs.validation.structure import ValidationReport
from shardwright.serialization.inert import as_dict, dig, is_dict
from shardwright.serialization.pickled_tensors import as_number, as_view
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


@dataclass(frozen=True)
class InspectResult:
    """One save. A figure is None where the files that are left do not tell.

    Attributes:
        path: The tag folder, and `chosen` says why that one.
        release: DeepSpeed's.
        world_size: The number of data-parallel ranks.
        kinds: What it is besides plain ZeRO, such as "pipeline".
        learning_rates: One for each of the optimizer's groups.
        good_for: By structure alone. `verify` checks the bytes.
        tensors: Only on request.
        checkpoints: Every save under the path given, oldest first, if there are several.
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


def inspect(
    path: str | os.PathLike[str], *, tag: str | None = None, tensors: bool = False, also: Paths = ()
) -> InspectResult:
    """Describe the checkpoint at `path`, however damaged, and list the others if `path` is a run folder.

    `tensors` adds every tensor's name, shape and role. `also` names further folders that hold more of the shards.
    """
    chosen = choose(path, tag, also)
    survey = ValidationReport(chosen.save)
    model, contents = survey.model, survey.contents
    findings = [*survey.findings, *world_size_findings(survey, None), *model_file_findings(survey, chosen.given)]
    findings += [each for each in chosen.findings if not any(each.code == other.code for other in findings)]
    samples = model and model.state.get("global_samples")
    return InspectResult(
        path=str(chosen.save.folder),
        chosen=chosen.reason,
        framework=survey.framework,
        release=model.version if model else None,
        stage=_stage(survey),
        world_size=survey.world_size or None,
        kinds=contents.kinds if contents else (),
        precision=next((name for name, each in PRECISIONS.items() if each == survey.precision), None),
        step=survey.step,
        samples=samples if type(samples) is int else None,
        global_batch=global_batch(model) if model else None,
        learning_rates=learning_rates(contents) if contents else (),
        optimizer=optimizer_name(contents) if contents else None,
        parameters=parameters(contents) if contents else None,
        disk=disk_use(survey),
        shards=rank_maps(survey),
        good_for=good_for(findings),
        findings=worst_first(findings),
        tensors=tensor_rows(contents) if contents and tensors else (),
        checkpoints=_rows(chosen, survey) if tag is None else (),
    )


def _stage(survey: ValidationReport) -> int | None:
    if survey.contents:
        return survey.contents.stage
    if any(shards.rank_models for shards in survey.tag.groups.values()):
        return 3
    return survey.model.configured_stage if survey.model else None


def _rows(chosen: Chosen, known: ValidationReport) -> tuple[Row, ...]:
    saves = list_saves(chosen.given) if chosen.given.is_dir() else []
    rows = []
    for save in saves if len(saves) > 1 else ():
        survey = known if str(save.folder) == str(known.save.folder) else ValidationReport(save)
        several = sum(str(other.path) == str(save.path) for other in saves) > 1
        problem = blocking_finding(survey.findings)
        rows.append(
            Row(
                path=str(save.folder if several else save.path),
                step=survey.step,
                stage=_stage(survey),
                world_size=survey.world_size or None,
                bytes=disk_use(survey).total,
                good_for=survey.good_for,
                problem=problem.code if problem else None,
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
class RankMap:
    """One kind of file, with a character for each rank: "#" is there, "." is missing, and "x" is damaged."""

    files: str
    ranks: str


@dataclass(frozen=True)
class TensorRow:
    name: str
    shape: Shape
    dtype: str
    role: Role
    tied_to: str | None


def tensor_rows(contents: ZeroState) -> tuple[TensorRow, ...]:
    weights, names = contents.weights, own_names(contents)
    return tuple(
        TensorRow(names[name], t.shape, t.dtype.name, _role(contents, name), names.get(weights.tied.get(name, "")))
        for name, t in weights.tensors.items()
    )


def _role(contents: ZeroState, name: str) -> Role:
    weights = contents.weights
    if name in weights.tied:
        return "tied"
    return "buffer" if name in weights.buffers else "frozen" if name in weights.frozen else "trained"


def _having(contents: ZeroState, role: Role) -> list[Tensor]:
    return [tensor for name, tensor in contents.weights.tensors.items() if _role(contents, name) == role]


def parameters(contents: ZeroState) -> Parameters:
    roles: tuple[Role, ...] = ("trained", "frozen", "buffer")
    trained, frozen, buffers = (sum(tensor.numel for tensor in _having(contents, role)) for role in roles)
    return Parameters(trained + frozen, trained, frozen, buffers)


def disk_use(survey: ValidationReport) -> DiskUse:
    save, contents = survey.save, survey.contents
    inside = _size(save.folder) if str(save.folder) != str(save.root) else 0
    total = _size(save.path)
    masters = moments = copy = frozen = buffers = 0
    if contents:
        trained, weights = contents.optimizer, contents.weights
        masters = _bytes(trained.masters.values())
        moments = _bytes(tensor for state in trained.state.values() for tensor in state.values())
        copy = _bytes(weights.working.values()) if contents.optimizer.masters else _bytes(_having(contents, "trained"))
        if contents.layout == "plain":  # naming its state takes tensor data, but counting it does not
            optimizer = _plain_optimizer(contents)
            masters, moments, copy = *optimizer, _bytes(_having(contents, "trained"))
        frozen, buffers = _bytes(_having(contents, "frozen")), _bytes(_having(contents, "buffer"))
    waste = max(inside - masters - moments - copy - frozen - buffers, 0)
    return DiskUse(total, masters, moments, copy, frozen, buffers, waste, total - inside)


def _plain_optimizer(contents: ZeroState) -> tuple[int, int]:
    wrapper = contents.optimizer.wrapper
    with contextlib.suppress(ShardwrightError), interpreting(contents.model.path):
        masters = [*wrapper.get("fp32_groups_flat", ()), *(x for g in wrapper.get("fp32_groups", ()) for x in g)]
        states = [value for state in _plain_states(contents) for value in state.values()]
        return _pickled_bytes(masters), _pickled_bytes(states)
    return 0, 0


def _plain_states(contents: ZeroState) -> list[dict[Any, Any]]:
    wrapper = contents.optimizer.wrapper
    numbered = dig(wrapper.get("optimizer_state_dict", wrapper), "state")
    return [as_dict(state) for state in as_dict(numbered).values() if is_dict(state)] if is_dict(numbered) else []


def _pickled_bytes(values: Iterable[object]) -> int:
    return sum(math.prod(view.shape) * view.dtype.itemsize for view in map(as_view, values) if view and view.shape)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _size(path: StoragePath, depth: int = 4) -> int:
    try:
        if path.is_dir():
            return sum(_size(entry, depth - 1) for entry in path.iterdir()) if depth else 0
        return path.size()
    except ShardwrightError:
        return 0


def rank_maps(survey: ValidationReport) -> tuple[RankMap, ...]:
    """Below stage 3 there is one model file, whatever the number of ranks."""
    stale = {file.name for file in survey.stale}
    damaged = {each.file.rpartition("/")[2] for each in survey.findings if each.severity == "error"}

    def row(files: Mapping[int, StoragePath], count: int) -> str:
        names = [files[rank].name if rank in files else None for rank in range(count)]
        return "".join("." if name is None else "x" if name in damaged else "#" for name in names)

    maps = []
    for number, shards in sorted(survey.tag.groups.items()):
        suffix = f", mp rank {number}" if len(survey.tag.groups) > 1 else ""
        optimizers = {r: f for files in shards.optimizers.values() for r, f in files.items() if f.name not in stale}
        count = survey.world_size or max((*optimizers, *shards.rank_models), default=0) + 1
        if optimizers or survey.thinned or any(each.code == "shards-missing" for each in survey.findings):
            maps.append(RankMap(f"optimizer{suffix}", row(optimizers, count)))
        if shards.rank_models and not survey.tag.universal:
            maps.append(RankMap(f"model{suffix}", row(shards.rank_models, count)))
        elif shards.model or not shards.rank_models:
            maps.append(RankMap(f"model{suffix}", row({0: shards.model} if shards.model else {}, 1)))
    return tuple(maps)


def global_batch(model: ModelFile) -> int | None:
    """As configured. A config that was passed as a path is not in the file: then it is the samples for each step."""
    batch, micro = model.config("train_batch_size"), model.config("train_micro_batch_size_per_gpu")
    steps = model.config("gradient_accumulation_steps") or 1
    samples = model.state.get("global_samples")
    if type(batch) is int:
        return batch
    if type(micro) is int and type(steps) is int:
        return micro * steps * model.world_size
    return samples // model.step if type(samples) is int and model.step > 0 and not samples % model.step else None


def learning_rates(contents: ZeroState) -> tuple[float | None, ...]:
    with contextlib.suppress(ShardwrightError), interpreting(contents.model.path):
        rates = [as_number(group.settings.get("lr")) for group in contents.optimizer.groups]
        return tuple(rate if rate is not None and math.isfinite(rate) else None for rate in rates)
    return ()


def optimizer_name(contents: ZeroState) -> str | None:
    """The config's word for it. A client's optimizer is not named in the files, so its state has to tell."""
    configured = contents.model.config("optimizer", "type")
    if isinstance(configured, str):
        return configured[:100]
    settings = contents.optimizer.groups[0].settings if contents.optimizer.groups else {}
    states = _plain_states(contents) if contents.layout == "plain" else contents.optimizer.state.values()
    keys = {str(key) for state in states for key in state} - {"step"}
    if {"exp_avg", "exp_avg_sq"} <= keys:
        return "AdamW" if settings.get("decoupled_weight_decay") is True else "Adam or AdamW"
    if "nesterov" in settings:
        return "SGD"
    return f"one with {', '.join(sorted(keys))}" if keys else None
