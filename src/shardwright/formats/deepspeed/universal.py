"""Universal checkpoints: the model files as they were saved, and a folder of whole tensors for each parameter."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from shardwright.checkpoint.state import OptimizerGroup
from shardwright.errors import DamagedError
from shardwright.formats.deepspeed.contents import Layout, ZeroContents, ZeroOptimizerState
from shardwright.formats.deepspeed.files import UNIVERSAL_FOLDER, Shards, missing_files, mixed, unknown_layout
from shardwright.formats.deepspeed.group import zero3_frozen
from shardwright.formats.deepspeed.model_file import ModelFile, shapes_of
from shardwright.formats.deepspeed.optimizer_files import is_scalar
from shardwright.formats.deepspeed.state_dict import assemble
from shardwright.serialization.inert import as_dict, as_int, dig, is_dict
from shardwright.serialization.pickled_tensors import as_tensor
from shardwright.serialization.torch_reader import interpreting, open_torch_file
from shardwright.storage.paths import StoragePath
from shardwright.tensors import FP32, Shape, Source, Tensor
from shardwright.transfer.reader import Reader
from shardwright.transfer.samples import rounds_to

_SETTINGS, _MASTER, _STEP = "optimizer_state.pt", "fp32", "step"
_MOMENTS = ("exp_avg", "exp_avg_sq")  # the converter knows no other state


class _Pending(Source):
    """A placeholder for a master whose whole tensor is not found yet. No two give equal bytes, so none looks tied."""

    __slots__ = ()

    def __init__(self, size: int) -> None:
        self.size = size

    def fill(self, start: int, out: memoryview, reader: Reader) -> None:
        out[:] = (id(self).to_bytes(8, "little") * (len(out) // 8 + 1))[: len(out)]


class Universal:
    """Reading takes two passes, because the model files are cut as the job was, and the parameters are not.

    `outline` gives one model file's names and shapes. Once those of all ranks are joined, `fill` adds the data.
    """

    def __init__(self, folder: StoragePath) -> None:
        self._folder, settings = folder, folder / _SETTINGS
        if not settings.is_file():
            raise missing_files(folder.parent, "file", [f"{UNIVERSAL_FOLDER}/{_SETTINGS}"])
        with interpreting(settings):
            self._wrapper = as_dict(open_torch_file(settings).value)
            inner = self._wrapper.get("optimizer_state_dict")
            self._groups = [as_dict(each) for each in self._wrapper.get("param_groups") or dig(inner, "param_groups")]
            self._members = [set(names) for names in self._wrapper.get("param_group_param_names") or ()]
            self._states = as_dict(dig(inner, "state"))
            self._stage = as_int(self._wrapper["zero_stage"]) if "zero_stage" in self._wrapper else None

    def outline(self, shards: Shards, model: ModelFile) -> ZeroContents:
        with interpreting(model.path):
            if not model.state.get("param_shapes"):
                raise unknown_layout(model.path, "a universal checkpoint that does not list its parameters")
            buffers = [shapes_of(each) for each in model.state["param_shapes"]]
            trained = ZeroOptimizerState(wrapper=self._wrapper)
            stage = 3 if shards.rank_models else min(self._stage or model.configured_stage or 0, 2)
            groups = self._groups_of(buffers)
            counts = [len(group["params"]) for group in groups]
            if sum(counts) != len(buffers):
                raise mixed(self._folder / _SETTINGS, "number of flat buffers", sum(counts), len(buffers), model.path)
            remaining = iter(buffers)
            for saved in groups:
                shapes = {name: shape for _ in saved["params"] for name, shape in next(remaining).items()}
                states = [as_dict(self._states.get(key)) for key in saved["params"]]
                scalars = {key: value for state in states for key, value in state.items() if is_scalar(key, value)}
                trained.groups.append(
                    OptimizerGroup(shapes, {k: v for k, v in saved.items() if k != "params"}, scalars)
                )
                trained.masters |= {n: Tensor(FP32, s, _Pending(math.prod(s) * 4)) for n, s in shapes.items()}
            in_pieces = stage == 3 and model.state.get("frozen_param_shapes")
            frozen, defects = zero3_frozen(shards, model, model.world_size) if in_pieces else ({}, [])
            layout: Layout = "zero3" if stage == 3 else "bf16" if self._stage is None else "zero12"
            weights = assemble(model, stage, trained.masters, frozen)
        return ZeroContents(layout, stage, model.world_size, model, weights, trained, defects, ("universal",))

    def _groups_of(self, buffers: list[dict[str, Shape]]) -> list[dict[Any, Any]]:
        """One stage's optimizer groups. From 0.20.4 on, the converter lists every stage's, with the names in each."""
        if len(self._members) != len(self._groups):
            return self._groups
        names = [{name for name, shape in each.items() if all(shape)} for each in buffers]
        for start in range(len(self._groups) - len(buffers) + 1):
            members = self._members[start : start + len(buffers)]
            if all(least <= saved <= most.keys() for least, saved, most in zip(names, members, buffers, strict=True)):
                return self._groups[start : start + len(buffers)]
        return self._groups

    def fill(self, contents: ZeroContents) -> ZeroContents:
        """The converter also copies buffers and frozen weights here, as fp32. The model files have the real ones."""
        trained, weights = contents.optimizer, contents.weights
        absent: dict[str, list[str]] = {key: [] for key in (_MASTER, *_MOMENTS)}
        for group in trained.groups:
            for name, shape in group.shapes.items():
                saved = contents.saved_names.get(name, name)
                if "/" in saved or saved in ("", ".", ".."):
                    raise unknown_layout(self._folder, f"a parameter whose name, {saved!r}, cannot be a folder's")
                found = {key: self._tensor(saved, key, shape, absent[key]) for key in absent}
                trained.state[name] = {key: tensor for key, tensor in found.items() if tensor}
                if _MASTER in trained.state[name]:
                    trained.masters[name] = weights.tensors[name] = trained.state[name].pop(_MASTER)
                if _STEP not in group.scalars and (step := self._folder / saved / f"{_STEP}.pt").is_file():
                    group.scalars[_STEP] = _value(step)
        if absent[_MASTER]:
            raise missing_files(self._folder.parent, "parameter file", absent[_MASTER])
        if lost := [name for key in _MOMENTS for name in absent[key]]:
            trained.state_problem = "files of the optimizer's state are missing"
            contents.defects.append(missing_files(self._folder.parent, "parameter file", lost))
        for alias, owner in weights.tied.items():
            if owner in trained.masters:
                weights.tensors[alias] = trained.masters[owner]
        self._check_order(contents)
        return contents

    def _tensor(self, saved: str, key: str, shape: Shape, absent: list[str]) -> Tensor | None:
        """From ZeRO-3 it is saved flat."""
        file = self._folder / saved / f"{key}.pt"
        if not file.is_file():
            if key == _MASTER or all(shape):
                absent.append(f"{UNIVERSAL_FOLDER}/{saved}/{key}.pt")
            return None
        with interpreting(file):
            tensor = as_tensor(_value(file))
            if tensor.shape not in (shape, (math.prod(shape),)):
                raise ValueError(f"its tensor has the shape {tensor.shape}, and the model files call for {shape}")
        return replace(tensor, shape=shape)

    def _check_order(self, contents: ZeroContents) -> None:
        """The converter ignores `round_robin_gradients`, and then files each value under another parameter."""
        model = contents.model
        if is_dict(model.state.get("ds_config")) and not model.config("zero_optimization", "round_robin_gradients"):
            return
        for name, working in contents.weights.working.items():
            if not rounds_to(contents.optimizer.masters[name], working):
                raise DamagedError(
                    f"does not hold the values that the model file has for {name}: "
                    "ds_to_universal scrambles a run with round_robin_gradients",
                    file=self._folder,
                    advice="Use the checkpoint that it was converted from.",
                    code="shards-mixed",
                )


def _value(file: StoragePath) -> Any:
    with interpreting(file):
        value = open_torch_file(file).value
        return as_dict(value)["param"] if is_dict(value) else value
