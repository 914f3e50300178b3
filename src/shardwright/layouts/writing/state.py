"""The optimizer's state by parameter, with nothing left in it of the layout that held it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardwright.containers.inert import as_dict, is_dict
from shardwright.containers.pickled_tensors import as_number, as_view, pickled_tensor
from shardwright.errors import UnsupportedError
from shardwright.layouts.contents import Contents, Group
from shardwright.layouts.files import TagFolder
from shardwright.layouts.flat import undo_round_robin
from shardwright.layouts.group import optimizer_files
from shardwright.layouts.optimizer_files import OptimizerFile
from shardwright.storage.places import Place
from shardwright.tensors import FP16, FP32, PRECISIONS, DType, Shape, Tensor
from shardwright.transfer.casts import cast

#: Among a group's tensors, the master weights. No optimizer names a state so.
MASTER = ""

#: Scalars of torch's optimizers that depend on the step count alone.
_COUNTERS = frozenset(("step", "mu_product", "eta", "mu"))
#: State that gives away an optimizer which works on more than one element at a time.
_SIGNS = {"absmax": "8-bit (bitsandbytes)", "bnb": "8-bit (bitsandbytes)", "RMS": "Adafactor", "worker_error": "1-bit"}


@dataclass(frozen=True)
class ParameterGroup:
    """One of the optimizer's groups.

    Attributes:
        shapes: Its parameters, in the order that the script gave them.
        tensors: By MASTER or the state's name, then by parameter. Each of those has one type throughout.
    """

    shapes: dict[str, Shape]
    tensors: dict[str, dict[str, Tensor]]
    settings: dict[str, Any]
    scalars: dict[str, Any]

    def own_scalars(self) -> dict[str, Any]:
        """A copy for one flat buffer. The optimizer adds to `step` in place, so no two buffers may share one."""
        views = {key: as_view(value) for key, value in self.scalars.items()}
        return self.scalars | {key: pickled_tensor(view.tensor()) for key, view in views.items() if view}


def parameter_groups(contents: Contents, round_robin: bool) -> list[ParameterGroup]:
    """`round_robin` is whether the save was made with it."""
    trained, groups = contents.trained, []
    for group in trained.groups:
        names = undo_round_robin(list(group.shapes), contents.world_size) if round_robin else list(group.shapes)
        tensors = {MASTER: {name: trained.masters[name] for name in names}}
        for key in dict.fromkeys(key for name in names for key in trained.state.get(name, ())):
            tensors[key] = {name: trained.state[name][key] for name in names if key in trained.state.get(name, ())}
        for key, by_name in tensors.items():
            if len({tensor.dtype for tensor in by_name.values()}) > 1:
                tensors[key] = {name: cast(tensor, FP32) for name, tensor in by_name.items()}
        groups.append(ParameterGroup({n: group.shapes[n] for n in names}, tensors, group.settings, group.scalars))
    return groups


def parameter_types(contents: Contents) -> dict[str, DType]:
    """Each trained parameter's type in the model."""
    views = contents.model.views
    return {name: views[name].dtype for name in contents.trained.masters if name in views}


def precision_of(contents: Contents) -> DType:
    """The job's precision. Frozen parameters may be narrower, and under `zero.Init` trained ones may be wider."""
    model, types = contents.model, set(parameter_types(contents).values())
    if any(model.config(key, "enabled") is True for key in ("bf16", "bfloat16", "fp16")):
        return model.precision
    if types == {FP32} and contents.trained.wrapper.get("dynamic_loss_scale") is True:
        return FP16
    return types.pop() if len(types) == 1 and types <= set(PRECISIONS.values()) else model.precision


def rank_files(contents: Contents, folder: Place) -> Iterator[OptimizerFile]:
    """The optimizer files of the first data-parallel group, opened one at a time."""
    shards = TagFolder.scan(folder).groups.get(0)
    places = optimizer_files(shards, contents.model) if shards else {}
    return (OptimizerFile(places[rank]) for rank in range(contents.world_size) if rank in places)


def refuse_split_models(contents: Contents, folder: Place) -> None:
    """Their ranks hold different parameters, so the files do not tell the groups of a job with the whole model."""
    names = {"experts": "a mixture of experts (MoE) with expert parallelism", "pipeline": "a pipeline-parallel model"}
    if kind := next((kind for kind in contents.kinds if kind in names), None):
        advice = "Resume it on the ranks that wrote it, or take its weights with `shardwright export`."
        raise UnsupportedError(f"holds {names[kind]}, which cannot be resharded", file=folder, advice=advice)


def refuse_other_optimizers(contents: Contents, folder: Place) -> None:
    """Only state with one value for each element, or one for all ranks, means the same after another cut."""
    trained = contents.trained
    problem, name = trained.state_problem, contents.model.config("optimizer", "type")
    if any(group.settings.get("use_muon") for group in trained.groups):
        problem, name = "it works on whole matrices", "Muon"
    elif contents.model.config("zero_optimization", "zenflow") is not None:
        problem, name = "it holds matrices transposed, and part of its state apart", "ZenFlow"
    elif not problem and (key := _partition_scalar(trained.groups, rank_files(contents, folder))):
        problem = f"its state {key!r} describes one rank's partition"
    elif not problem and sum(len(group.shapes) for group in trained.groups) != len(trained.masters):
        problem = "its parameter groups were not saved"
    if problem:
        name = name or next((name for sign, name in _SIGNS.items() if sign in problem), None)
        raise UnsupportedError(
            f"the state of its {f'{name} ' if name else ''}optimizer cannot be cut by element: {problem}",
            file=folder,
            advice="Take the weights with `shardwright export`, and start a new optimizer from them.",
            code="optimizer-unsupported",
        )


def _partition_scalar(groups: list[Group], ranks: Iterator[OptimizerFile]) -> str | None:
    """A scalar that is not the same for every flat buffer of its group."""
    keys = {key for group in groups for key, value in group.scalars.items() if value is not None} - _COUNTERS
    for file in ranks if keys else ():
        for group, (_, buffers) in zip(groups, file.groups, strict=False):
            for key in sorted(keys & group.scalars.keys()):
                if any(_value(file.states[index].get(key)) != _value(group.scalars[key]) for index in buffers):
                    return key
    return None


def _value(scalar: Any) -> Any:
    return as_number(scalar) if as_view(scalar) else scalar


def plain_dict(value: Any) -> Any:
    """Nested dicts of any class as plain ones."""
    return {key: plain_dict(each) for key, each in as_dict(value).items()} if is_dict(value) else value
