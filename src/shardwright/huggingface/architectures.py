"""What transformers does with each of its own model classes, for saves that recorded nothing.

`architectures.json` is written by `make architectures`, which builds every class and reads the facts off it.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.huggingface.conversions import rules_used
from shardwright.huggingface.rules import Direction, Pass, Rule, Spelling

Config = Mapping[str, Any]


class Part(NamedTuple):
    """A model inside another. `keys` lead to its config, and the Auto class `role` makes one of another type."""

    path: str
    model_type: str
    name: str
    keys: list[str]
    role: str


@dataclass(frozen=True)
class Architecture:
    """One model class, with a config.

    Attributes:
        prefix: Its `base_model_prefix`.
        ties: Patterns for each alias and its source, which hold where the config ties the embeddings.
        unsaved: Names that `save_pretrained` leaves out, because loading makes them anew.
        roots: The first components of its names. Empty if the class could not be built.
        embedding: The input embedding's name; `head` is the output embedding's, and `first` the first tensor's.
        vocabulary: The keys that lead to the setting for the embedding's rows.
        scales_if_tied: Its forward pass reads `tie_word_embeddings`.
    """

    name: str
    model_type: str
    config: Config
    prefix: str = ""
    ties: Mapping[str, str] = field(default_factory=dict)
    unsaved: Collection[str] = ()
    roots: Collection[str] = ()
    embedding: str | None = None
    head: str | None = None
    first: str | None = None
    vocabulary: Collection[str] = ()
    scales_if_tied: bool = False
    parts: Collection[Any] = ()

    @property
    def always_tied(self) -> bool:
        """Whether its config class overrules a false `tie_word_embeddings`."""
        return bool(_family(self.model_type).get("always_tied"))

    def models(self, path: str = "") -> Iterator[tuple[str, Architecture]]:
        """Itself and every model inside it, each with the prefix of its names."""
        yield path, self
        for part in map(Part._make, self.parts):
            config = within(self.config, part.keys)
            kind = config.get("model_type") if config is not self.config else None
            other = kind != part.model_type and isinstance(kind, str) and _family(kind).get("roles", {}).get(part.role)
            inner = _architecture(str(kind), other, config) if other else None
            inner = inner or _architecture(part.model_type, part.name, config)
            yield from inner.models(f"{path}{part.path}.") if inner else ()

    def landmarks(self) -> set[str]:
        """The names by which to know it: its embedding's, or else its first tensor's."""
        name = self.embedding or self.first
        for path, model in self.models():
            if path and self.embedding and self.embedding.startswith(path) and model.embedding:
                swapped = model.model_type not in [part[1] for part in self.parts]
                name = path + model.embedding if swapped else name
        return self.spellings_of(name) if name else set()

    def spellings_of(self, name: str) -> set[str]:
        """A live name, and the saved one, which was the live one in earlier releases."""
        return {name, Pass(self.spelling().rules, saving=True).renamed(name)}

    def rules(self) -> list[Rule]:
        """All that loading tries. A model's rules cover the models of its own class or type inside it."""
        rules: list[Rule] = []
        claimed: list[tuple[str, str]] = []
        for path, model in self.models():
            key = model.name if model.name in _table()["rules"] else model.model_type
            if any(path.startswith(outer) and name in (model.name, key) for outer, name in claimed):
                continue
            scope = path.removeprefix(self.prefix).removeprefix(".")
            scopes = (f"{self.prefix}.{scope}" if self.prefix else scope, scope) if path else ("",)
            if found := _rules(key):
                rules += [replace(rule, scopes=scopes) for rule in found]
                claimed += [(path, model.name), (path, key)]
        return rules

    def spelling(self, loaded: Collection[str] | None = None) -> Spelling:
        """That of a model loaded from files with these names, or else of one that was made from its config."""
        if loaded is None:
            return Spelling(tuple(rule for rule in self.rules() if rule.kind != "PrefixChange"))
        return Spelling(rules_used(loaded, [*self.rules(), *_rules("legacy")]))

    def declared_ties(self, names: Collection[str] = ()) -> dict[str, str]:
        """Each alias that loading ties, with its source. Patterns are tried on `names`."""
        ties: dict[str, str] = {}
        for path, model in self.models():
            own = [name.removeprefix(path) for name in names if name.startswith(path)]
            for alias, source in model.ties.items() if model._ties_embeddings() else ():
                if re.fullmatch(r"[\w.]+(weight|bias)", alias) and re.fullmatch(r"[\w.]+", source):
                    ties[path + alias] = path + source
                else:
                    aliases, sources = (sorted(filter(re.compile(each).match, own)) for each in (alias, source))
                    ties |= {path + one: path + other for one, other in zip(aliases, cycle(sources))}
        return {alias: ties.get(source, source) for alias, source in ties.items()}

    def _ties_embeddings(self) -> bool:
        stated = self.config.get("tie_word_embeddings")
        if self.always_tied and not from_transformers_4(self.config):
            return True
        text = within(self.config, ["text_config"]).get("tie_word_embeddings")
        if stated is None or (text is False and from_transformers_4(self.config)):  # before 5, the text config decided
            stated = text
        return bool(_family(self.model_type).get("tied")) if stated is None else stated is True


def from_transformers_4(config: Config) -> bool:
    return str(config.get("transformers_version")).startswith(("3.", "4."))


def within(config: Config, keys: Collection[str]) -> Config:
    """The config that `keys` lead to. Older files keep a text model's settings at the top."""
    for key in keys:
        inner = config.get(key)
        config = inner if isinstance(inner, Mapping) else config if key == "text_config" else {}
    return config


def architectures_of(config: Config | None) -> list[Architecture]:
    """Every class that takes this config, the one that it names first. A model with code of its own has none."""
    if not config or config.get("auto_map") or not isinstance(kind := config.get("model_type"), str):
        return []
    stated = config.get("architectures")
    found = [_architecture(kind, name, config) for name in _family(kind).get("classes", ())]
    return sorted(filter(None, found), key=lambda each: not isinstance(stated, list) or each.name not in stated)


def architecture_of(config: Config | None, names: Collection[str] = ()) -> Architecture | None:
    """The class that the config names, unless another of its type fits the names better, as with a new head."""
    found, roots = architectures_of(config), {name.partition(".")[0] for name in names}
    stated = (config or {}).get("architectures") or ()
    if found and found[0].name in stated and (not found[0].roots or roots <= set(found[0].roots)):
        return found[0]
    return min(found, key=lambda each: (len(roots - set(each.roots)), len(set(each.roots) - roots)), default=None)


def _architecture(model_type: str, name: str, config: Config) -> Architecture | None:
    facts = _family(model_type).get("classes", {}).get(name)
    return None if facts is None else Architecture(name, model_type, config, **facts)


@functools.cache
def _table() -> dict[str, dict[str, str]]:
    """The file has an entry on each line, and an export needs few of them: they stay text until then."""
    table: dict[str, dict[str, str]] = {}
    section: dict[str, str] = {}
    for line in Path(__file__).with_name("architectures.json").read_text(encoding="utf-8").splitlines():
        key, _, value = line.partition(":")
        if value == "{":
            section = table[key.strip('"')] = {}
        elif value:
            section[key.strip('"')] = value.removesuffix(",")
    return table


@functools.cache
def _family(model_type: str) -> dict[str, Any]:
    return dict(json.loads(_table()["families"].get(model_type, "{}")))


@functools.cache
def _rules(key: str) -> list[Rule]:
    def direction(way: dict[str, Any]) -> Direction:
        return Direction(way["regex"], *(tuple(way.get(part, ())) for part in ("sources", "targets", "operations")))

    entries = json.loads(_table()["rules"].get(key, "[]"))
    return [Rule(entry["kind"], direction(entry["load"]), direction(entry["save"])) for entry in entries]
