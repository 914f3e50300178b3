"""`open_checkpoint` and what it returns."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TypeVar

from shardwright.checkpoint.lazy import LazyTensor
from shardwright.checkpoint.names import own_names
from shardwright.checkpoint.opening import Opened, open_save
from shardwright.errors import MissingWeightsError
from shardwright.transfer.ledger import Ledger

T = TypeVar("T")


class Checkpoint:
    """One save, with no tensor read yet and no file held open.

    Attributes:
        path: The folder that holds the shards.
        tag: That folder's name.
        stage: The ZeRO stage, 0 to 3.
        world_size: The number of data-parallel ranks that saved it.
        step: DeepSpeed's `global_steps`.
        weights: The model's state dict. Trained parameters are their masters; the rest keep their stored types.
        optimizer_state: For each trained parameter, each state that has a value for each element.
        tied: Each alias in `weights`, and the name that owns its tensor.
        missing: Names that the files mention and hold no data for.
        frozen_saved: False if frozen parameters were left out, names and all. None if the files cannot tell.
    """

    def __init__(self, opened: Opened) -> None:
        contents, ledger = opened.contents, Ledger()
        weights, trained, names = contents.weights, contents.trained, own_names(contents)
        self.path = str(opened.save.folder)
        self.tag = opened.save.tag
        self.stage = contents.stage
        self.world_size = contents.world_size
        self.step = contents.model.step
        self.tied: Mapping[str, str] = {names[alias]: names[owner] for alias, owner in weights.tied.items()}
        self.missing = tuple(names[name] for name in weights.missing)
        self.frozen_saved = weights.frozen_saved
        self.weights: Mapping[str, LazyTensor] = _Explained(
            {names[name]: LazyTensor(tensor, ledger) for name, tensor in weights.tensors.items()},
            dict.fromkeys(self.missing, "it was never saved"),
            self.path,
        )
        self.optimizer_state: Mapping[str, Mapping[str, LazyTensor]] = _Explained(
            {
                names[name]: {key: LazyTensor(tensor, ledger) for key, tensor in state.items()}
                for name, state in trained.state.items()
            },
            dict.fromkeys(self.weights, trained.state_problem) if trained.state_problem else {},
            self.path,
        )

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r}, stage={self.stage}, world_size={self.world_size}, step={self.step})"


def open_checkpoint(
    path: str | os.PathLike[str], *, tag: str | None = None, also: Sequence[str | os.PathLike[str]] = ()
) -> Checkpoint:
    """Open a run folder, a checkpoint folder, a tag folder or a shard. Needs neither torch nor DeepSpeed.

    The save is the one named by `tag`, else by `latest`, else the one with the highest step. `also` are
    folders with more of its shards.
    """
    return Checkpoint(open_save(path, tag, also=also))


class _NotThereError(MissingWeightsError, KeyError):
    pass


class _Explained(dict[str, T]):
    """A dict that says why a name is absent, where that is known."""

    def __init__(self, values: dict[str, T], reasons: Mapping[str, str], path: str) -> None:
        super().__init__(values)
        self._reasons, self._path = reasons, path

    def __missing__(self, name: str) -> T:
        if name in self._reasons:
            raise _NotThereError(f"has nothing for {name}: {self._reasons[name]}", file=self._path)
        raise KeyError(name)
