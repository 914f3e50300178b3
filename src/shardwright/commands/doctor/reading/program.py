"""What the training script's source says of itself. It is parsed, never imported."""

from __future__ import annotations

import ast
import re
import warnings
from dataclasses import dataclass, field

from shardwright.commands.doctor.reading.launch import Launch
from shardwright.commands.doctor.reading.words import number
from shardwright.errors import ShardwrightError
from shardwright.storage.documents import read_user_text

_LIGHTNING = re.compile(r"^\s*(?:import|from)\s+(?:lightning|pytorch_lightning|lightning_fabric)\b", re.MULTILINE)
_DISTRIBUTED = re.compile(r"\bdeepspeed\.init|\binit_process_group\b|\bAccelerator\(|Trainer\(")
_SPAWNS = re.compile(
    r"\bspawn\(|\bstart_processes\(|\belastic_launch\b|\bnotebook_launcher\b|^import ray\b", re.MULTILINE
)
_DEVICES = ("devices", "trainer.devices", "trainer.gpus", "gpus")
_NODES = ("num_nodes", "trainer.num_nodes")


@dataclass(frozen=True)
class Program:
    """The script that a launch runs.

    Attributes:
        text: None if the file is not on this machine.
        trains: Whether it, or its arguments, show it to be a job of several processes.
        settings: Lightning's `devices` and `num_nodes`, where they are plain numbers.
    """

    text: str | None
    lightning: bool
    trains: bool
    spawns: bool
    settings: dict[str, int] = field(default_factory=dict)

    def declares(self, name: str) -> bool:
        """Whether it has a flag of this name, for argparse or as a dataclass's field."""
        flag = name.replace("_", "[-_]")
        return bool(re.search(rf"""["']--{flag}["']|^\s+{name}\s*:|def \w+\([^)]*\b{name}\b""", self.text or "", re.M))


def read_program(launch: Launch) -> Program:
    text = _source(launch)
    flagged = launch.argument("devices", "strategy", "trainer.devices", "trainer.strategy", "trainer.num_nodes")
    lightning = bool(_LIGHTNING.search(text or "")) or (flagged is not None and not _DISTRIBUTED.search(text or ""))
    settings = _lightning_settings(text or "") if lightning else {}
    for name, spellings in (("devices", _DEVICES), ("num_nodes", _NODES)):
        if lightning and (flag := launch.argument(*spellings)):
            settings.pop(name, None)
            settings |= {name: count} if (count := number(flag.value)) else {}
    asked = launch.argument("deepspeed", "deepspeed_config") is not None
    trains = lightning or asked or bool(_DISTRIBUTED.search(text or ""))
    return Program(text, lightning, trains, bool(_SPAWNS.search(text or "")), settings)


def _source(launch: Launch) -> str | None:
    if launch.script is None:
        return None
    name = launch.script.value
    if name == "shardwright.run":
        name = next((word.value for word in launch.arguments if word.value.endswith(".py")), "")
    path = launch.context.find(name) or launch.context.find(name.replace(".", "/") + ".py")
    try:
        return read_user_text(path, "script").text if path else None
    except ShardwrightError:  # a binary, with --no_python
        return None


def _lightning_settings(text: str) -> dict[str, int]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and getattr(node.func, "attr", getattr(node.func, "id", "")) in ("Trainer", "Fabric")
    ]
    if len(calls) != 1:
        return {}
    given = {keyword.arg: keyword.value for keyword in calls[0].keywords}
    settings = {} if None in given or "num_nodes" in given else {"num_nodes": 1}
    for name in ("devices", "num_nodes"):
        if isinstance(value := given.get(name), ast.Constant) and (count := number(value.value)):
            settings[name] = count
    return settings
