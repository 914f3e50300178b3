"""Puts the model's state dict together: masters, frozen parameters, buffers and ties."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from shardwright.checkpoint.state import Weights
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.serialization.inert import as_dict, is_dict
from shardwright.serialization.pickled_tensors import View, is_tensor
from shardwright.tensors import Tensor


def assemble(model: ModelFile, stage: int, masters: Mapping[str, Tensor], frozen: Mapping[str, Tensor]) -> Weights:
    """`frozen` is what ZeRO-3 keeps outside the module's state dict."""
    weights = Weights(frozen_saved=_frozen_saved(model, stage))
    known = {**frozen, **masters}
    owners = _owners(model, stage, known)
    weights.renamed = _renamed(model, {*known, *model.buffer_names, *_frozen_names(model)})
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
            elif name in frozen:  # since the optimizer was made
                weights.working[name] = frozen[name]
        elif weights.renamed.get(name, name) in model.buffer_names:
            weights.buffers.add(name)
        elif name in weights.tensors and (stage or masters):
            weights.frozen.add(name)
    # `exclude_frozen_parameters` drops a tied parameter's first name and forgets the others.
    for owner in as_dict(model.state.get("shared_params")).values():
        if owner not in model.module and owner not in known and model.release >= (0, 10, 1):
            weights.frozen_saved = False
    return weights


def _frozen_names(model: ModelFile) -> list[str]:
    shapes = model.state.get("frozen_param_shapes")
    return [*map(str, as_dict(shapes))] if is_dict(shapes) else []


def _renamed(model: ModelFile, own: Collection[str]) -> dict[str, str]:
    """An overridden `state_dict`, as in TRL's value head, gives the inner model's tensors without their prefix.

    `own` are the names that DeepSpeed took from the modules themselves.
    """
    strange = {name for name in model.module if name not in own}
    prefixes = Counter(
        name[: dot + 1]
        for name in own
        if name not in model.module
        for dot, letter in enumerate(name)
        if letter == "." and name[dot + 1 :] in strange
    )
    if not prefixes:  # torch's wrapper for activation checkpointing hides itself in the same way
        return {plain: name for name in own if (plain := name.replace("_checkpoint_wrapped_module.", "")) in strange}
    prefix, roots = prefixes.most_common(1)[0][0], {name.partition(".")[0] for name in own if name in model.module}
    return {name: prefix + name for name in strange if prefix + name in own or name.partition(".")[0] not in roots}


def _frozen_saved(model: ModelFile, stage: int) -> bool | None:
    if model.release < (0, 10, 1):  # nothing could be excluded; what ZeRO-3 left out shows as placeholders
        return True
    if stage < 2 or "frozen_param_shapes" not in model.state:
        return None
    return model.state["frozen_param_shapes"] is not None


def _is_placeholder(model: ModelFile, stage: int, name: str, view: View) -> bool:
    """ZeRO-3 puts an empty tensor in each parameter's place, and before 0.6 one with a single element."""
    if stage != 3 or name in model.buffer_names or name.rpartition(".")[2] == "_extra_state":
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
