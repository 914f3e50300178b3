"""The state in a folder of Trainer's or Accelerate's, in whichever form it was saved."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from dataclasses import replace

from shardwright.checkpoint import conventions
from shardwright.checkpoint.conventions import TRAINER_ARGUMENTS, TRAINER_STATE, read_trainer_state
from shardwright.checkpoint.format import ShardReport
from shardwright.checkpoint.state import CheckpointState, Header
from shardwright.errors import DamagedError, ShardwrightError
from shardwright.formats.dcp.reader import DcpFolder
from shardwright.formats.fsdp.files import MODEL, OPTIMIZER, PART
from shardwright.formats.ranks.reader import add_optimizer, read_model
from shardwright.formats.state_dicts.contents import LEFT_OUT, NEW_JOB, Parts, interpret, optimizers_in
from shardwright.formats.state_dicts.folders import going_on, note_weights_only
from shardwright.formats.state_dicts.trees import open_file, tree_of
from shardwright.serialization.inert import as_dict
from shardwright.serialization.safetensors import read_safetensors
from shardwright.serialization.torch_reader import interpreting, open_torch_file
from shardwright.serialization.weights import weight_files
from shardwright.storage.paths import StoragePath
from shardwright.tensors import PRECISIONS
from shardwright.text import abbreviate

#: By kind and number, the entries that hold one model or optimizer.
_Listing = dict[tuple[str, int], list[re.Match[str]]]


def load(folder: StoragePath, step: int | None, report: ShardReport, thorough: bool) -> CheckpointState:
    """`step` is what is known without the shards."""
    report.weights_apart = report.weights_alone = True
    names = [entry.name for entry in folder.iterdir()]
    listing: _Listing = {}
    for match in filter(None, map(PART.fullmatch, names)):
        listing.setdefault((match["kind"], int(match["index"] or 0)), []).append(match)
    generators = [rank + 1 for name in names if (rank := conventions.rng_rank(name)) is not None]
    reader = _Reader(folder, report, thorough, max(generators, default=0))
    published = (MODEL, 0) not in listing and "config.json" in names
    parts = reader.model(listing.pop((MODEL, 0), []))
    others = [key for key in listing if key[0] == MODEL]
    several = bool(others) or any(re.fullmatch(r"(pytorch_)?model_\d+\.(safetensors|bin)", n) for n in names)
    for (kind, index), entries in sorted(listing.items()):
        with going_on(parts, report):
            if kind == OPTIMIZER and not (several and index):
                parts.has_optimizer = True
                reader.add_optimizer(parts, entries)
            elif thorough:
                reader.model(entries) if kind == MODEL else reader.add_optimizer(Parts({}), entries)
    if several:
        which = abbreviate([listing[key][0].string for key in others]) or "another"
        parts.notes.append(f"This is the first of several models. For {which}, name it by its path.")
    if not parts.has_optimizer and any(map(conventions.state_kind, names)):  # those are saved after it
        with going_on(parts, report):
            raise DamagedError("has lost its optimizer's state", file=folder, code="file-missing")
    else:
        note_weights_only(parts, folder, report)
    parts.step, parts.world_size = step, parts.world_size or reader.ranks or None
    with interpreting(folder):
        state = interpret(parts, folder, folder)
    state.weights.published = published
    return replace(state, header=_with_batch(state.header, folder, names), other_models=several)


class _Reader:
    """Reads a model or an optimizer in whichever form it has. `ranks` is the number that left their generators."""

    def __init__(self, folder: StoragePath, report: ShardReport, thorough: bool, ranks: int) -> None:
        self.folder, self.report, self.thorough, self.ranks = folder, report, thorough, ranks

    def model(self, entries: list[re.Match[str]]) -> Parts:
        if not entries:
            return self._model_files()
        entries, whole = self._one_form(entries)
        if files := self._rank_files(entries):
            return read_model(files, self.report, self.thorough)
        path = self.folder / entries[0].string
        if entries[0]["file"]:
            return Parts(self._tree(path))
        opened = DcpFolder(path, self.report, self.thorough)
        with interpreting(opened.file):
            rest = {key: value for key, value in opened.tree.items() if key in (LEFT_OUT, NEW_JOB)}
            if whole and NEW_JOB not in rest:
                raise self._two_forms(whole, entries[0].string)
            return Parts(as_dict(opened.tree["model"]), rest=rest, sharded=opened.sharded, world_size=opened.ranks)

    def add_optimizer(self, parts: Parts, entries: list[re.Match[str]]) -> None:
        entries, _ = self._one_form(entries, NEW_JOB in parts.rest)
        path = self.folder / entries[0].string
        if files := self._rank_files(entries):
            add_optimizer(parts, files, self.report, self.thorough)
        else:
            tree = self._tree(path) if entries[0]["file"] else DcpFolder(path, self.report, self.thorough).tree
            parts.optimizers += optimizers_in(tree)

    def _one_form(self, entries: list[re.Match[str]], both: bool = True) -> tuple[list[re.Match[str]], str | None]:
        """Two forms are from two saves, unless `reshard` wrote `both`. Then the DCP folder is read, and the name of
        the file that repeats it is returned.
        """
        forms = {(bool(each["file"]), bool(each["rank"])): each for each in entries}
        if len(forms) == 1:
            return entries, None
        if not both or forms.keys() != {(False, False), (True, False)}:
            raise self._two_forms(entries[0].string, entries[-1].string)
        if self.thorough:
            open_file(self.folder / forms[True, False].string, self.report, True)
        return [forms[False, False]], forms[True, False].string

    def _two_forms(self, one: str, other: str) -> DamagedError:
        cause = f"holds both {one} and {other}, which are from different saves"
        return DamagedError(cause, file=self.folder, advice="Move the older one away.", code="shards-mixed")

    def _rank_files(self, entries: list[re.Match[str]]) -> list[StoragePath]:
        """Empty if the entries are of another form."""
        if not entries[0]["rank"]:
            return []
        stem, ranks = entries[0].string.rpartition("_rank")[0], max(int(each["rank"]) + 1 for each in entries)
        return [self.folder / f"{stem}_rank{rank}.bin" for rank in range(max(ranks, self.ranks))]

    def _tree(self, file: StoragePath) -> dict[str, object]:
        with interpreting(file):
            return as_dict(tree_of(open_file(file, self.report, self.thorough).value, file))

    def _model_files(self) -> Parts:
        """Under DDP, the model is saved as for `from_pretrained`. safetensors does not keep its order."""
        if not (files := weight_files(self.folder)):
            raise DamagedError("has an optimizer's state and no weights", file=self.folder, code="file-missing")
        parts = Parts({}, ordered=len(files) == 1 and files[0].name.endswith(".bin"))
        for file in files:
            safetensors = file.name.endswith(".safetensors")
            parts.model |= read_safetensors(file) if safetensors else self._tree(file)
            self.report.records.setdefault(file, ())
        return parts


def _with_batch(header: Header, folder: StoragePath, names: Collection[str]) -> Header:
    """Trainer's arguments have it, and the precision. Where the script owns the loop, nothing does."""
    ranks = header.world_size
    if TRAINER_ARGUMENTS not in names or not ranks or any(header.batch_settings):
        return header
    with contextlib.suppress(ShardwrightError), interpreting(folder):
        arguments = as_dict(open_torch_file(folder / TRAINER_ARGUMENTS).value.state)
        header = replace(
            header, precision=next((PRECISIONS[n] for n in PRECISIONS if arguments.get(n) is True), header.precision)
        )
        micro = read_trainer_state(folder / TRAINER_STATE).get("train_batch_size")
        steps = arguments["gradient_accumulation_steps"]
        if type(micro) is int and type(steps) is int and micro > 0 < steps and not arguments.get("parallelism_config"):
            return replace(header, batch_settings=(micro * steps * ranks, micro, steps))
    return header
