"""With each save, record what an export needs to know of the live model."""

from __future__ import annotations

import contextlib
import json
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwright.backends.deepspeed import tensors
from shardwright.backends.deepspeed.facts import whole_shape
from shardwright.backends.deepspeed.masters import holds_its_masters
from shardwright.distributed import job
from shardwright.distributed.attachment import Attachment, main_channel
from shardwright.distributed.wrapping import bind, wrap
from shardwright.huggingface.record import FORMAT, RESIZED_KEY, TOPIC, Loader, ModelRecord
from shardwright.training.final_model import models
from shardwright.training.final_model.kept import frozen_but_needed

T = TypeVar("T")

#: For each model: its tensors' names and shapes, and the loader that was worked out for those.
_loaders: weakref.WeakKeyDictionary[Any, tuple[object, Loader]] = weakref.WeakKeyDictionary()


def install(engine: Any, attachment: Attachment) -> None:
    """Call it before the save is hooked, so that it sees the arguments that DeepSpeed's own method gets."""

    def save_checkpoint(inner: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(inner, args, kwargs)
        if call.arguments.get("exclude_frozen_parameters") and (kept := _frozen_and_resized(engine)):
            call.arguments["client_state"] = {**(call.arguments["client_state"] or {}), RESIZED_KEY: kept}
        return inner(*call.args, **call.kwargs)

    attachment.recorders[TOPIC] = partial(_record_together, attachment)
    wrap(engine, "save_checkpoint", save_checkpoint)


def warm_up(engine: Any) -> None:
    """The first record takes ten times as long as the rest, since transformers builds its table of names for it."""
    with contextlib.suppress(Exception):  # the save will report it
        _masters_differ(engine)
        if dist.get_rank() == 0:
            FORMAT.fields(_record(engine))


def _record_together(attachment: Attachment, engine: Any) -> dict[str, Any] | None:
    """Rank 0 describes the model, and each rank looks at its own part of the weights."""

    def on_any(answers: list[bool | None]) -> bool | None:
        return None if None in answers else any(answers)

    record = _on_first_rank(_record, engine)
    differ = main_channel(attachment).decide(partial(_tried, _masters_differ, engine), on_any, "comparing weights")
    if record is None or differ is None:
        return None
    return _tried(FORMAT.fields, replace(record, masters_differ=differ))


def _masters_differ(engine: Any) -> bool:
    """Where the engine cannot tell, the files have both versions, and an export compares those."""
    return not tensors.how_split(engine) and holds_its_masters(engine, sample=True) is False


def _on_first_rank(ask: Callable[[Any], T], engine: Any) -> T | None:
    return None if dist.get_rank() else _tried(ask, engine)


def _tried(ask: Callable[[Any], T], subject: Any) -> T | None:
    """The model's own code runs here, and no fault in it is a reason to lose a checkpoint."""
    try:
        return ask(subject)
    except Exception as error:
        job.log.warning("This save does not describe the model, so its export may need --base or a config: %r", error)
        return None


def _record(engine: Any) -> ModelRecord:
    prefix, model = models.choose_model(engine.module, None, [])
    base, split = models.base_of(model), tensors.how_split(engine)
    files = models.config_files(base)
    state = {name: value for name, value in tensors.module_tensors(engine.module).items() if torch.is_tensor(value)}
    owners: dict[int, str] = {}
    tied = {name: owner for name, value in state.items() if (owner := owners.setdefault(id(value), name)) != name}
    untrained = (name for name, value in state.items() if not value.requires_grad and not name.endswith("_extra_state"))
    return ModelRecord(
        prefix=prefix,
        files=files,
        code=models.code_files(base),
        loader=_loader(base, files, state) if files and not split else None,
        adapters=models.adapter_configs(model),
        tied={} if split else tied,
        untrained=None if split else tuple(untrained),
        resized=tuple(frozen_but_needed(engine, model).names),
        merged=tuple(models.merged_layers(engine.module)),
        problem=tensors.why_scrambled(engine),
    )


def _loader(model: Any, files: dict[str, str], state: dict[str, Any]) -> Loader:
    key = (files["config.json"], [(name, whole_shape(value)) for name, value in state.items()])
    if model not in _loaders or _loaders[model][0] != key:
        _loaders[model] = key, models.loader_of(model, json.loads(files["config.json"]))
    return _loaders[model][1]


def _resized(engine: Any) -> list[str]:
    return frozen_but_needed(engine, models.choose_model(engine.module, None, [])[1]).names


def _frozen_and_resized(engine: Any) -> dict[str, Any]:
    """Collective. Rank 0 says which they are, since another node may not have the base model, and gets their values."""
    frozen = {name: value for name, value in engine.module.named_parameters() if not value.requires_grad}
    if not frozen or tensors.how_split(engine):
        return {}
    channel, kept = job.current().channel(), {}
    names = channel.decide(partial(_on_first_rank, _resized, engine), lambda each: each[0], "naming weights")
    for name in [name for name in names or () if name in frozen]:
        with tensors.gathered(frozen[name]) as values:
            if dist.get_rank() == 0:
                kept[name] = values.to("cpu", copy=True).view(whole_shape(frozen[name]))
    return kept
