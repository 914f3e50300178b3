"""A resume at another world size, stage or grouping: each rank reads its own ranges of each tensor, found by name."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch

from shardwright.backends.deepspeed.engine import EngineAdapter
from shardwright.backends.deepspeed.experts import LiveExperts
from shardwright.backends.deepspeed.holdings import held_by
from shardwright.backends.deepspeed.muon import momentum_scale
from shardwright.backends.deepspeed.planner import LoadPlanner, other_shape
from shardwright.backends.load_plan import LoadPlan
from shardwright.checkpoint.compatibility import require_recuttable
from shardwright.checkpoint.names import without_compile
from shardwright.errors import MissingWeightsError, UnsupportedError
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.muon import MOMENTUM, is_muon, saved_scale, scale_of
from shardwright.formats.deepspeed.rank_state import RankModels
from shardwright.formats.deepspeed.reader import read_state
from shardwright.formats.deepspeed.writing.moments import times
from shardwright.serialization.inert import dig
from shardwright.serialization.pickled_tensors import as_number, pickled_tensor
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.paths import StoragePath
from shardwright.tensors import FP32, Tensor
from shardwright.text import abbreviate
from shardwright.transfer.casts import cast

T = TypeVar("T")

_LABELS = {"name", "moe", "param_names", "params"}


def _plain(named: Mapping[str, T]) -> dict[str, T]:
    return {without_compile(name): value for name, value in named.items()}


class ByNamePlanner(LoadPlanner):
    """Finds each of the job's tensors in a save of any layout."""

    def __init__(self, adapter: EngineAdapter, folder: StoragePath, fresh_state: bool) -> None:
        self._adapter, self._folder, self._fresh_state = adapter, folder, fresh_state
        self.state = read_state(folder)
        if self.state.defects:
            raise self.state.defects[0]
        contents = self.state.native
        assert isinstance(contents, ZeroContents)
        with interpreting(contents.model.path):
            contents = LiveExperts(adapter.engine).fitted(contents, adapter.engine.module.state_dict())
            contents = held_by(adapter.engine, contents)
        weights, self._contents = contents.weights, contents
        self._trained = contents.optimizer
        self.model, self.wrapper = RankModels(contents, folder).of(adapter.rank), self._trained.wrapper
        self._own_buffers = (
            set() if self.model is contents.model else self.model.buffer_names & self.model.module.keys()
        )
        self.keys = [*weights.tensors, *weights.missing, *weights.extras]
        self.origins, self.notes = [*range(len(adapter.groups))], [*self._trained.notes]
        self._tensors, self._state = _plain(weights.tensors), _plain(self._trained.state)

    def fill_masters(self, plan: LoadPlan) -> None:
        for index, master in enumerate(self._adapter.masters):
            for name, start, numel, offset in self._adapter.segments(index):
                if saved := self._weight(name, [name]):
                    plan.into(master.detach()[offset : offset + numel], saved, start)

    def fill_parameter(self, plan: LoadPlan, name: str, keys: list[str]) -> bool:
        saved = self._weight(name, [name, *keys])
        if saved:
            target, start = self._adapter.storage(name)
            plan.into(target, saved, start)
        return saved is not None

    def entry(self, key: str) -> Any:
        weights = self._contents.weights
        shared = key in weights.tensors and key not in self._own_buffers
        return pickled_tensor(weights.tensors[key]) if shared else self.model.module[key]

    def check_ties(self, keys: Collection[str]) -> None:
        """Names that the job ties must have been tied in the save, or one of two tensors would be dropped."""
        saved = [key for key in map(without_compile, keys) if key in self._tensors]
        owners = _plain({alias: without_compile(owner) for alias, owner in self._contents.weights.tied.items()})
        if len({owners.get(key, key) for key in saved}) > 1:
            cause, advice = (
                f"has separate tensors for {abbreviate(saved)}, which the model ties",
                "Build the model untied.",
            )
            raise MissingWeightsError(cause, file=self._folder, advice=advice, code="model-mismatch")

    def _weight(self, name: str, keys: list[str]) -> Tensor | None:
        saved = next(filter(None, (self._tensors.get(without_compile(key)) for key in keys)), None)
        if saved and saved.shape != self._adapter.shape(name):
            raise other_shape(self._folder, name, saved.shape, self._adapter.shape(name))
        return saved

    def fill_optimizer(self, plan: LoadPlan) -> Callable[[], dict[str, Any]]:
        adapter, groups = self._adapter, self._trained.groups
        require_recuttable(self.state, native=True)
        self._check_members()
        group_of = _plain({name: number for number, group in enumerate(groups) for name in group.shapes})
        saved = plan.revive([(group.settings, group.scalars) for group in groups])
        sources: list[list[int]] = []  # the saved groups that each of the job's draws on
        tensors: list[dict[str, Any]] = []
        for group in adapter.groups:
            names = [without_compile(name) for index in group["params"] for name in adapter.shapes[index]]
            known = [name for name in names if name in group_of]
            sources.append(sorted({group_of[name] for name in known}))
            if other := [name for name in known if is_muon(groups[group_of[name]].settings) != is_muon(group)]:
                was, now = ("another optimizer's", "Muon") if is_muon(group) else ("Muon's", "another optimizer")
                cause = f"has {was} state for {abbreviate(other)}, which the job trains with {now}"
                advice = "Use the saved run's optimizer, or pass load_optimizer_states=False."
                raise UnsupportedError(cause, file=self._folder, advice=advice, code="optimizer-unsupported")
            kinds = {frozenset(self._state[name]) for name in known or self._state}
            if len(kinds) > 1 or len({groups[number].step for number in sources[-1]}) > 1:
                cause = f"has optimizer state of different kinds or ages for {abbreviate(names)}, which the job groups"
                raise UnsupportedError(cause, file=self._folder, advice="Group the parameters as the saved run did.")
            tensors += [
                self._fill_state(plan, index, next(iter(kinds), ()), is_muon(group)) for index in group["params"]
            ]

        def finish() -> dict[str, Any]:
            settings, scalars = zip(*saved(), strict=True)
            if "lr" not in settings[0]:  # elastic_checkpoint saves no settings, but the scheduler knows the rates
                for each, rate in zip(settings, dig(self.model.state, "lr_scheduler", "_last_lr") or (), strict=False):
                    each["lr"] = as_number(rate)
            state, param_groups = {}, []
            for number, (group, drawn) in enumerate(zip(adapter.groups, sources, strict=True)):
                like = drawn[0] if drawn else 0
                split = any(
                    like in its and not _equal(other, group) for other, its in zip(adapter.groups, sources, strict=True)
                )
                if drawn and not split and all(_equal(settings[other], settings[like]) for other in drawn):
                    self.origins[number], taken = like, settings[like]
                else:
                    self.origins[number], taken = None, _progress(settings[like], group)
                    self.notes.append(
                        f"Parameter group {number} was not saved as such, so it keeps the job's settings."
                    )
                own = _LABELS if "moe" in group or "moe" in taken else {"param_names"}  # the name has the degree
                param_groups.append(group | {key: value for key, value in taken.items() if key not in own})
                for index in group["params"] if scalars[like] or any(tensors) else ():
                    state[index] = copy.deepcopy(scalars[like]) | tensors[index]
            return {"state": state, "param_groups": param_groups}

        return finish

    def _check_members(self) -> None:
        names = [without_compile(name) for shapes in self._adapter.shapes for name in shapes]
        new = [name for name in names if name not in self._state]
        if new and not self._fresh_state:
            raise MissingWeightsError(
                f"has no optimizer state for {abbreviate(new)}, which the saved run did not train",
                file=self._folder,
                advice="To start them from zero state, use attach(..., fresh_state=True). They then share the "
                "optimizer's step count, so Adam gives them no bias correction and their first updates are larger.",
                code="state-not-saved",
            )
        if new:
            self.notes.append(f"Fresh optimizer state, with no bias correction, for {abbreviate(new)}.")
        if dropped := sorted(self._state.keys() - set(names)):
            self.notes.append(f"Dropped the optimizer state of {abbreviate(dropped)}, which the job does not train.")

    def _fill_state(self, plan: LoadPlan, index: int, kinds: Collection[str], muon: bool) -> dict[str, Any]:
        """Padding, and parameters with no saved state, get zeros."""
        adapter, state = self._adapter, {}
        for kind in sorted(kinds):
            size, segments, factor = adapter.masters[index].numel(), list(adapter.segments(index)), 1.0
            if muon and kind == MOMENTUM:
                (size, segments), factor = adapter.momentum_segments(index), self._momentum_factor()
                if not segments:
                    continue
            dtype = next(each[kind].dtype for each in self._state.values() if kind in each) if factor == 1 else FP32
            state[kind], end = torch.empty(size, dtype=getattr(torch, dtype.name), device="cpu"), 0
            for name, start, numel, offset in segments:
                if numel and (saved := self._state.get(without_compile(name))):
                    state[kind][end:offset], end = 0, offset + numel
                    tensor = saved[kind] if factor == 1 else times(cast(saved[kind], FP32), factor)
                    plan.into(state[kind][offset:end], tensor, start)
            state[kind][end:] = 0
        return state

    def _momentum_factor(self) -> float:
        dynamic = scale_of(self.wrapper.get("loss_scaler")) if self.wrapper.get("dynamic_loss_scale") is True else None
        return momentum_scale(self._adapter.engine, dynamic) / (saved_scale(self._contents) or 1)


def _equal(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return all(bool(first.get(key) == second.get(key)) for key in {*first, *second} - _LABELS)


def _progress(saved: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    """What a new group takes from a saved one. Most schedulers find each rate from the one before, so that counts."""
    taken = {key: value for key, value in saved.items() if key == "step"}
    if saved.get("initial_lr") and "lr" in saved and "initial_lr" in group:
        same = saved["initial_lr"] == group["initial_lr"]
        taken["lr"] = saved["lr"] if same else group["initial_lr"] * saved["lr"] / saved["initial_lr"]
    return taken
