"""How `shardwright.run` reaches the ranks that its script starts, through any launchers and shells in between.

It travels in the environment: a variable has the options, and `PYTHONPATH` leads to a `sitecustomize` that reads it.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwright.distributed.wrapping import wrap

#: The `deepspeed` launcher sends other nodes the variables that start with PYTHON.
_VARIABLE = "PYTHON_SHARDWRIGHT_RUN"
_STARTUP = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class Handover:
    """One run's options, as its descendants get them.

    Attributes:
        owner: The process that says so in the end if nothing was attached.
        receipt: A file that a descendant makes to tell the owner that it has attached.
        folder: Where the paths in `flags` start from, and `imports` where their module was found.
    """

    owner: int
    receipt: str
    flags: list[str]
    folder: str
    imports: str

    @classmethod
    def new(cls, flags: Sequence[str]) -> Handover:
        """A run inside another has its own options, and still reports to the outer one."""
        receipt = os.path.join(tempfile.gettempdir(), f"shardwright-run-{os.urandom(8).hex()}")
        outer = cls.inherited()
        owner, receipt = (outer.owner, outer.receipt) if outer else (os.getpid(), receipt)
        return cls(owner, receipt, list(flags), os.getcwd(), os.path.abspath(sys.path[0]))

    @classmethod
    def inherited(cls) -> Handover | None:
        owner, _, encoded = os.environ.get(_VARIABLE, "").partition("-")
        return cls(int(owner), *json.loads(base64.b64decode(encoded))) if encoded else None

    def offer(self) -> None:
        """To every process that this one starts from now on, also if the script replaces their environment."""
        global _offered
        _offered = self
        _hook_starts()
        os.environ.update(self.variables(os.environ))

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What to set in this environment. Launchers paste the values into shell commands."""
        fields = json.dumps([self.receipt, self.flags, self.folder, self.imports])
        return {
            _VARIABLE: f"{self.owner}-{base64.b64encode(fields.encode()).decode()}",
            "PYTHONPATH": os.pathsep.join([_STARTUP, *_other_paths(environment)]),
        }

    def accept(self) -> None:
        """This process is a rank. What it starts, such as an evaluation, is another job and is not attached."""
        global _offered
        _offered = None
        os.environ.pop(_VARIABLE, None)
        if others := _other_paths(os.environ):
            os.environ["PYTHONPATH"] = os.pathsep.join(others)
        else:
            os.environ.pop("PYTHONPATH", None)
        if self.owner != os.getpid():
            with contextlib.suppress(OSError):  # another rank was quicker
                Path(self.receipt).touch(0o600, exist_ok=False)

    def was_accepted(self) -> bool:
        """For the owner, once: whether a descendant on this machine has attached."""
        try:
            os.unlink(self.receipt)
        except OSError:
            return False
        return True


_offered: Handover | None = None


@functools.cache
def _hook_starts() -> None:
    def amended(environment: Any) -> Any:
        if _offered is None or environment is None:
            return environment
        text = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
        return text | _offered.variables(text)

    def start(inner: Any, *args: Any, **kwargs: Any) -> Any:
        if _offered:
            os.environ.update(_offered.variables(os.environ))
        return inner(*args, **kwargs | {"env": amended(kwargs["env"])} if "env" in kwargs else kwargs)

    for owner, name in ((subprocess.Popen, "__init__"), (os, "system"), (os, "execv")):
        wrap(owner, name, start)
    wrap(os, "execve", lambda inner, path, argv, env: inner(path, argv, amended(env)))


def _other_paths(environment: Mapping[str, str]) -> list[str]:
    given = environment.get("PYTHONPATH")
    return [path for path in given.split(os.pathsep) if path != _STARTUP] if given else []
