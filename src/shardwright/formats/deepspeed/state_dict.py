"""Puts the model's state dict together: masters, frozen parameters, buffers and ties."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

from shardwright.checkpoint.state import Weights
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.serialization.inert import as_dict
from shardwright.serialization.pickled_tensors import View, is_tensor
from shardwright.tensors import Tensor


def assemble(model: ModelFile, stage: int, masters: Mapping[str, Tensor], frozen: Mapping[str, Tensor]) -> Weights:
    """`frozen` is what ZeRO-3 keeps outside the module's state dict."""
    weights = Weights(frozen_saved=_frozen_saved(model, stage))
    known = {**frozen, **masters}
    owners = _owners(model, stage, known)
    for name in [*model.module, *(name for name in known if name not in model.module)]:
        owner = owners.get(name, name)
        view = model.views.get(owner)
        real = view is not None and not _is_placeholder(model, stage, owner, view)
        if view and real and owner not in known:
            known[owner] = view.tensor()
        if owner in known:
            weights.tensors[name] = known[owner]
        elif owner != name or is_tensor(model.module[name]):
            weights.missing.append(name)
        else:
            weights.extras[name] = model.module[name]
            continue
        if owner != name:
            weights.tied[name] = owner
        elif name in masters:
            if view and real:
                weights.working[name] = view.tensor()
        elif name in model.buffer_names:
            weights.buffers.add(name)
        elif name in weights.tensors and (stage or masters):
            weights.frozen.add(name)
    # `exclude_frozen_parameters` drops a tied parameter's first name and forgets the others.
    for owner in as_dict(model.state.get("shared_params")).values():
        if owner not in model.module and owner not in known and model.release >= (0, 10, 1):
            weights.frozen_saved = False
    return weights


def _frozen_saved(model: ModelFile, stage: int) -> bool | None:
    if model.release < (0, 10, 1):  # nothing could be excluded; what ZeRO-3 left out shows as placeholders
        return True
    if stage < 2 or "frozen_param_shapes" not in model.state:
        return None
    return model.state["frozen_param_shapes"] is not None


def _is_placeholder(model: ModelFile, stage: int, name: str, view: View) -> bool:
    """ZeRO-3 puts an empty tensor in each parameter's place, and before 0.6 one with a single element."""
    if stage != 3 or name in model.buffer_names:
        return False
    return view.shape == (0,) or (view.shape == (1,) and model.release < (0, 6))


def _owners(model: ModelFile, stage: int, known: Collection[str]) -> dict[str, str]:
    """Each alias's owner. Names are tied when the pickle gives them the very same view.

    `shared_params` is absent or wrongly empty in many releases, and below stage 3 it compares addresses, which
    empty parameters share. At stage 3 it is exact where present.
    """
    names: dict[View, list[str]] = defaultdict(list)
    for name, view in model.views.items():
        names[view].append(name)
    owners: dict[str, str] = {}
    for same in names.values():
        candidates = [name for name in same if name in known] or same[:1]
        if len(candidates) == 1:
            owners |= {name: candidates[0] for name in same if name != candidates[0]}
    if stage == 3:
        shared = as_dict(model.state.get("shared_params"))
        owners |= {alias: str(owner) for alias, owner in shared.items() if alias in model.module and alias not in known}
    return owners
