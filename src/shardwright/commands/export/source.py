"""What an export reads: a save's shards, a thinned save's one file, or a model folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_

from shardwright.checkpoint import conventions
from shardwright.checkpoint.names import own_names, without_compile
from shardwright.checkpoint.state import CheckpointState, Header, OptimizerState, Partitioning, Weights
from shardwright.checkpoint.working_copy import LOST_COPY
from shardwright.commands.export.weights import AMBIGUOUS, model_state
from shardwright.errors import DamagedError, MissingWeightsError, NotFoundError, ShardwrightError, UnsupportedError
from shardwright.huggingface.files import read_config
from shardwright.huggingface.folder import WRAPPER_FILE
from shardwright.huggingface.record import FORMAT, TOPIC, ModelRecord
from shardwright.runs.model_folders import is_finished, model_folder, read_model
from shardwright.runs.opening import Opened, naming_a_whole_save, open_choice
from shardwright.runs.saves import Save
from shardwright.runs.selection import Choice, choose_save
from shardwright.runs.thinned import NO_STATE, Contents
from shardwright.serialization.weights import read_weights, weight_files
from shardwright.storage.addresses import Where, locate_once
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Tensor

_NO_SHARDS = "a model without shards"


@dataclass(frozen=True)
class ExportSource:
    """A save's tensors, and what else tells of its model.

    Attributes:
        given: The user's path, and `reason` says why it means this save.
        around: Where its run keeps the config and the tokenizer, the nearest first.
        record: What its job recorded, under `attach`.
        files: What it is read from, if that is no shard.
        published: Its names are those of `save_pretrained` already, or of PEFT's.
        outside: What its wrapper.safetensors holds.
        damage: Why its manifest cannot be read, if it has one that cannot.
    """

    given: StoragePath
    reason: str
    save: Save
    state: CheckpointState
    around: Sequence[StoragePath]
    record: ModelRecord | None = None
    files: Sequence[StoragePath] = ()
    published: bool = False
    outside: Mapping[str, Tensor] = field(default_factory=dict)
    damage: ShardwrightError | None = None

    @classmethod
    def of(cls, opened: Opened) -> ExportSource:
        save, state, check, note = opened.save, opened.state, opened.report.check, opened.report.thinned
        fields = check.manifest.recorded.get(TOPIC) if check.manifest else None
        fields = note.contents.model if note and note.contents else fields
        record = None if fields is None else FORMAT.convert(fields, save.folder)
        if check.manifest and LOST_COPY in check.manifest.recorded:  # its working weights are made from the masters
            state = replace(state, weights=replace(state.weights, working={}, ambiguous=True))
        around, files = [*_around(save), *state.companions], [note.file(save)] if note else []
        published = state.weights.published
        return cls(opened.given, opened.reason, save, state, around, record, files, published, damage=check.damage)

    def mode(self) -> int:
        """The most that a file made of its tensors may allow."""
        return reduce(and_, (file.mode() for file in self.files if file.is_file()), self.save.mode())

    @staticmethod
    def own_name(recorded: str) -> str:
        """A recorded name or prefix, as the user's own model has it."""
        return without_compile(recorded).removeprefix("_forward_module.")


def open_source(
    where: Where, tag: str | None = None, *, also: Sequence[Where] = (), tolerate_defects: bool = False
) -> ExportSource:
    """As `open_save`, but a model folder will do too."""
    given = locate_once(where, also)
    return open_chosen(given, tag, choose_source(given, tag), tolerate_defects=tolerate_defects)


def choose_source(given: StoragePath, tag: str | None) -> Choice:
    """The save that a path means, or else the model folder."""
    try:
        with naming_a_whole_save(given):
            return choose_save(given, tag)
    except NotFoundError:
        if folder := model_folder(given, tag):
            return Choice(Save(folder, folder), _NO_SHARDS)
        raise


def open_chosen(given: StoragePath, tag: str | None, choice: Choice, *, tolerate_defects: bool = False) -> ExportSource:
    if choice.reason == _NO_SHARDS:
        return _open_model(given, choice)
    try:
        return ExportSource.of(open_choice(given, tag, choice, tolerate_defects=tolerate_defects, thinned=True))
    except (NotFoundError, DamagedError):
        if choice.save.unstarted and is_finished(choice.save.root):
            return _open_model(given, choice)
        raise


def open_weights_file(file: StoragePath) -> ExportSource:
    """A safetensors or torch file. Unless it is all of a model folder's weights, its names may be of either kind."""
    save = Save(file.parent, file.parent)
    if weight_files(file.parent) == [file]:
        return _open_model(file, Choice(save, _NO_SHARDS))
    state = _weights_alone(file, read_some_weights(file), frozen_saved=True)
    return ExportSource(file, "named by its path", save, state, _around(save), files=[file])


def read_some_weights(path: StoragePath) -> dict[str, Tensor]:
    """A file's or a folder's tensors. It is an error if there are none."""
    if tensors := read_weights(path):
        return tensors
    advice = "Under ZeRO-3 the weights are in the checkpoint's shards. Name that folder."
    raise MissingWeightsError("holds no tensors", file=path, advice=advice)


def thinned_contents(source: ExportSource) -> Contents:
    """What a later export must know of a save that is about to lose its shards and its manifest."""
    state, record = model_state(source.state, source.record, "masters"), source.record
    try:
        model_state(source.state, record, None)
        ambiguous = False
    except UnsupportedError as error:
        ambiguous = error.code == AMBIGUOUS
    weights, own, inside = state.weights, own_names(state), f"{state.folder}/"
    if record:  # its names are in the rest
        record = replace(record, tied={}, untrained=None if record.untrained is None else (), masters_differ=False)
    return Contents(
        tied={own[alias]: own[owner] for alias, owner in weights.tied.items() if alias in own},
        frozen=sorted(own[name] for name in weights.frozen if name in own),
        buffers=sorted(own[name] for name in weights.buffers if name in own),
        missing=[own[name] for name in weights.missing],
        frozen_saved=weights.frozen_saved,
        trained_known=bool(state.partitioning.stage or state.optimizer.masters),
        ambiguous=ambiguous,
        model=FORMAT.fields(record) if record else None,
        buffers_known=weights.buffers_known,
        foreign=weights.foreign,
        published=weights.published,
        companions=[str(each).removeprefix(inside) for each in state.companions if str(each).startswith(inside)],
        restored=dict(weights.restored),
    )


def _around(save: Save) -> list[StoragePath]:
    return [save.folder, save.root, *([save.root.parent] if conventions.is_checkpoint_folder(save.root.name) else [])]


def _weights_alone(path: StoragePath, tensors: dict[str, Tensor], *, frozen_saved: bool) -> CheckpointState:
    weights = Weights(tensors, frozen_saved=frozen_saved, buffers_known=False)
    return CheckpointState(path, Header(path), Partitioning(), weights, OptimizerState(state_problem=NO_STATE))


def _open_model(given: StoragePath, choice: Choice) -> ExportSource:
    folder = choice.save.root
    files, save, wrapper = weight_files(folder), Save(folder, folder), folder / WRAPPER_FILE
    adapter = files[0].name.startswith("adapter_")
    state = _weights_alone(folder, read_model(folder), frozen_saved=not adapter)
    return ExportSource(
        given,
        choice.reason if choice.reason == _NO_SHARDS else f"{choice.reason}, {_NO_SHARDS}",
        save,
        state,
        _around(save),
        files=[folder, *files],
        published=adapter or read_config([folder]) is not None,
        outside=read_weights(wrapper) if wrapper.is_file() else {},
    )
