"""A checkpoint's weights, straight into a torch model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardwright.backends.deepspeed.facts import is_partitioned
from shardwright.checkpoint.moe_blocks import as_built
from shardwright.checkpoint.names import without_compile
from shardwright.commands.export.selection import select
from shardwright.commands.export.weights import rounding
from shardwright.errors import DamagedError, ModelMismatchError, UsageError
from shardwright.runs.opening import open_save
from shardwright.tensors import Tensor
from shardwright.text import abbreviate
from shardwright.transfer.executor import CopyItem, read, run
from shardwright.transfer.tensor_sink import TensorSink


@dataclass(frozen=True)
class LoadResult:
    """What `load_into` did.

    Attributes:
        source: The tag folder that was read.
        missing: The model's names that kept their values.
        unexpected: The checkpoint's names that the model lacks.
    """

    source: str
    step: int | None
    missing: tuple[str, ...]
    unexpected: tuple[str, ...]


def load_into(
    model: Any,
    path: str | os.PathLike[str],
    *,
    tag: str | None = None,
    strip_prefix: str | None = None,
    strict: bool = True,
    device: Any = "cpu",
) -> LoadResult:
    """Load a checkpoint into a `torch.nn.Module`, holding a few megabytes at a time.

    Each tensor keeps its dtype and device. Those on the meta device are created on `device`, still tied.
    Names and shapes are compared before anything changes; with `strict=False`, names may differ.
    A bad checksum shows only once the data has been read, and then the model must not be used.
    """
    opened = open_save(path, tag, thinned=True)
    folder = opened.save.folder
    selection = select(as_built(opened.state), strip_prefix)
    own = {without_compile(name): value for name, value in model.state_dict(keep_vars=True).items()}
    targets = {name: value for name, value in own.items() if hasattr(value, "is_meta")}
    saved = {name: tensor for name, tensor in selection.tensors.items() if name in targets}
    loaded = {id(targets[name]) for name in saved}  # one name of a tied tensor is enough
    missing = [name for name, value in own.items() if id(value) not in loaded]
    unexpected = [name for name in (*selection.tensors, *selection.extras) if name not in saved]
    if strict and (missing or unexpected):
        raise _mismatch(folder, missing, unexpected)
    pairs = _pairs(saved, targets, folder)

    real = _materialise(model, [target for target, _ in pairs], device)
    plan = [CopyItem(tensor.source, TensorSink(real.get(id(target), target), tensor)) for target, tensor in pairs]
    try:
        run(plan, partial=selection.partial or bool(unexpected))
    except DamagedError as error:
        error.advice = f"The model is partly overwritten: do not use it. {error.advice}"
        raise
    for note in rounding(opened.state):
        warnings.warn(note, stacklevel=2)
    if left := [name for name, value in (*model.named_parameters(), *model.named_buffers()) if value.is_meta]:
        warnings.warn(f"Not in the checkpoint, so still on the meta device: {abbreviate(left)}.", stacklevel=2)
    return LoadResult(str(folder), opened.state.step, tuple(missing), tuple(unexpected))


def _mismatch(folder: object, missing: list[str], unexpected: list[str]) -> ModelMismatchError:
    causes = [f"lacks the model's {abbreviate(missing)}"] if missing else []
    causes += [f"has {abbreviate(unexpected)}, which the model lacks"] if unexpected else []
    advice = "Pass strict=False to load the names that match."
    prefixes = (name.removesuffix(missing[0]) for name in unexpected if missing and name.endswith(f".{missing[0]}"))
    if prefix := next(prefixes, None):
        advice = f"The saved model sits inside a wrapper: pass strip_prefix={prefix!r}."
    return ModelMismatchError(", and ".join(causes), file=folder, advice=advice)


def _pairs(saved: Mapping[str, Tensor], targets: Mapping[str, Any], folder: object) -> list[tuple[Any, Tensor]]:
    """Each of the model's tensors once, with what goes into it."""
    first: dict[int, str] = {}
    for name, tensor in saved.items():
        target = targets[name]
        if is_partitioned(target):
            advice = "Build the model outside deepspeed.zero.Init, or resume with the engine's load_checkpoint."
            raise UsageError(f"the model's {name} is partitioned by ZeRO-3", advice=advice)
        other = first.setdefault(id(target), name)
        if tuple(target.shape) != tensor.shape:
            cause = f"has {name} in the shape {list(tensor.shape)}, and the model in {list(target.shape)}"
        elif saved[other] != tensor and read(saved[other].source) != read(tensor.source):
            cause = f"has different values for {other} and {name}, which the model ties"
        else:
            continue
        advice = "Build the model as the training run did."
        raise ModelMismatchError(cause, file=folder, advice=advice)
    return [(targets[name], saved[name]) for name in first.values()]


def _materialise(model: Any, targets: list[Any], device: Any) -> dict[int, Any]:
    """Give memory to the meta tensors among `targets`. Returns the new tensor for each old one's id."""
    import torch

    real = {}
    for target in targets:
        if target.is_meta:
            new = torch.empty_like(target, device=device, requires_grad=False)
            is_parameter = isinstance(target, torch.nn.Parameter)
            real[id(target)] = torch.nn.Parameter(new, target.requires_grad) if is_parameter else new
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table.update({name: real[id(value)] for name, value in table.items() if id(value) in real})
    return real
