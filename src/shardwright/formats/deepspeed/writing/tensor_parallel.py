"""Where an AutoTP job keeps each parameter: a slice of the large ones on each "mp" rank, and a copy of the rest."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwright.checkpoint.degrees import Parallel
from shardwright.checkpoint.write_plan import WriteRequest
from shardwright.errors import UnsupportedError, UsageError
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.holdings import Holding, held
from shardwright.formats.deepspeed.splits import Slicing, UnknownSplitError
from shardwright.formats.deepspeed.writing import tensor_cuts
from shardwright.formats.deepspeed.writing.groups import ParameterGroup, plain_dict
from shardwright.formats.deepspeed.writing.placement import ATTACH, PlacedGroup, Placement
from shardwright.formats.deepspeed.writing.target import TargetJob
from shardwright.formats.deepspeed.writing.tensor_cuts import Choices, grain_of
from shardwright.serialization.inert import is_dict
from shardwright.tensors import Shape, row_major_strides
from shardwright.text import abbreviate

_SECTION = "tensor_parallel"


def tensor_placement(
    contents: ZeroContents, groups: Sequence[ParameterGroup], job: TargetJob, request: WriteRequest
) -> Placement:
    """Without a config, the new job's section is the old one's."""
    ranks, folder = request.degrees.tensor or 1, contents.model.path.parent
    old = _section(contents.model.config(_SECTION))
    new = _section(request.config.get(_SECTION)) if request.config else old
    recorded = bool(contents.splits and old) and Choices.of(old) == Choices.of(new)
    if contents.weights.missing and not recorded:
        cause = f"holds no data for {abbreviate(contents.weights.missing)}, so it does not show how AutoTP cuts them"
        raise UnsupportedError(cause, file=folder, advice=ATTACH)
    try:
        if recorded and (ranks, grain_of(new)) == (contents.parallel.tensor, grain_of(old)):
            slicings = tensor_cuts.as_recorded(contents)
        elif (model := request.model_config()) is None:
            cause = f"has no config.json, and only the model's config shows where AutoTP cuts it for {ranks} ranks"
            raise UsageError(cause, file=folder, advice="Give it with --model-config.")
        elif recorded:
            slicings = tensor_cuts.like_recorded(contents, model, old, new, ranks)
        else:
            slicings = tensor_cuts.as_planned(contents, model, new, ranks)
    except UnknownSplitError as error:
        cause = f"does not show where AutoTP will cut it for {ranks} ranks: {error}"
        raise UnsupportedError(cause, file=folder, advice=ATTACH) from error
    if empty := [name for name, slicing in slicings.items() if not all(map(sum, zip(*slicing.widths, strict=True)))]:
        cause = f"would leave some of {ranks} ranks with nothing of {abbreviate(empty, 1)}"
        advice = "Give a --tensor-parallel that is at most the model's number of key and value heads."
        raise UnsupportedError(cause, file=folder, advice=advice)
    config, keep = job.config | {_SECTION: new | {"autotp_size": ranks}}, [f"{_SECTION}.autotp_size: {ranks}"]
    if type(total := config.get("train_batch_size")) is int and request.revision.new_batch:
        config["train_batch_size"] = total * ranks
        counted = f"train_batch_size, if it is set: {total * ranks}, since DeepSpeed counts every rank of AutoTP"
        keep.append(counted if job.stage < 3 else "no train_batch_size, which stage 3 counts in two ways under AutoTP")
    placement = TensorPlacement(contents, groups, replace(job, config=config), slicings, ranks)
    placement.keep = [*keep, f"the other settings of {_SECTION} as in {'the config' if request.config else 'the save'}"]
    return placement


def _section(value: Any) -> dict[str, Any]:
    return dict(plain_dict(value)) if is_dict(value) else {}


class TensorPlacement(Placement):
    """`slicings` has the parameters that are cut, each under the name that owns it."""

    kinds = ("tensor-parallel",)

    def __init__(
        self,
        contents: ZeroContents,
        groups: Sequence[ParameterGroup],
        job: TargetJob,
        slicings: Mapping[str, Slicing],
        ranks: int,
    ) -> None:
        super().__init__(contents, groups, job, Parallel(tensor=ranks))
        self._slicings, self._record = slicings, _record(contents, slicings, ranks)

    def held(self, mp_rank: int) -> tuple[ZeroContents, list[PlacedGroup]]:
        weights, holdings = self.contents.weights, {}
        for name in dict.fromkeys((*self.contents.model.module, *weights.tensors)):
            slicing = self._slicings.get(weights.tied.get(name, name))
            holdings[name] = Holding(name, [slicing.cut(mp_rank)] if slicing else ())
        return held(self.contents, holdings), self.undivided([group.held(holdings) for group in self.groups])

    def model_file(self, mp_rank: int, rank: int, state: dict[Any, Any]) -> dict[Any, Any]:
        degrees = {"pp_degree": 1, "tp_degree": self.parallel.tensor}
        return state | {"checkpoint_parallel_dimensions": degrees, "universal_checkpoint_info": self._record}


def _record(contents: ZeroContents, slicings: Mapping[str, Slicing], ranks: int) -> dict[str, Any]:
    """`universal_checkpoint_info`, from which Shardwright and `ds_to_universal` join the slices again."""
    weights = contents.weights
    names = [name for name in weights.tensors if name not in weights.tied and name not in weights.buffers]
    shapes = {f"^{re.escape(name)}$": weights.tensors[name].shape for name in names}
    cut = {f"^{re.escape(name)}$": slicing for name, slicing in slicings.items()}
    fused = {pattern: slicing for pattern, slicing in cut.items() if len(slicing.widths) > 1}

    def described(pattern: str, slicing: Slicing) -> dict[str, Any]:
        shape: list[Any] = list(shapes[pattern])
        shape[slicing.axis] = tuple(map(sum, slicing.widths))
        return {"patterns": [pattern], "shape": shape, "partition_dim": slicing.axis}

    return {
        "universal_checkpoint_version": 0.4,
        "parameter_with_row_parallelism_patterns": sorted(pattern for pattern in cut if cut[pattern].axis == 1),
        "tp_replicated_parameter_patterns": sorted(shapes.keys() - cut.keys()),
        "parameter_with_sub_params": [described(*each) for each in fused.items()],
        "sub_param_shard_widths": {pattern: [*map(list, slicing.widths)] for pattern, slicing in fused.items()},
        "affine_map": {"version": 1, "params": {p: _map(shape, cut.get(p), ranks) for p, shape in shapes.items()}},
    }


def _map(whole: Shape, slicing: Slicing | None, ranks: int) -> dict[str, Any]:
    """Each rank's slice, as boxes of the whole."""
    strides, slices = row_major_strides(whole), {}
    for rank in range(ranks):
        shape = Holding("", [slicing.cut(rank)] if slicing else ()).shape(whole)
        own, boxes, filled = row_major_strides(shape), [], 0
        if slicing is None:
            boxes.append((whole, 0, 0))
        else:
            axis, ranges = slicing.cut(rank)
            for start, stop in ranges:
                box = (*whole[:axis], stop - start, *whole[axis + 1 :])
                boxes.append((box, start * strides[axis], filled * own[axis]))
                filled += stop - start
        holders = [rank] if slicing else [*range(ranks)]
        pieces = [
            {"shape": [*box], "source": [source, [*strides]], "dest": [dest, [*own]], "locations": holders}
            for box, source, dest in boxes
        ]
        slices[rank] = {"shard_shape": [*shape], "pieces": pieces}
    return {"logical_shape": [*whole], "ranks": slices}
