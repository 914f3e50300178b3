"""Loads the model's state dict through the engine's own method, so that hooks and overrides see what was saved."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from functools import partial
from typing import Any

from shardwright.backends.deepspeed.by_name import ByNamePlanner
from shardwright.backends.deepspeed.engine import DeepSpeedEngine, EngineAdapter, has_own_loading, judges_keys
from shardwright.backends.deepspeed.facts import is_pipeline
from shardwright.backends.deepspeed.planner import LoadPlanner
from shardwright.backends.load_plan import LoadPlan
from shardwright.checkpoint.names import without_compile
from shardwright.errors import ModelMismatchError
from shardwright.serialization.inert import Call, as_dict
from shardwright.text import abbreviate


class ModuleLoad:
    """Compares names and plans the reads. Call `finish` once the plan has run.

    Parameters are read straight into place, and stand for themselves in the state dict. A script with loading code of
    its own gets copies of the saved tensors instead, except at stage 3, where DeepSpeed gives it none either.

    Attributes:
        has_weights: Rank 0's trained weights come from the model file, as in DeepSpeed, and not from the masters.
        unmastered: Trained parameters for which the save has nothing under their name. A hook may have loaded them.
    """

    def __init__(self, adapter: EngineAdapter, planner: LoadPlanner, plan: LoadPlan, strict: bool) -> None:
        self._adapter, self._planner, self._strict = adapter, planner, strict
        own = adapter.engine.module.state_dict(keep_vars=True)
        plain = {without_compile(key): key for key in [*adapter.parameters, *own]}
        spelt = {key: plain.get(without_compile(key), key) for key in planner.keys}
        saved = {mine: key for key, mine in spelt.items()}
        names = {id(param): name for name, param in adapter.parameters.items()}
        keys: dict[str, list[str]] = {name: [] for name in adapter.parameters}
        for key, value in own.items():
            if id(value) in names:
                keys[names[id(value)]].append(key)
        sources = {name: [saved[key] for key in its if key in saved] for name, its in keys.items()}
        trained = [name for shapes in adapter.shapes for name in shapes]

        # torch's norm layers make up this counter for a state dict that is older, or has lost its `_metadata`.
        missing = [key for key in own if key not in saved and not key.endswith("num_batches_tracked")]
        unexpected = sorted(saved.keys() - set(plain.values()))
        custom = has_own_loading(adapter.engine) or (bool(missing or unexpected) and judges_keys(adapter.engine))
        copies = custom and not adapter.partitioned
        if custom:  # it may rename or excuse them, but no hook can fill a ZeRO-3 parameter
            missing, unexpected = [key for key in missing if adapter.partitioned and id(own[key]) in names], []
        if strict and (missing or unexpected):
            raise _mismatch(planner, missing, unexpected)
        if isinstance(planner, ByNamePlanner):
            for its in (its for its in keys.values() if its[1:]):
                planner.check_ties(its)

        self.unmastered = [name for name in trained if copies and not sources[name] and name not in saved]
        self.has_weights = bool(trained) and all(self._is_filed(name, sources[name]) for name in trained)
        if self.has_weights and adapter.rank == 0 and not copies:
            for name in trained:
                planner.fill_parameter(plan, name, sources[name])
        settled = {key for name in trained if not copies for key in keys[name]}
        only_placeholders, unsaved = adapter.partitioned or planner.model.partitioned, []
        for name in sorted(keys.keys() - set(trained)):
            if copies and sources[name] and not only_placeholders:
                continue
            if planner.fill_parameter(plan, name, sources[name]):
                settled.update(keys[name])
            elif only_placeholders:
                settled.update(keys[name])
                unsaved += [name] if sources[name] else []
        if unsaved:
            planner.notes.append(f"The save has no data for {abbreviate(unsaved)}, so they keep the model's values.")

        # A parameter that the model leaves out of its own state dict is not put back in.
        self._keys = [key for key in saved if key in own or (custom and key not in adapter.parameters)]
        entries = {key: planner.entry(saved[key]) for key in self._keys if key not in settled}
        pickled = planner.model.state["module"]
        attributes = as_dict(pickled.state) if isinstance(pickled, Call) else {}
        self._revived = plan.revive((entries, attributes.get("_metadata")))

    def _is_filed(self, name: str, keys: list[str]) -> bool:
        """Whether DeepSpeed itself would take this weight from the model file, just as it is there."""
        if self._adapter.partitioned or isinstance(self._planner, ByNamePlanner) or not keys:
            return False
        view = self._planner.model.views.get(keys[0])
        return view is not None and f"torch.{view.dtype.name}" == str(self._adapter.parameters[name].dtype)

    def finish(self, checkpoint: dict[str, Any]) -> None:
        """`checkpoint` is the rest of the model file."""
        engine = self._adapter.engine
        live, (entries, metadata) = engine.module.state_dict(), self._revived()
        state: Any = OrderedDict((key, entries[key] if key in entries else live[key]) for key in self._keys)
        if metadata is not None:
            by_plain_name = {without_compile(name): value for name, value in metadata.items()}
            known = [name for name in getattr(live, "_metadata", ()) if without_compile(name) in by_plain_name]
            state._metadata = OrderedDict({name: by_plain_name[without_compile(name)] for name in known} | metadata)
        parameters = inspect.signature(DeepSpeedEngine.load_module_state_dict).parameters
        defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        checkpoint["module"] = state
        load = engine.load_module_state_dict
        if is_pipeline(engine.module):  # its engine's method can only read a folder
            load = partial(DeepSpeedEngine.load_module_state_dict, engine)
        load(checkpoint=checkpoint, **defaults | {"strict": self._strict})
        checkpoint.pop("module", None)


def _mismatch(planner: LoadPlanner, missing: list[str], unexpected: list[str]) -> ModelMismatchError:
    causes = [f"lacks the model's {abbreviate(missing)}"] if missing else []
    causes += [f"has {abbreviate(unexpected)}, which the model lacks"] if unexpected else []
    advice = "Build the model as the saved run did, or pass load_module_strict=False to load the names that match."
    return ModelMismatchError(", and ".join(causes), file=planner.model.path.parent, advice=advice)
