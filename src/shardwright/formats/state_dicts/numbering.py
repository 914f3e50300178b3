"""Names for optimizer state that the files only number."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

#: A group's parameters in order: each one's number, and its shape or size. None where it has no state to show that.
Slots = Sequence[tuple[Hashable, Hashable]]


def name_by_order(groups: Sequence[Slots], model: Mapping[str, Hashable]) -> dict[Hashable, str]:
    """A group takes its parameters in the model's order, so a number is named if only one can be in its place.

    Scripts also sort or reverse them. If the shapes fit such an order too, only what all orders agree on is named.
    """
    orders = (list(model), sorted(model), list(model)[::-1])
    own, *others = (_placed(groups, {name: model[name] for name in order}) for order in orders)
    agreed = {n: name for n, name in (own or {}).items() if all(o is None or o.get(n) == name for o in others)}
    return agreed | name_by_shape(groups, model)


def name_by_shape(groups: Sequence[Slots], model: Mapping[str, Hashable]) -> dict[Hashable, str]:
    """With no order to go by: those whose shape only one parameter has."""
    slots = [slot for group in groups for slot in group]
    claims, counts = Counter(shape for _, shape in slots), Counter(model.values())
    names = {shape: name for name, shape in model.items()}
    return {number: names[shape] for number, shape in slots if claims[shape] == counts[shape] == 1}


def _placed(groups: Sequence[Slots], model: Mapping[str, Hashable]) -> dict[Hashable, str] | None:
    """None if the groups do not fit this order. What one group is sure of narrows the choice for the others."""
    named: dict[Hashable, str] = {}
    while True:
        before = len(named)
        for slots in groups:
            taken = set(named.values()) - {named.get(number) for number, _ in slots}
            free = [(name, shape) for name, shape in model.items() if name not in taken]
            first, last = _earliest(slots, free), _earliest(slots[::-1], free[::-1])
            if first is None or last is None:
                return None
            named |= {number: name for number, name in first.items() if last[number] == name}
        if len(named) == before:
            return named


def _earliest(slots: Slots, free: Sequence[tuple[str, Hashable]]) -> dict[Hashable, str] | None:
    rest, found = iter(free), {}
    for number, wanted in slots:
        name = next((name for name, shape in rest if wanted in (None, shape)), None)
        if name is None:
            return None
        found[number] = name
    return found
