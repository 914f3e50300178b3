"""What the stages of a saved pipeline held, and which of their copies of a tied module a new stage takes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from shardwright.errors import UnsupportedError
from shardwright.transfer.samples import is_near, is_zero

if TYPE_CHECKING:
    from shardwright.formats.deepspeed.contents import ZeroContents

TIED = "tied_modules."


def layer_of(name: str) -> int | None:
    head = name.partition(".")[0]
    return int(head) if head.isdecimal() and len(head) < 7 else None


def key_of(name: str) -> str | None:
    """The key of the tied module that a stage's own name belongs to."""
    return name.split(".")[1] if name.startswith(TIED) else None


def within_layer(name: str) -> str:
    return name.split(".", 2)[2] if name.startswith(TIED) else name.partition(".")[2]


def free_number(held: Sequence[Collection[int]], taken: Collection[int], stage: int) -> int:
    """The name of a tied layer that has no file. `held` are each stage's other layers.

    It is the first number after the previous stages' layers; on the last of several stages, the one after all others.
    """
    taken = set(taken).union(*held)
    before = taken if 0 < stage == len(held) - 1 else set[int]().union(*held[:stage])
    return next(layer for layer in count(max(before, default=-1) + 1) if layer not in taken)


@dataclass(frozen=True)
class SavedStage:
    """One stage.

    Attributes:
        part: What its own files hold, under its own names.
        names: For each parameter that it trained, the name in the whole model.
        layers: Those that its model file names. Tied and frozen ones are not among them.
        tied: By the key of each tied module that it trained, the layers whose files hold that.
    """

    part: ZeroContents
    names: Mapping[str, str]
    layers: Collection[int]
    tied: Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class SavedPipeline:
    """The stages in order, and `files`: each layer's state dict, as pickled. A layer that is a function has none."""

    stages: Sequence[SavedStage] = ()
    files: Mapping[int, Any] = field(default_factory=dict)

    def unfiled(self, stage: int, layers: int) -> list[int]:
        """The layers without a file that a stage may have had, in a pipeline of that many.

        Each is a function, or a tied layer with a `forward_fn`, and nothing in a save tells which.
        """
        first = max((layer for each in self.stages[:stage] for layer in each.layers), default=-1) + 1
        stop = min((layer for each in self.stages[stage + 1 :] for layer in each.layers), default=layers)
        return [layer for layer in range(first, stop) if layer not in self.files]

    def users(self, key: str, own: Collection[int], layers: int) -> list[SavedStage]:
        """The stages whose copy of a tied module may have served any of the layers `own`."""
        return [
            stage
            for number, stage in enumerate(self.stages)
            if key in stage.tied and not {*stage.tied[key], *self.unfiled(number, layers)}.isdisjoint(own)
        ]

    def like(self, stage: int, stages: int) -> SavedStage:
        """The one whose client state a new stage takes."""
        return self.stages[stage * len(self.stages) // stages]


def one_copy(contents: ZeroContents, stages: Sequence[SavedStage], key: str) -> dict[str, str]:
    """For a stage that takes over a tied module from these: by its own names, the whole model's that it continues.

    DeepSpeed adds up the stages' gradients only for `tied_weight_attr`. Those copies differ by rounding at most.
    Any other parameter is trained by each stage for itself, so it can be joined only if one alone ever used it.
    """
    trained, chosen = contents.optimizer, {}

    def alike(one: str, other: str) -> bool:
        first, second = ({"": trained.masters[name], **trained.state.get(name, {})} for name in (one, other))
        return first.keys() == second.keys() and all(is_near(first[each], second[each]) for each in first)

    def used(name: str) -> bool:
        state = trained.state.get(name)
        return not state or not all(map(is_zero, state.values()))

    for own in dict.fromkeys(name for stage in stages for name in stage.names if key_of(name) == key):
        copies = [stage.names[own] for stage in stages if own in stage.names]
        if not all(alike(copies[0], other) for other in copies[1:]):
            copies = [*filter(used, copies)] or copies[:1]
            if not all(alike(copies[0], other) for other in copies[1:]):
                raise UnsupportedError(
                    f"has stages that each trained {own} for themselves, and a stage of the new job would have one "
                    "copy for both",
                    file=contents.model.path.parent,
                    advice="Keep its layers on different stages. DeepSpeed ties only what tied_weight_attr names.",
                    code="layout-changed",
                )
        chosen[own] = copies[0]
    return chosen
