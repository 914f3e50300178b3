"""The note that `prune --thin` leaves in a save's folder, so that the absent shards are not taken for damage."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from shardwright.checkpoint.manifest import THINNED_NAME, read_tail
from shardwright.checkpoint.moe_blocks import as_built
from shardwright.checkpoint.names import own_names
from shardwright.checkpoint.state import CheckpointState, Header, OptimizerState, Partitioning, Weights
from shardwright.checksums import crc32
from shardwright.errors import DamagedError, UnsupportedError
from shardwright.huggingface.moe_blocks import MoeBlock, MoeBlocks
from shardwright.runs.saves import Save
from shardwright.serialization.safetensors import read_safetensors
from shardwright.serialization.weights import is_weights_file, read_weights
from shardwright.storage.documents import JsonFormat
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Tensor
from shardwright.transfer.sources import Slice, Stored
from shardwright.transfer.verifier import Record

NO_STATE = "it holds the weights alone"


@dataclass(frozen=True)
class Contents:
    """What the shards and the manifest said of the weights. Most of it is as in `Weights`.

    Attributes:
        trained_known: `frozen` has every parameter that was not trained.
        model: The job's record of the model.
        companions: The folders inside the save that may hold the model's config and tokenizer.
    """

    tied: dict[str, str] = field(default_factory=dict)
    frozen: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    frozen_saved: bool | None = None
    trained_known: bool = False
    ambiguous: bool = False
    model: dict[str, Any] | None = None
    buffers_known: bool = True
    foreign: str | None = None
    published: bool = False
    companions: list[str] = field(default_factory=list)
    restored: dict[str, MoeBlock] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if any({"", ".."} & set(name.split("/")) for name in self.companions):
            raise ValueError("it names a folder outside the save")


@dataclass(frozen=True)
class Thinned:
    """The file with the weights, its size and its CRC-32. Release 0.1 wrote no more than these.

    Attributes:
        keys: Those by which later saves knew this one.
        inside: The file is in the tag folder. Otherwise it is in the save's `path`.
        replaces_shards: The shards with the weights go too, and not only the optimizer's.
        shards: The `fingerprints` of all that it had.
        rounded_to: The type of the file's weights, if the save had them in a wider one.
    """

    weights: str
    size: int
    crc: int
    contents: Contents | None = None
    keys: tuple[str, ...] = ()
    step: int | None = None
    inside: bool = False
    replaces_shards: bool = False
    shards: tuple[int, ...] | None = None
    rounded_to: str | None = None

    def __post_init__(self) -> None:
        if "/" in self.weights:
            raise ValueError("it names a file in another folder")

    def encode(self) -> bytes:
        return _FORMAT.encode(self)

    def describes(self, save: Save, faulty: bool, stateless: bool) -> bool:
        """Whether shards have gone, and no job has since written another save into the folder.

        Those that are left need not be `faulty`: an early ZeRO save without its optimizer's files looks like one of
        stage 0, except that it is `stateless`.
        """
        if self.shards is None:
            return faulty or stateless
        left = [shard for shard in save.shards() if not faulty or self._removes(save, shard)]
        return (faulty or len(left) < len(self.shards)) and {*fingerprints(left)} <= {*self.shards}

    def _removes(self, save: Save, shard: StoragePath) -> bool:
        role = save.role_of(shard)
        return bool(role and role.optimizer) or (self.replaces_shards and not is_weights_file(shard.name))

    def file(self, save: Save) -> StoragePath:
        return (save.folder if self.inside else save.path) / self.weights

    def record(self, save: Save) -> Record:
        return Record(self.file(save), 0, self.size, self.crc, self.weights)

    def state(self, save: Save, header: Header, stage: int | None, left: CheckpointState | None) -> CheckpointState:
        """The save as it now is. Below stage 3, the files that are `left` still have the working weights."""
        tensors, known = self._tensors(save), self.contents or Contents()
        tensors = {owner: tensors[alias] for alias, owner in known.tied.items() if alias in tensors} | tensors
        tensors |= {alias: tensors[owner] for alias, owner in known.tied.items() if owner in tensors}
        working = _by_own_name(left) if left and save.format.tagged and stage != 3 else {}
        weights = Weights(
            tensors,
            tied=dict(known.tied),
            frozen=set(known.frozen),
            buffers=set(known.buffers),
            working=working,
            missing=list(known.missing),
            frozen_saved=known.frozen_saved,
            buffers_known=self.contents is not None and known.buffers_known,
            ambiguous=known.ambiguous if self.contents else None,
            working_lost=save.format.tagged and not working,
            foreign=known.foreign,
            published=known.published,
            restored=MoeBlocks(known.restored),
            rounded_to=self.rounded_to,
        )
        still = {*known.frozen, *known.buffers, *known.tied}
        masters = {name: tensor for name, tensor in tensors.items() if name not in still and known.trained_known}
        optimizer = OptimizerState(masters, state_problem=NO_STATE)
        companions = [save.folder / name for name in known.companions]
        header = replace(header, step=self.step) if header.step is None else header
        split = Partitioning(header.world_size, stage or None)
        return CheckpointState(save.folder, header, split, weights, optimizer, companions=companions)

    def _tensors(self, save: Save) -> dict[str, Tensor]:
        """The file's tensors, checked as they are read: against its CRC, or a torch file's own."""
        if not self.weights.endswith(".safetensors"):
            return read_weights(self.file(save))
        whole, tensors = Stored(self.record(save)), read_safetensors(self.file(save))
        return {
            name: replace(tensor, source=Slice(whole, stored.record.start, stored.size))
            for name, tensor in tensors.items()
            if isinstance(stored := tensor.source, Stored)
        }


_FORMAT = JsonFormat(Thinned, "the note of a thinned save", "Copy it again.")


def _by_own_name(state: CheckpointState) -> dict[str, Tensor]:
    state = as_built(state)
    names, weights = own_names(state), state.weights
    return {weights.renamed.get(name, names[name]): tensor for name, tensor in weights.tensors.items()}


def fingerprints(shards: Iterable[StoragePath]) -> tuple[int, ...]:
    """A CRC-32 of each one's end."""
    found = []
    for shard in shards:
        with contextlib.suppress(DamagedError):  # another process is removing them
            found.append(crc32(read_tail(shard)))
    return tuple(found)


def read_thinned(save: Save) -> Thinned | None:
    """None if there is no such note, or none that this release understands."""
    try:
        return _FORMAT.read(save.folder / THINNED_NAME)
    except (DamagedError, UnsupportedError):
        return None
