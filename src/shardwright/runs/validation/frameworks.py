"""Which framework wrote a save, and whether what it needs for a resume lies beside the shards."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator

from shardwright.checkpoint import conventions
from shardwright.checkpoint.auxiliary import own_records
from shardwright.checkpoint.conventions import (
    ACCELERATE,
    ACCELERATE_FSDP,
    ENGINE,
    LATEST,
    LIGHTNING,
    LIGHTNING_KEY,
    TRAINER,
    TRAINER_STAGING,
    TRAINER_STATE,
    Framework,
)
from shardwright.checkpoint.findings import Finding, finding, from_error
from shardwright.checkpoint.state import Header
from shardwright.errors import ShardwrightError
from shardwright.runs.saves import Save, read_latest, siblings
from shardwright.runs.validation.gaps import gather_command
from shardwright.runs.validation.report import ValidationReport
from shardwright.storage.paths import StoragePath
from shardwright.text import command, named_ranks

_FROM_THE_FIRST_NODE = "Copy it from the first node, or use an earlier checkpoint."


def framework_of(save: Save, header: Header | None) -> Framework:
    if not save.format.tagged:
        return _framework_inside(save, header)
    named_by_lightning = save.tag == LIGHTNING.tag and save.root.name.endswith(".ckpt")
    if named_by_lightning or (header and LIGHTNING_KEY in header.client_state):
        return LIGHTNING
    if save.tag.startswith(str(ACCELERATE.tag)):
        return ACCELERATE
    if any(conventions.is_trainers(entry.name) for entry in save.root.iterdir()):
        return TRAINER
    if _is_numbered(save.root) and any((other / TRAINER_STATE).is_file() for other in siblings(save.root)):
        return TRAINER
    return ENGINE


def _framework_inside(save: Save, header: Header | None) -> Framework:
    """For a save that has its framework's files among its own. ENGINE stands for none."""
    names = [entry.name for entry in save.root.iterdir()]
    if header and LIGHTNING_KEY in header.client_state:
        return LIGHTNING
    if not save.format.role_of(f"{ACCELERATE_FSDP}.bin"):
        return ENGINE
    return TRAINER if _is_numbered(save.root) or any(map(conventions.is_trainers, names)) else ACCELERATE


def state_files(report: ValidationReport) -> list[StoragePath]:
    """The files beside the shards that the framework loads when it resumes."""
    entries = report.save.root.iterdir() if report.framework is not ENGINE else []
    return [entry for entry in entries if conventions.is_loaded(entry.name)]


def resume_findings(report: ValidationReport, *, thorough: bool) -> Iterator[Finding]:
    """Unless `thorough`, a file that the manifest vouches for is not opened."""
    save, framework, header = report.save, report.framework, report.header
    if save.format.tagged and framework is not ACCELERATE:  # the one that passes a tag
        yield from _latest(save, framework)
    for file in state_files(report):
        try:
            if thorough or not report.check.vouches_for(file.name):
                own_records(file)
        except ShardwrightError as error:
            yield from_error(error, file, "", "weights")
    if any(each.code == "save-only-model" for each in report.findings):
        return
    if framework is TRAINER:
        yield from _trainer(report)
    elif framework is ACCELERATE:
        yield from _accelerate(report)
    elif header and "loops" not in header.client_state and LIGHTNING_KEY in header.client_state:
        cause = "holds none of Lightning's loop state, so the epoch and the step would start again"
        advice = "Load its weights into a new run, or use an earlier checkpoint."
        yield finding("lightning-state-missing", header.file, cause, advice, "", "weights")


def point_latest(root: StoragePath, tag: str) -> str:
    """The shell command that makes `latest` name a tag."""
    return f"printf %s {shlex.quote(tag)} > {shlex.quote(str(root / LATEST))}"


def _latest(save: Save, framework: Framework) -> Iterator[Finding]:
    """A script can give the engine a tag, but Trainer and Lightning cannot do without the file."""
    file, fix, needed = save.root / LATEST, point_latest(save.root, save.tag), framework.reads_latest
    advice = "Once the shards are known to be whole, write the tag in it."
    try:
        tag = read_latest(save.root)
    except ShardwrightError as error:
        yield from [from_error(error, file, fix, "weights")] if needed else []
        return
    if tag == save.tag and file.is_file() and os.fsdecode(file.read_bytes()).strip().rstrip("/") != tag:
        cause = "has a byte order mark, quotes or a comment, which DeepSpeed takes for part of the folder's name"
        advice = "Leave only the tag in it."
        yield finding("latest-dangling", file, cause, advice, fix, "weights" if needed else "resuming")
    elif needed and tag is None:
        cause = f"is absent or empty, and {framework.name} finds the shards only through it"
        yield finding("latest-missing", file, cause, advice, fix, "weights")
    elif needed and tag and tag != save.tag and not (save.root / tag).is_dir():
        cause = f"names {tag[:200]!r}, which is not a folder beside it"
        yield finding("latest-dangling", file, cause, advice, fix, "weights")


def _trainer(report: ValidationReport) -> Iterator[Finding]:
    save, header = report.save, report.header
    if not _is_numbered(save.root) and not any(conventions.state_kind(file.name) for file in state_files(report)):
        cause = "was written by save_model, without the state that Trainer needs to resume"
        advice = "Export the weights from it. Resume from a checkpoint-N folder."
        yield finding("save-only-model", save.root, cause, advice, command("export", save.folder, "OUT"), "weights")
        return
    if not (save.root / TRAINER_STATE).is_file():
        cause = "is missing. Trainer writes it last, so the save was cut short, or this is not the first node's disk"
        yield finding("trainer-state-missing", save.root / TRAINER_STATE, cause, _FROM_THE_FIRST_NODE, "", "weights")
    file = save.root / TRAINER.scheduler
    if header and not report.shards.faults and header.scheduler is None and not file.is_file():
        cause = "is missing, and the shards hold no schedule either"
        yield finding("scheduler-missing", file, cause, _FROM_THE_FIRST_NODE, "", "weights")
    yield from _rng(report)


def _accelerate(report: ValidationReport) -> Iterator[Finding]:
    save, state = report.save, report.state
    file = save.root / ACCELERATE.scheduler
    scheduled = state and any("initial_lr" in group.settings for group in state.optimizer.groups)
    if state and scheduled and state.header.scheduler is None and not file.is_file():
        # The RNG files come last. With them there, the script may simply not have prepared its scheduler.
        expected = not _rng_ranks(report) or any(
            (other / file.name).is_file() and (not save.format.tagged or (other / save.tag).is_dir())
            for other in siblings(save.root)
        )
        cause = "is missing, although the optimizer had a schedule"
        advice = "If the scheduler was passed to prepare(), load_state needs it: use an earlier checkpoint."
        yield finding("scheduler-missing", file, cause, advice, "", "weights" if expected else "resuming", "warning")
    yield from _rng(report)


def _rng_ranks(report: ValidationReport) -> set[int | None]:
    return {report.framework.rng_rank(file.name) for file in state_files(report)} - {None}


def _rng(report: ValidationReport) -> Iterator[Finding]:
    save, processes, present = report.save, report.shards.processes, _rng_ranks(report)
    if absent := [rank for rank in range(processes) if rank not in present]:
        which = named_ranks(absent)
        cause = f"the RNG state of {which} is missing, so a resumed run draws other random numbers, without a warning"
        advice = "Each rank writes its own on its own node. Copy them here if the run must repeat exactly."
        file = save.root / report.framework.rng_name(absent[0], processes)
        yield finding("rng-missing", file, cause, advice, gather_command(save))


def _is_numbered(root: StoragePath) -> bool:
    return TRAINER.number_of(root.name.removeprefix(TRAINER_STAGING)) is not None
