"""Which matrices of transformers' language models AutoTP cuts, and along which axis.

`tensor_plans.json` has each class's `tp_plan`, as DeepSpeed puts it together. `make architectures` writes it.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from shardwright.huggingface.architectures import Config, architecture_of

_AXES = {"colwise": 0, "colwise_rep": 0, "colwise_gather_output": 0, "rowwise": 1}


@dataclass(frozen=True)
class TensorPlan:
    """One class's.

    Attributes:
        embedding: The input embedding's name, and `head` the output embedding's.
        styles: Patterns for the ends of modules' names, each with transformers' word for how it is cut.
        splits_tied: An embedding that is tied to the head is cut along the vocabulary, unless the job says otherwise.
    """

    embedding: str | None
    head: str | None
    styles: Sequence[Sequence[str]]
    splits_tied: bool

    def axis(self, module: str) -> int | None:
        """Of a linear layer's weight. None if every rank has all of it."""
        return _AXES.get(next((style for pattern, style in self.styles if fnmatchcase(module, f"*{pattern}")), ""))


def tensor_plan(config: Config, names: Collection[str]) -> TensorPlan | None:
    """None unless the names are those of a class that has a plan, with nothing wrapped around it."""
    model = architecture_of(config, names)
    facts = model and _plans().get(model.name)
    if not model or not facts or model.embedding not in names or model.head not in names:
        return None
    return TensorPlan(model.embedding, model.head, **facts)


@functools.cache
def _plans() -> dict[str, dict[str, Any]]:
    return dict(json.loads(Path(__file__).with_name("tensor_plans.json").read_bytes())["plans"])
