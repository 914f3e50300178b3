"""Saves from before DeepSpeed 0.5.4, whose `param_shapes` does not say which flat buffer a parameter is in."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.flat import FlatGroup
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.optimizer_files import OptimizerFiles
from shardwright.formats.deepspeed.zero3 import piece_numel
from shardwright.serialization.inert import Storage
from shardwright.tensors import Shape


def flat_shapes(model: ModelFile, files: OptimizerFiles, shapes: Mapping[str, Shape]) -> list[dict[str, Shape]]:
    """Stages 1 and 2: the working weights are views of one storage for each group, so their offsets give the order."""
    by_storage: dict[Storage, list[str]] = defaultdict(list)
    for name in sorted(shapes.keys() & model.views.keys(), key=lambda name: model.views[name].offset):
        by_storage[model.views[name].storage].append(name)
    alignment = 2 if model.release >= (0, 5, 2) else 1
    groups = [
        FlatGroup({n: shapes[n] for n in names}, len(files.places), (), alignment) for names in by_storage.values()
    ]
    tiled = [group for group in groups if all(model.views[name].offset == at for name, at in group.offsets.items())]
    found = []
    for buffer in files.buffers:
        fitting = [g for g in tiled if all(g.fits(rank, part.numel) for rank, part in enumerate(buffer.masters))]
        if len(fitting) != 1:
            raise undecidable(model)
        found.append(dict(fitting[0].shapes))
    return found


def zero3_shapes(model: ModelFile, files: OptimizerFiles, shapes: Mapping[str, Shape]) -> list[dict[str, Shape]]:
    """Stage 3: from 0.4.3 the names are in flat order, so the buffers' lengths give the boundaries."""
    if model.release < (0, 4, 3):
        raise undecidable(model)
    left = list(shapes.items())[::-1]
    found: list[dict[str, Shape]] = []
    for buffer in files.buffers:
        found.append({})
        room = buffer.masters[0].numel
        while left and (room > 0 or not math.prod(left[-1][1])):
            name, found[-1][name] = left.pop()
            room -= piece_numel(shapes[name], len(files.places))
    if left:
        raise undecidable(model)
    return found


def undecidable(model: ModelFile) -> UnsupportedError:
    return UnsupportedError(
        f"was saved by DeepSpeed {model.version or '0.3'}, which did not record where each parameter lies",
        file=model.path,
        advice="Load it in the job that wrote it, and save the weights from there.",
    )
