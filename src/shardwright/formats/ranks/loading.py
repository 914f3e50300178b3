"""The state in one of verl's folders."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardwright.checkpoint.conventions import VERL_MODELS, VERL_TRACKER
from shardwright.checkpoint.findings import Finding, finding
from shardwright.checkpoint.format import ShardReport
from shardwright.checkpoint.state import CheckpointState
from shardwright.errors import ShardwrightError
from shardwright.formats.ranks.files import COMPANIONS, DATA, list_shards, model_folders
from shardwright.formats.ranks.reader import add_optimizer, read_model, require_files, require_one_step
from shardwright.formats.state_dicts.contents import Parts, interpret
from shardwright.formats.state_dicts.folders import going_on, note_weights_only
from shardwright.formats.state_dicts.trees import open_file
from shardwright.serialization.inert import as_dict, dig
from shardwright.serialization.torch_reader import interpreting, zip_records
from shardwright.storage.paths import StoragePath


def load(folder: StoragePath, step: int | None, report: ShardReport, thorough: bool) -> CheckpointState:
    """`step` is what is known without the shards."""
    report.weights_apart = report.weights_alone = True
    first, *others = model_folders(folder)
    parts = _read(first, report, thorough)
    parts.step = step
    for other in others:
        parts.notes.append(f"This is the {first.name}. For the {other.name}, name {other}.")
        if thorough:
            theirs = ShardReport(records=report.records, faults=report.faults)
            with going_on(parts, report):
                _read(other, theirs, thorough)
    if thorough and (folder / DATA).is_file():
        with going_on(parts, report):
            report.records[folder / DATA] = zip_records(folder / DATA)
    note_weights_only(parts, folder, report)
    report.doubts += _unfinished(folder, parts.step)
    with interpreting(first):
        state = interpret(parts, folder, list_shards(first)["model"][0])
    state.companions.append(first / COMPANIONS)
    return replace(state, other_models=bool(others))


def _read(folder: StoragePath, report: ShardReport, thorough: bool) -> Parts:
    files = list_shards(folder)
    parts = read_model(files["model"], report, thorough)
    if "optim" in files:
        parts.has_optimizer = True
        with going_on(parts, report):
            add_optimizer(parts, files["optim"], report, thorough)
    if "extra_state" in files:
        with going_on(parts, report):
            _add_extra_state(parts, files["extra_state"], report, thorough)
    return parts


def _add_extra_state(parts: Parts, files: Sequence[StoragePath], report: ShardReport, thorough: bool) -> None:
    require_files(files, "extra state", report)
    steps = {}
    for file in files:
        with interpreting(file):
            scheduler = as_dict(open_file(file, report, thorough).value).get("lr_scheduler")
        parts.rest.setdefault("lr_scheduler", scheduler)
        steps[file] = dig(scheduler, "last_epoch")
    require_one_step(steps)


def _unfinished(folder: StoragePath, step: int | None) -> Iterator[Finding]:
    """verl saves one model after another, then the data's place, and last of all the number of the step."""
    with contextlib.suppress(ShardwrightError, ValueError):
        done = int((folder.parent / VERL_TRACKER).read_bytes(64))
        whole = folder.parent / f"global_step_{done}"
        for name in (*VERL_MODELS, DATA) if step is not None and done < step else ():
            if name in _names(whole) and name not in _names(folder):
                cause = f"is missing, although {whole.name} has it, and {VERL_TRACKER} still names that step"
                yield finding("save-unfinished", folder / name, cause, "Use an earlier checkpoint.", "", "weights")


def _names(folder: StoragePath) -> list[str]:
    return [entry.name for entry in folder.iterdir()]
