"""Which layers of a pipeline each stage holds, and which of them are its tied modules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from shardwright.layouts.contents import Contents
from shardwright.layouts.model_file import ModelFile, shapes_of
from shardwright.layouts.samples import rounds_to

TIED = "tied_modules."


def layer_of(name: str) -> int | None:
    head = name.partition(".")[0]
    return int(head) if head.isdecimal() and len(head) < 7 else None


def within_layer(name: str) -> str:
    return name.split(".", 2)[2] if name.startswith(TIED) else name.partition(".")[2]


class Numbering:
    """Finds the layer numbers of each stage's tied modules.

    Attributes:
        held: For each stage, the layers that its model file names.
        inferred: Numbers given to tied layers that have no file. DeepSpeed writes none for one with a `forward_fn`.
        unfiled: Of those, the ones whose module has no file on any stage.
    """

    def __init__(self, parts: Sequence[Contents], whole: ModelFile, filed: set[int]) -> None:
        self._parts, self._whole, self._filed = parts, whole, filed
        self.held: list[set[int]] = []
        for part in parts:
            listed = [name for each in part.model.state.get("param_shapes") or () for name in shapes_of(each)]
            names = (*listed, *part.trained.masters, *part.model.buffer_names)
            self.held.append({layer for layer in map(layer_of, names) if layer is not None})
        self.inferred: list[int] = []
        self.unfiled: list[int] = []

    def tied_layers(self, trust_values: bool) -> dict[tuple[int, str], list[int]]:
        """By stage and key."""
        modules: dict[tuple[int, str], list[str]] = defaultdict(list)
        for stage, part in enumerate(self._parts):
            for name in part.trained.masters:
                if name.startswith(TIED):
                    modules[stage, name.split(".")[1]].append(name)
        found: dict[tuple[int, str], list[int]] = {module: [] for module in modules}
        for layer in sorted(self._filed.difference(*self.held)):
            fitting = [module for module, names in modules.items() if self._fits(layer, module[0], names, trust_values)]
            if fitting:
                found[min(fitting, key=lambda module: len(found[module]))].append(layer)
        has_file = {key for (_, key), layers in found.items() if layers}
        for (stage, key), layers in found.items():
            if not layers:
                layers.append(self._free_number(stage))
                self.inferred += layers
                if key not in has_file and self._parts[stage].layout != "plain":
                    self.unfiled += layers
                    has_file.add(key)
        return found

    def _fits(self, layer: int, stage: int, names: Sequence[str], trust_values: bool) -> bool:
        earlier, later = set().union(*self.held[:stage]), set().union(*self.held[stage + 1 :])
        if not max(earlier, default=-1) < layer < min(later, default=layer + 1):
            return False
        for name in names:
            view, master = (
                self._whole.views.get(f"{layer}.{within_layer(name)}"),
                self._parts[stage].trained.masters[name],
            )
            if view is None or view.shape != master.shape or (trust_values and not rounds_to(master, view.tensor())):
                return False
        return True

    def _free_number(self, stage: int) -> int:
        """The first after the previous stages' layers; on the last of several stages, the one after all others."""
        taken = self._filed.union(self.inferred, *self.held)
        before = taken if 0 < stage == len(self.held) - 1 else set().union(*self.held[:stage])
        return next(layer for layer in count(max(before, default=-1) + 1) if layer not in taken)
