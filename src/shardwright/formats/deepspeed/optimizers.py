"""Optimizers that store their state in a way of their own. The reader notes it, so that every command knows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from shardwright.checkpoint.state import OptimizerGroup
from shardwright.formats.deepspeed.contents import ZeroContents, ZeroOptimizerState
from shardwright.formats.deepspeed.files import TagFolder, unknown_layout
from shardwright.formats.deepspeed.group import optimizer_files
from shardwright.formats.deepspeed.muon import saved_scale, uses_muon
from shardwright.formats.deepspeed.optimizer_files import OptimizerFile
from shardwright.formats.deepspeed.plain import numbered_masters
from shardwright.formats.deepspeed.shares import is_mine
from shardwright.serialization.inert import as_dict, dig, is_dict
from shardwright.serialization.pickled_tensors import as_number, as_tensor, as_view
from shardwright.storage.paths import StoragePath
from shardwright.tensors import FP16

#: Scalars of torch's optimizers that depend on the step count alone.
_COUNTERS = frozenset(("step", "mu_product", "eta", "mu"))


#: State that gives away an optimizer which works on more than one element at a time.
_NAMED_BY_STATE = {
    "absmax1": "8-bit (bitsandbytes)",
    "__bnb_optimizer_quant_state__": "8-bit (bitsandbytes)",
    "RMS": "Adafactor",
    "variance": "Adafactor",
    "worker_error": "1-bit",
}


def refuse_transposed(contents: ZeroContents, folder: StoragePath) -> None:
    """ZenFlow keeps each matrix transposed in the flat buffers: at stage 3, and before 0.20 at every stage."""
    if _uses_zenflow(contents) and (contents.stage == 3 or contents.model.release < (0, 20)):
        raise unknown_layout(folder, "matrices that ZenFlow stored transposed")


def describe_optimizer(contents: ZeroContents, folder: StoragePath) -> None:
    """Set the optimizer's name, and why its state cannot be cut, as far as the files show them."""
    optimizer, configured = contents.optimizer, contents.model.config("optimizer", "type")
    optimizer.name = configured[:100] if isinstance(configured, str) else None
    if uses_muon(optimizer.groups):
        optimizer.name = "Muon"
        if saved_scale(contents) is None:
            optimizer.cut_problem = "only the config, which was given as a path, shows if it has fp16's loss scale"
    elif _uses_zenflow(contents):
        optimizer.name, optimizer.cut_problem = "ZenFlow", "it holds matrices transposed, and part of its state apart"
    elif not optimizer.state_problem and (key := _partition_scalar(optimizer.groups, rank_files(contents, folder))):
        optimizer.cut_problem = f"its state {key!r} describes one rank's partition"
    inner = optimizer.wrapper.get("optimizer_state_dict", optimizer.wrapper.get("base_optimizer_state"))
    keys = {key for state in _states(inner).values() for key in state}
    optimizer.name = next((name for key, name in _NAMED_BY_STATE.items() if key in keys), optimizer.name)
    modes = [group.settings["train_mode"] for group in optimizer.groups if "train_mode" in group.settings]
    if modes and ("z" in keys or any("z" in state for state in optimizer.state.values())):
        optimizer.averaged = not any(mode is True for mode in modes)
    if contents.layout == "plain":
        _add_numbered(optimizer)
    scaler = getattr(optimizer.wrapper.get("loss_scaler"), "state", optimizer.wrapper)  # ZeRO pickles it whole
    if contents.model.precision == FP16:
        optimizer.loss_scale = as_number(dig(scaler, "cur_scale"))


def _uses_zenflow(contents: ZeroContents) -> bool:
    return contents.model.config("zero_optimization", "zenflow") is not None


def _states(inner: Any) -> dict[Any, dict[Any, Any]]:
    numbered = dig(inner, "state")
    return (
        {key: as_dict(state) for key, state in as_dict(numbered).items() if is_dict(state)} if is_dict(numbered) else {}
    )


def _add_numbered(optimizer: ZeroOptimizerState) -> None:
    """Stage 0 keeps state by number. Where the numbers get no names, the tensors can still be counted and checked."""
    wrapper = optimizer.wrapper
    optimizer.numbered_masters = [as_tensor(master) for master in numbered_masters(wrapper)]
    optimizer.numbered = {
        f"number {number}": {str(key): view.tensor() for key, value in state.items() if (view := as_view(value))}
        for number, state in _states(wrapper.get("optimizer_state_dict", wrapper)).items()
    }


def rank_files(contents: ZeroContents, folder: StoragePath) -> Iterator[OptimizerFile]:
    """The optimizer files of the first data-parallel group, opened one at a time, less other readers' shares."""
    shards = TagFolder.scan(folder).groups.get(0)
    paths = optimizer_files(shards, contents.model) if shards else {}
    ranks = contents.world_size
    return (OptimizerFile(paths[rank]) for rank in range(ranks) if rank in paths and is_mine(rank, ranks))


def _partition_scalar(groups: list[OptimizerGroup], ranks: Iterator[OptimizerFile]) -> str | None:
    """A scalar that is not the same for every flat buffer of its group."""
    keys = {key for group in groups for key, value in group.scalars.items() if value is not None} - _COUNTERS
    for file in ranks if keys else ():
        for group, (_, buffers) in zip(groups, file.groups, strict=False):
            for key in sorted(keys & group.scalars.keys()):
                if any(_value(file.states[index].get(key)) != _value(group.scalars[key]) for index in buffers):
                    return key
    return None


def _value(scalar: Any) -> Any:
    return as_number(scalar) if as_view(scalar) else scalar
