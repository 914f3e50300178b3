"""One `torch.save` of its own state dict from each rank, with DTensors or ShardedTensors in it, as verl writes them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from shardwright.checkpoint import conventions
from shardwright.checkpoint.conventions import VERL_MODELS, VERL_STEP, VERL_TRACKER
from shardwright.checkpoint.findings import Finding, finding
from shardwright.checkpoint.format import FileRole, ShardReport, WritePlan, WriteRequest, Writing
from shardwright.checkpoint.state import CheckpointState
from shardwright.errors import ShardwrightError
from shardwright.formats.ranks.files import CONFIG, SHARD, list_shards, model_folders
from shardwright.formats.ranks.reader import add_optimizer, read_model, require_files, require_one_step
from shardwright.formats.state_dicts.contents import Parts, interpret
from shardwright.formats.state_dicts.folders import FolderFormat, going_on, note_weights_only
from shardwright.formats.state_dicts.trees import open_file
from shardwright.serialization.inert import as_dict, dig
from shardwright.serialization.torch_reader import interpreting, zip_records
from shardwright.storage.paths import StoragePath

_DATA, _COMPANIONS = "data.pt", "huggingface"


class RanksFormat(FolderFormat):
    """The `Format` of verl's `global_step_N`, and of one model's folder in it."""

    name = "per-rank FSDP"
    writing = Writing(sized=True, recuts=True)

    def detect(self, names: Iterable[str]) -> bool:
        return any((role := self.role_of(name)) and role.shard for name in names)

    def role_of(self, name: str) -> FileRole | None:
        top, _, rest = name.partition("/")
        inner = rest if top in VERL_MODELS else name
        if match := SHARD.fullmatch(inner):
            return FileRole(True, match["kind"] == "optim", int(match["rank"]))
        folder, _, file = inner.partition("/")
        companion = folder == _COMPANIONS and (not file or conventions.is_model_file(file))
        return FileRole(False) if companion or inner in ("", CONFIG, _DATA, "lora_train_meta.json") else None

    def recorded_step(self, folder: StoragePath) -> int | None:
        match = VERL_STEP.fullmatch((folder.parent if folder.name in VERL_MODELS else folder).name)
        return int(match[1]) if match else None

    def load(self, folder: StoragePath, report: ShardReport, thorough: bool) -> CheckpointState:
        report.weights_apart = report.weights_alone = True
        first, *others = model_folders(folder)
        parts = _read(first, report, thorough)
        parts.step = self.recorded_step(folder)
        for other in others:
            parts.notes.append(f"This is the {first.name}. For the {other.name}, name {other}.")
            if thorough:
                theirs = ShardReport(records=report.records, faults=report.faults)
                with going_on(parts, report):
                    _read(other, theirs, thorough)
        if thorough and (folder / _DATA).is_file():
            with going_on(parts, report):
                report.records[folder / _DATA] = zip_records(folder / _DATA)
        note_weights_only(parts, folder, report)
        report.doubts += _unfinished(folder, parts.step)
        with interpreting(first):
            state = interpret(parts, folder, list_shards(first)["model"][0])
        state.companions.append(first / _COMPANIONS)
        return replace(state, other_models=bool(others))

    def plan(self, source: CheckpointState, request: WriteRequest) -> WritePlan:
        from shardwright.formats.ranks.writer import plan_ranks  # a command that only reads starts sooner

        return plan_ranks(source, request)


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
        for name in (*VERL_MODELS, _DATA) if step is not None and done < step else ():
            if name in _names(whole) and name not in _names(folder):
                cause = f"is missing, although {whole.name} has it, and {VERL_TRACKER} still names that step"
                yield finding("save-unfinished", folder / name, cause, "Use an earlier checkpoint.", "", "weights")


def _names(folder: StoragePath) -> list[str]:
    return [entry.name for entry in folder.iterdir()]
