"""What only a live job knows of its model. `attach` stores it with each save, and `save_model` plans from it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

from shardwright.huggingface.rules import Spelling
from shardwright.storage.documents import JsonFormat

#: Its key in a manifest's `recorded`.
TOPIC = "model"
#: In a save's client state: frozen weights that no base model can supply, such as resized embeddings.
RESIZED_KEY = "shardwright_resized"


@dataclass(frozen=True)
class Loader:
    """What `save_pretrained` and `from_pretrained` do with one model's tensors.

    Attributes:
        ties: Each alias that loading ties, with its source.
        unsaved: Names that loading makes anew.
    """

    spelling: Spelling = field(default_factory=Spelling)
    ties: dict[str, str] = field(default_factory=dict)
    unsaved: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelRecord:
    """The model in an engine. Names are the engine's module's, but for `loader`, which has the inner model's.

    Attributes:
        prefix: What a wrapper puts before the names of the model of transformers, PEFT or diffusers.
        files: The text of its config.json and generation_config.json. Under PEFT, the base model's.
        code: The text of its own Python modules, if it is no class of transformers'. It is copied, never run.
        loader: None if transformers does not say, and its own classes' rules hold.
        adapters: The text of each PEFT adapter's config.
        tied: Each alias, with its owner.
        untrained: The frozen parameters and the buffers, whether the save has them or not. None if ranks differ.
        resized: Frozen weights that the base model cannot supply, such as embeddings with another number of rows.
        merged: PEFT's layers whose base weight had the adapter merged in.
        masters_differ: The model did not hold the master weights, rounded.
        problem: Why the save's tensors are not the model's, if they are not.
    """

    prefix: str = ""
    files: dict[str, str] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)
    loader: Loader | None = None
    adapters: dict[str, str] = field(default_factory=dict)
    tied: dict[str, str] = field(default_factory=dict)
    untrained: tuple[str, ...] | None = None
    resized: tuple[str, ...] = ()
    merged: tuple[str, ...] = ()
    masters_differ: bool = False
    problem: str | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(json.loads(text), dict) for text in (*self.files.values(), *self.adapters.values())):
            raise ValueError("a config is not an object")
        if not all(re.fullmatch(r"\w+\.py", name) for name in self.code):
            raise ValueError("a module's name is not a plain file name")

    @property
    def config(self) -> dict[str, Any] | None:
        return json.loads(self.files["config.json"]) if "config.json" in self.files else None


FORMAT = JsonFormat(ModelRecord, "the record of a model", "Copy the manifest again from where it was written.")
