"""`inspect` from start to end."""

from __future__ import annotations

import os
from dataclasses import dataclass

from shardwright.operations.examine import Chosen, Paths, choose
from shardwright.operations.inspect import facts
from shardwright.operations.verify.surroundings import model_file_findings, world_size_findings
from shardwright.runs.health.findings import Finding, GoodFor, good_for, obstacle, worst_first
from shardwright.runs.health.survey import Survey
from shardwright.runs.saves import list_saves
from shardwright.tensors import PRECISIONS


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
    parameters: facts.Parameters | None
    disk: facts.DiskUse
    shards: tuple[facts.RankMap, ...]
    good_for: GoodFor
    findings: tuple[Finding, ...]
    tensors: tuple[facts.TensorRow, ...]
    checkpoints: tuple[Row, ...]


def inspect(
    path: str | os.PathLike[str], *, tag: str | None = None, tensors: bool = False, also: Paths = ()
) -> InspectResult:
    """Describe the checkpoint at `path`, however damaged, and list the others if `path` is a run folder.

    `tensors` adds every tensor's name, shape and role. `also` names further folders that hold more of the shards.
    """
    chosen = choose(path, tag, also)
    survey = Survey(chosen.save)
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
        global_batch=facts.global_batch(model) if model else None,
        learning_rates=facts.learning_rates(contents) if contents else (),
        optimizer=facts.optimizer_name(contents) if contents else None,
        parameters=facts.parameters(contents) if contents else None,
        disk=facts.disk_use(survey),
        shards=facts.rank_maps(survey),
        good_for=good_for(findings),
        findings=worst_first(findings),
        tensors=facts.tensor_rows(contents) if contents and tensors else (),
        checkpoints=_rows(chosen, survey) if tag is None else (),
    )


def _stage(survey: Survey) -> int | None:
    if survey.contents:
        return survey.contents.stage
    if any(shards.rank_models for shards in survey.tag.groups.values()):
        return 3
    return survey.model.configured_stage if survey.model else None


def _rows(chosen: Chosen, known: Survey) -> tuple[Row, ...]:
    saves = list_saves(chosen.given) if chosen.given.is_dir() else []
    rows = []
    for save in saves if len(saves) > 1 else ():
        survey = known if str(save.folder) == str(known.save.folder) else Survey(save)
        several = sum(str(other.path) == str(save.path) for other in saves) > 1
        problem = obstacle(survey.findings)
        rows.append(
            Row(
                path=str(save.folder if several else save.path),
                step=survey.step,
                stage=_stage(survey),
                world_size=survey.world_size or None,
                bytes=facts.disk_use(survey).total,
                good_for=survey.good_for,
                problem=problem.code if problem else None,
            )
        )
    return tuple(rows)
