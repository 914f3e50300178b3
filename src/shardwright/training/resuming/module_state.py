"""The model's own state: frozen parameters, buffers and whatever else its state dict holds."""

from __future__ import annotations

from collections.abc import Callable

from shardwright.checkpoint.names import without_compile
from shardwright.errors import MissingWeightsError
from shardwright.text import some
from shardwright.training.resuming.by_name import ByName
from shardwright.training.resuming.filling import Filling
from shardwright.training.resuming.live import Live
from shardwright.training.resuming.share import Share


def fill_module(live: Live, share: Share, filling: Filling, strict: bool) -> Callable[[], None]:
    """Compares names now. Call the result after the plan: it runs the model's `load_state_dict`, hooks and all."""
    module = live.engine.module
    own = module.state_dict(keep_vars=True)
    saved = {without_compile(key): key for key in share.keys}
    names = {id(param): name for name, param in live.parameters.items()}
    keys: dict[str, list[str]] = {name: [] for name in live.parameters}
    for key, value in own.items():
        if id(value) in names:
            keys[names[id(value)]].append(key)
    missing = [key for key in own if without_compile(key) not in saved]
    unexpected = sorted(saved.keys() - set(map(without_compile, [*own, *live.parameters])))
    if strict and (missing or unexpected):
        causes = [f"lacks the model's {some(missing)}"] if missing else []
        causes += [f"has {some(unexpected)}, which the model lacks"] if unexpected else []
        advice = "Build the model as the saved run did, or pass load_module_strict=False to load the names that match."
        folder = share.model.place.parent
        raise MissingWeightsError(", and ".join(causes), file=folder, advice=advice, code="model-mismatch")

    trained = {name for shapes in live.shapes for name in shapes}
    settled, unsaved = set(), []
    for name, its_keys in keys.items():
        if isinstance(share, ByName) and its_keys[1:]:
            share.check_ties(its_keys)
        saved_keys = [saved[key] for key in map(without_compile, its_keys) if key in saved]
        if name in trained or share.fill_parameter(filling, name, saved_keys):
            settled.update(its_keys)
        elif live.partitioned or share.model.place.name.startswith("zero_pp"):  # one side has only a placeholder
            settled.update(its_keys)
            unsaved += [name] if saved_keys else []
    if unsaved:
        share.notes.append(f"The save has no data for {some(unsaved)}, so they keep the model's values.")
    present = [key for key in own if without_compile(key) in saved]
    rest = filling.revive({key: share.entry(saved[without_compile(key)]) for key in present if key not in settled})

    def finish() -> None:
        state, revived = module.state_dict(), rest()  # as it is now, so that copying what is settled does nothing
        for key in missing:
            state.pop(key, None)
        state.update(revived)
        module.load_state_dict(state, strict=strict)

    return finish
