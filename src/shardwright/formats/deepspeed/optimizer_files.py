"""The flat buffers in all ranks' `*_optim_states.pt` files, checked against each other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from shardwright.checkpoint.state import OptimizerGroup
from shardwright.errors import DamagedError
from shardwright.formats.deepspeed.contents import ZeroOptimizerState
from shardwright.formats.deepspeed.files import mixed, open_shard
from shardwright.formats.deepspeed.shares import is_mine
from shardwright.serialization.inert import Call, as_dict, as_int, dig
from shardwright.serialization.pickled_tensors import as_number, as_tensor, as_view
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.parallel import opening_ahead
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Shape, Source, Tensor
from shardwright.transfer.sources import Deferred

ZERO3_MASTERS, FLAT_MASTERS = "fp32_flat_groups", "single_partition_of_fp32_groups"


class OptimizerFile:
    """One rank's file.

    Attributes:
        wrapper: What DeepSpeed's optimizer saved.
        masters: This rank's part of each flat buffer.
        states: The inner optimizer's state for each flat buffer, as pickled.
        groups: Each parameter group's settings, and the numbers of its flat buffers.
    """

    def __init__(self, path: StoragePath) -> None:
        self.path = path
        with interpreting(path):
            self.top = as_dict(open_shard(path).value)
            self.wrapper = as_dict(self.top["optimizer_state_dict"])
            self.masters = [as_tensor(x) for x in self.wrapper.get(ZERO3_MASTERS, self.wrapper.get(FLAT_MASTERS, ()))]
            inner = self.wrapper.get("optimizer_state_dict", self.wrapper.get("base_optimizer_state"))
            self.states: list[dict[str, Any]] = []
            self.groups: list[tuple[dict[str, Any], range]] = []
            if isinstance(inner, list):  # elastic: no settings, but for the step where the groups had it
                step = self.wrapper.get("base_optimizer_state_step")
                self.states = [as_dict(state) for state in inner]
                self.groups = [({} if step is None else {"step": step}, range(i, i + 1)) for i in range(len(inner))]
            else:
                for group in map(as_dict, dig(inner, "param_groups") or ()):
                    first = len(self.states)
                    self.states += [as_dict(as_dict(as_dict(inner)["state"]).get(key)) for key in group["params"]]
                    settings = {key: value for key, value in group.items() if key != "params"}
                    self.groups.append((settings, range(first, len(self.states))))

    @property
    def partition_counts(self) -> list[int]:
        count = self.wrapper["partition_count"]
        return [as_int(each) for each in (count if isinstance(count, list) else [count])]

    def fingerprint(self) -> dict[str, object]:
        """What all ranks of one save have in common."""
        holders = [*self.states, *(settings for settings, _ in self.groups)]
        steps = [as_number(holder["step"]) for holder in holders if "step" in holder]
        facts: dict[str, object] = {
            "world size": max(self.partition_counts),
            "optimizer step": max((int(step) for step in steps if step is not None), default=None),
            "number of flat buffers": len(self.masters),
            "precision": [master.dtype.name for master in self.masters],
            "DeepSpeed release": str(self.top.get("ds_version"))[:40],
        }
        if not steps:  # a weaker sign, since a scheduler fed with each rank's own loss can make ranks differ
            facts["learning rate"] = [str(as_number(settings.get("lr"))) for settings, _ in self.groups]
        return facts

    def settings(self) -> dict[tuple[int, str], object]:
        """By group and name, in a form that can be compared."""
        return {(n, key): _comparable(value) for n, (each, _) in enumerate(self.groups) for key, value in each.items()}


@dataclass
class FlatBuffer:
    """One flat buffer: each rank's part of the masters, and of each state that has one."""

    masters: list[Tensor] = field(default_factory=list)
    states: dict[str, list[Tensor | None]] = field(default_factory=dict)


@dataclass
class OptimizerFiles:
    first: OptimizerFile
    places: Sequence[StoragePath]
    buffers: list[FlatBuffer]
    rank_setting: str | None = None

    @classmethod
    def read(cls, first: OptimizerFile, paths: Sequence[StoragePath], *, alike: bool = False) -> OptimizerFiles:
        """Only rank 0's pickle is kept, so that a thousand ranks take little memory.

        `alike` says that all ranks have parts of the same buffers, so that other readers' files need not be opened.
        """
        with interpreting(first.path):
            expected, settings, uneven = first.fingerprint(), first.settings(), None
        buffers = [FlatBuffer() for _ in first.masters]
        mine = (path for rank, path in enumerate(paths) if rank and (not alike or is_mine(rank, len(paths))))
        opened = opening_ahead(OptimizerFile, mine)
        for rank, path in enumerate(paths):
            if alike and not is_mine(rank, len(paths)):
                _add_unopened(buffers, rank, path)
                continue
            file = opened(path) if rank else first
            with interpreting(path):
                for what, value in file.fingerprint().items():
                    if value != expected.get(what):
                        raise mixed(path, what, value, expected.get(what), first.path)
                if rank and not uneven and (own := file.settings()) != settings:
                    uneven = next(str(key[1]) for key in own | settings if own.get(key) != settings.get(key))
                for index, buffer in enumerate(buffers):
                    buffer.masters.append(file.masters[index])
                    for key, value in (file.states[index] if len(file.states) == len(buffers) else {}).items():
                        if not is_scalar(key, value):
                            view = as_view(value)
                            parts = buffer.states.setdefault(str(key), [None] * len(paths))
                            parts[rank] = view.tensor() if view else None
        return cls(first, paths, buffers, uneven)

    def cut(
        self,
        shapes: Sequence[Mapping[str, Shape]],
        fits: Callable[[int, int, int], bool],
        split: Callable[[int, Sequence[Tensor]], dict[str, Tensor]],
    ) -> ZeroOptimizerState:
        """Name what is in the buffers.

        Args:
            shapes: Each buffer's parameters.
            fits: Whether, for (buffer, rank), a part of this many elements is what the layout calls for.
            split: Turns (buffer, its parts) into tensors by name.
        """
        first = self.first
        if len(shapes) != len(self.buffers):
            raise self._foreign(0)
        trained = ZeroOptimizerState(wrapper=first.wrapper, rank_setting=self.rank_setting)
        if len(first.states) != len(self.buffers):
            trained.state_problem = "the optimizer saved its state in a form of its own"
        for index, buffer in enumerate(self.buffers):
            for rank, part in enumerate(buffer.masters):
                if len(part.shape) != 1 or not fits(index, rank, part.numel):
                    raise self._foreign(rank)
            trained.masters |= split(index, buffer.masters)
            state: dict[str, dict[str, Tensor]] = {}
            for key, parts in buffer.states.items():
                whole = [p for rank, p in enumerate(parts) if p and len(p.shape) == 1 and fits(index, rank, p.numel)]
                if len(whole) < len(parts) or len({part.dtype for part in whole}) > 1:
                    trained.state_problem = f"the optimizer's state {key!r} does not have one value for each element"
                    break
                state[key] = split(index, whole)
            else:
                trained.state |= {name: {key: state[key][name] for key in state} for name in shapes[index]}
        if len(trained.masters) != sum(map(len, shapes)):
            raise ValueError("a parameter is in two flat buffers")
        for settings, members in first.groups if len(first.states) == len(self.buffers) else ():
            scalars = {k: v for index in members for k, v in first.states[index].items() if is_scalar(k, v)}
            trained.groups.append(
                OptimizerGroup({n: s for i in members for n, s in shapes[i].items()}, settings, scalars)
            )
        return trained

    def _foreign(self, rank: int) -> DamagedError:
        return DamagedError(
            "does not have the sizes that the model file's parameters call for, so they are from different runs",
            file=self.places[rank],
            advice="Bring together the files of one save, or use an earlier checkpoint.",
            code="shards-mixed",
        )


def _add_unopened(buffers: list[FlatBuffer], rank: int, path: StoragePath) -> None:
    """Give a rank parts like rank 0's, which are looked for in its file when they are first read."""

    @cache
    def sources() -> dict[tuple[int, str | None], Source]:
        file = OptimizerFile(path)
        found: dict[tuple[int, str | None], Source] = {(n, None): part.source for n, part in enumerate(file.masters)}
        for index, state in enumerate(file.states):
            found |= {(index, str(key)): view.tensor().source for key, x in state.items() if (view := as_view(x))}
        return found

    def like(first: Tensor, index: int, key: str | None) -> Tensor:
        def find() -> Source:
            with interpreting(path):
                return sources()[index, key]

        return Tensor(first.dtype, first.shape, Deferred(first.source.size, find))

    for index, buffer in enumerate(buffers):
        buffer.masters.append(like(buffer.masters[0], index, None))
        for key, parts in buffer.states.items():
            parts[rank] = parts[0] and like(parts[0], index, key)


def _comparable(value: Any, depth: int = 4) -> object:
    """A pickled value as plain data, down to `depth`. NaN equals itself."""
    if as_view(value):
        return repr(as_number(value))
    if isinstance(value, Call):  # such as one of NumPy's scalars
        value = value.args
    if isinstance(value, list | tuple | dict):
        parts = value.items() if isinstance(value, dict) else value
        return [_comparable(part, depth - 1) for part in parts] if depth else None
    return repr(value) if isinstance(value, float) else value if isinstance(value, int | str | bytes) else None


def is_scalar(key: str, value: Any) -> bool:
    """Whether this state is one value for a whole buffer."""
    view = as_view(value)
    if view is not None:
        return not view.shape or (key == "step" and view.shape == (1,))
    return value is None or isinstance(value, int | float | str)
