"""Sees the paths that Python code is about to use, for a while, and then leaves no trace.

An audit hook would be simpler, but it cannot be removed, slows unrelated code such as `copy.deepcopy`, and is not told
of `stat`. So the functions themselves are replaced, in their own modules and in those that imported them by name.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import pathlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


class Use(enum.Enum):
    """What a call does with a path. A `COMMAND` has it as a word, and `EXIT` ends the process without its handlers."""

    READ, LIST, WRITE, REMOVE, REMOVE_TREE, MOVE, COMMAND, EXIT = range(8)


Observer = Callable[[Use, str], None]

_PATH, _SOURCE, _TARGET = ("path", "dir_fd"), ("src", "src_dir_fd"), ("dst", "dst_dir_fd")
#: By module and function: the use of each leading argument, its keyword, and the keyword of the folder that it is in.
#: `pathlib`, `glob`, `shutil`, `tarfile`, `zipfile` and `torch.load` are built on these.
_CALLS: dict[tuple[str, str], tuple[tuple[Use | None, str, str], ...]] = {
    **{("os", name): ((Use.READ, *_PATH),) for name in ("stat", "lstat", "access", "readlink", "chdir")},
    **{("os", name): ((Use.LIST, *_PATH),) for name in ("listdir", "scandir")},
    **{("os", name): ((Use.WRITE, *_PATH),) for name in ("open", "mkdir", "chmod", "chown", "utime", "truncate")},
    **{("os", name): ((Use.REMOVE, *_PATH),) for name in ("remove", "unlink", "rmdir")},
    **{("os", name): ((Use.MOVE, *_SOURCE), (Use.WRITE, *_TARGET)) for name in ("rename", "replace")},
    **{("os", name): ((Use.EXIT, "", ""),) for name in ("_exit", "execv", "execve")},
    ("os", "link"): ((Use.READ, *_SOURCE), (Use.WRITE, *_TARGET)),
    ("os", "symlink"): ((None, "", ""), (Use.WRITE, "dst", "dir_fd")),
    ("os", "system"): ((Use.COMMAND, "command", ""),),
    ("builtins", "open"): ((Use.WRITE, "file", ""),),
    ("shutil", "rmtree"): ((Use.REMOVE_TREE, *_PATH),),
    # These open their files outside Python.
    ("torch", "save"): ((None, "", ""), (Use.WRITE, "f", "")),
    ("safetensors.torch", "save_file"): ((None, "", ""), (Use.WRITE, "filename", "")),
    ("safetensors.torch", "load_file"): ((Use.READ, "filename", ""),),
}
#: The interpreter's own imports and exit go through these, and must never wait.
_LEFT_ALONE = ("posix", "_io")

_observer: Observer | None = None
_replaced: list[tuple[Any, str, _StandIn]] = []
#: By module: how many names it had when it was searched, and those that held one of the functions.
_searched: dict[str, tuple[int, list[str]]] = {}


class _StandIn:
    """A function that first tells the observer. Like a built-in it is no method, and it equals the real one."""

    def __init__(self, real: Callable[..., Any], uses: tuple[tuple[Use | None, str, str], ...]) -> None:
        functools.update_wrapper(self, real, updated=())
        self.real, self._uses = real, uses

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if observer := _observer:
            for index, (use, keyword, folder) in enumerate(self._uses):
                given = args[index] if index < len(args) else kwargs.get(keyword)
                for path in _paths(use, given, kwargs.get(folder)) if use else ():
                    observer(use or Use.READ, path)
        return self.real(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.real

    def __hash__(self) -> int:
        return hash(self.real)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (_Module(self.real.__module__), self.real.__name__)


class _Module:
    """Pickles as the module of this name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return __import__, (self._name, None, None, ["__name__"])


def _paths(use: Use, given: Any, folder: Any) -> Iterator[str]:
    if use is Use.EXIT:
        yield ""
    elif use is Use.COMMAND:
        for word in given if isinstance(given, list | tuple) else [given]:
            for text in _paths(Use.READ, word, None):
                yield from (text, *(piece.strip("'\";") for piece in text.replace("=", " ").split()))
    elif isinstance(given, str | bytes | os.PathLike):
        yield os.path.join(_named(folder), os.fsdecode(given)) if isinstance(folder, int) else os.fsdecode(given)
    elif use is Use.LIST:
        yield _named(given) if isinstance(given, int) else "."


def _named(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def start(observer: Observer) -> None:
    """Call `observer` ahead of each use of a path, in the thread that makes it, until `stop`."""
    global _observer
    stop()
    stand_ins = {}
    for (module, name), uses in _CALLS.items():
        real = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if real is not None and not isinstance(real, _StandIn):  # which somebody's own patch may have put back
            stand_ins[id(real)] = _StandIn(real, uses)
    for owner, name in _holders(stand_ins):
        if stand_in := stand_ins.get(id(vars(owner).get(name))):
            _replace(owner, name, stand_in)
    popen = subprocess.Popen
    _replace(popen, "__init__", _Method(popen.__init__, ((None, "", ""), (Use.COMMAND, "args", ""))))
    _observer = observer


class _Method(_StandIn):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


def _holders(functions: dict[int, _StandIn]) -> Iterator[tuple[Any, str]]:
    """Where the functions may be bound. A module is searched again only if it has grown."""
    for module, name in _CALLS:
        if module in sys.modules:
            yield sys.modules[module], name
    for title, loaded in sys.modules.copy().items():
        if type(loaded) is ModuleType and title not in _LEFT_ALONE:  # a lazy module would load if it were touched
            names = vars(loaded)
            if title == "__main__" or _searched.get(title, (-1,))[0] != len(names):
                _searched[title] = len(names), [key for key, value in names.copy().items() if id(value) in functions]
            yield from ((loaded, name) for name in _searched[title][1])
    if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10
        yield from ((accessor, name) for name in list(vars(accessor)))


def _replace(owner: Any, name: str, stand_in: _StandIn) -> None:
    _replaced.append((owner, name, stand_in))
    setattr(owner, name, stand_in)


def stop() -> None:
    """Put the functions back. One that somebody has since wrapped or copied only passes its calls on."""
    global _observer
    _observer = None
    with contextlib.suppress(IndexError):
        while True:
            owner, name, stand_in = _replaced.pop()
            if vars(owner).get(name) is stand_in:
                setattr(owner, name, stand_in.real)
