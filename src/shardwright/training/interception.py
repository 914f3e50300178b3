"""Sees the paths that Python code is about to use, or filters its listings, for a while, and then leaves no trace.

An audit hook would be simpler, but it cannot be removed, slows unrelated code such as `copy.deepcopy`, and is not told
of `stat`. So the functions themselves are replaced, in their own modules and in those that imported them by name.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import functools
import itertools
import multiprocessing.connection
import operator
import os
import pickletools
import re
import string
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple, TypeGuard


class Use(enum.Enum):
    """What a call does with a path.

    A `COMMAND` has it as a word, and a `MESSAGE` to another process as a string. Two name no path: `SPAWN` starts a
    Python that may use any, and `EXIT` ends the process without its handlers.
    """

    READ, LIST, WRITE, REMOVE, REMOVE_TREE, MOVE, COMMAND, MESSAGE, SPAWN, EXIT = range(10)


Observer = Callable[[Use, str], None]


class Filter(NamedTuple):
    """Which entries listings leave out: those whose names begin with one of `starts`, if `hides` their paths.

    `clear` is given a folder that `os.rmdir` has found not to be empty, ahead of a second try.
    """

    starts: tuple[str, ...]
    hides: Callable[[str], bool]
    clear: Callable[[str], None]


_Uses = tuple[tuple[Use | None, str, str], ...]
_PATH, _SOURCE, _TARGET = ("path", "dir_fd"), ("src", "src_dir_fd"), ("dst", "dst_dir_fd")
_OTHER = (None, "", "")
#: By module and function: the use of each leading argument, its keyword, and the keyword of the folder that it is in.
#: `pathlib`, `glob`, `shutil`, `tarfile`, `zipfile` and `torch.load` are built on these.
_CALLS: dict[tuple[str, str], _Uses] = {
    **{("os", name): ((Use.READ, *_PATH),) for name in ("stat", "lstat", "statvfs", "access", "readlink", "chdir")},
    **{("os", name): ((Use.READ, *_PATH),) for name in ("listxattr", "getxattr")},
    **{("os", name): ((Use.LIST, *_PATH),) for name in ("listdir", "scandir")},
    **{("os", name): ((Use.WRITE, *_PATH),) for name in ("open", "mkdir", "chmod", "utime", "truncate")},
    **{("os", name): ((Use.WRITE, *_PATH),) for name in ("chown", "lchown", "setxattr", "removexattr")},
    **{("os", name): ((Use.REMOVE, *_PATH),) for name in ("remove", "unlink", "rmdir")},
    **{("os", name): ((Use.MOVE, *_SOURCE), (Use.WRITE, *_TARGET)) for name in ("rename", "replace")},
    **{("os", name): ((Use.EXIT, "", ""), (Use.COMMAND, "argv", "")) for name in ("_exit", "execv", "execve")},
    **{("os", name): (_OTHER, (Use.COMMAND, "argv", "")) for name in ("posix_spawn", "posix_spawnp")},
    ("os", "link"): ((Use.READ, *_SOURCE), (Use.WRITE, *_TARGET)),
    ("os", "symlink"): (_OTHER, (Use.WRITE, "dst", "dir_fd")),
    ("os", "system"): ((Use.COMMAND, "command", ""),),
    ("builtins", "open"): ((Use.WRITE, "file", ""),),
    ("shutil", "rmtree"): ((Use.REMOVE_TREE, *_PATH),),
    ("multiprocessing.reduction", "dump"): ((Use.SPAWN, "obj", ""),),  # a forked child has the stand-ins itself
    # These open their files outside Python.
    ("torch", "save"): (_OTHER, (Use.WRITE, "f", "")),
    ("torch.jit", "save"): (_OTHER, (Use.WRITE, "f", "")),
    ("safetensors", "serialize_file"): (_OTHER, (Use.WRITE, "filename", "")),
    **{(f"safetensors.{kind}", "load_file"): ((Use.READ, "filename", ""),) for kind in ("torch", "numpy")},
}
#: The same for methods. `multiprocessing` sends all that its queues, pipes and pools carry through the second.
_METHODS: dict[tuple[type, str], _Uses] = {
    (subprocess.Popen, "__init__"): (_OTHER, (Use.COMMAND, "args", "")),
    (multiprocessing.connection.Connection, "_send_bytes"): (_OTHER, (Use.MESSAGE, "buf", "")),
}
#: Classes of the standard library that hold the functions themselves, in Python 3.10 and 3.13.
_CLASSES = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"))
#: The interpreter's own imports and exit go through these, and must never wait.
_LEFT_ALONE = ("posix", "_io")
_LOADERS = ("torch.utils.data.", "torchdata.")
_BETWEEN_WORDS = re.compile(r"""[\s=;<>|&()'"`]+""")
_FROM_WILDCARD = re.compile(r"[^/]*[*?[{$].*")
_MESSAGE_START = 64 << 10  # bytes that are searched for paths

_observer: Observer | None = None
_observing_process = 0
_filter: Filter | None = None
_lock = threading.RLock()


class _StandIn:
    """A function that first tells the observer. Like a built-in it is no method, and it equals the real one."""

    def __init__(self, real: Callable[..., Any], uses: _Uses) -> None:
        functools.update_wrapper(self, real, updated=())
        self.real, self._uses = real, uses

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if observer := _observer:
            self._tell(observer, args, kwargs)
        return self.real(*args, **kwargs)

    def _tell(self, observer: Observer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for index, (use, keyword, folder) in enumerate(self._uses):
            given = args[index] if index < len(args) else kwargs.get(keyword)
            if use is Use.COMMAND:
                for path in _words(given, kwargs.get("cwd"), kwargs.get("env") or os.environ):
                    observer(use, path)
            elif use is Use.MESSAGE:
                for path in (
                    _strings(given) if os.getpid() == _observing_process else ()
                ):  # a loader's workers send data
                    observer(use, path)
            elif use and (named := _path(use, given, kwargs.get(folder))) is not None:
                observer(use, named)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.real

    def __hash__(self) -> int:
        return hash(self.real)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (_Module(self.real.__module__), self.real.__name__)


class _Method(_StandIn):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


class _Lister(_StandIn):
    """`os.listdir` or `os.scandir`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if observer := _observer:
            self._tell(observer, args, kwargs)
        found, rule = self.real(*args, **kwargs), _filter
        given = args[0] if args else kwargs.get("path")
        if rule is None or not (given is None or isinstance(given, int) or isinstance(os.fspath(given), str)):
            return found
        starts, hides, _ = rule

        def hidden(name: str) -> bool:
            return hides(os.path.join(_path(Use.LIST, given, None) or ".", name))

        if isinstance(found, list):
            return [name for name in found if not (name.startswith(starts) and hidden(name))]
        return _Entries(found, (each for each in found if not (each.name.startswith(starts) and hidden(each.name))))


class _Remover(_StandIn):
    """`os.rmdir`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except OSError as error:
            if (rule := _filter) is None or error.errno != errno.ENOTEMPTY:
                raise
        rule.clear(_path(Use.REMOVE, args[0] if args else kwargs["path"], kwargs.get("dir_fd")) or ".")
        return self.real(*args, **kwargs)


#: The functions that a filter needs.
_FILTERING = {"listdir": _Lister, "scandir": _Lister, "rmdir": _Remover}
_KINDS = {id(kind) for kind in (_StandIn, _Method, *_FILTERING.values())}  # `isinstance` would wake a lazy object


class _Entries:
    """What `os.scandir` returns, with only the `kept` entries."""

    def __init__(self, real: Any, kept: Iterator[os.DirEntry[str]]) -> None:
        self._real, self._kept = real, kept

    def __iter__(self) -> Iterator[os.DirEntry[str]]:
        return self._kept

    def __next__(self) -> os.DirEntry[str]:
        return next(self._kept)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self._real.close()

    def close(self) -> None:
        self._real.close()


class _Module:
    """Pickles as the module of this name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return __import__, (self._name, None, None, ["__name__"])


def _path(use: Use, given: Any, folder: Any) -> str | None:
    if use is Use.EXIT:
        return ""
    if use is Use.SPAWN:
        loads_data = str(getattr(getattr(given, "_target", None), "__module__", "")).startswith(_LOADERS)
        return "" if isinstance(given, multiprocessing.process.BaseProcess) and not loads_data else None
    if isinstance(given, str | bytes | os.PathLike):
        return os.path.join(_named(folder), os.fsdecode(given)) if isinstance(folder, int) else os.fsdecode(given)
    if use is Use.LIST:
        return _named(given) if isinstance(given, int) else "."
    return None


def _words(command: Any, cwd: Any, variables: Mapping[str, str]) -> Iterator[str]:
    """What may be a path in a command, also to a shell. A pattern stands for the folder that it searches."""
    start = _path(Use.READ, cwd, None) or ""
    yield start
    for argument in command if isinstance(command, list | tuple) else [command]:
        text = _path(Use.READ, argument, None) or ""
        for word in (text, *_BETWEEN_WORDS.split(string.Template(text).safe_substitute(variables))):
            if word:
                path = os.path.expanduser(word) if "\0" not in word else ""
                yield from (os.path.join(start, each) for each in {path, _FROM_WILDCARD.sub("", path) or "."})


def _strings(message: Any) -> set[str]:
    """Those at the start of a pickle. A `Path` may come as its parts, of which the first is a folder above it."""
    found = set()
    with contextlib.suppress(ValueError):  # it is cut short, or no pickle
        for _, argument, _ in pickletools.genops(bytes(message[:_MESSAGE_START])):
            if isinstance(argument, str):
                found.add(argument)
    return found


def _named(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def observe(observer: Observer | None) -> None:
    """Call `observer` ahead of each use of a path, in the thread that makes it. None ends that."""
    global _observer, _observing_process
    with _lock:
        _observer, _observing_process = observer, os.getpid()
        _arrange()


def filter_listings(rule: Filter | None) -> None:
    """Leave entries out of what `os.listdir` and `os.scandir` give. None ends that."""
    global _filter
    with _lock:
        _filter = rule
        _arrange()


def warm_up() -> None:
    """Search the loaded modules now, so that the first `observe` need not."""
    with _lock:
        _arrange()


def _arrange() -> None:
    """Put the stand-ins that are needed now in place, and the real functions back elsewhere.

    A stand-in that somebody has wrapped or copied meanwhile stays, and only passes its calls on.
    """
    stand_ins: dict[int, _StandIn] = {}
    for (module, name), uses in _CALLS.items():
        if (real := _real(vars(sys.modules[module]).get(name)) if module in sys.modules else None) is not None:
            stand_ins[id(real)] = _FILTERING.get(name, _StandIn)(real, uses)
    for owner, name in _holders(stand_ins):
        value = vars(owner).get(name)
        value = value.__func__ if type(value) is staticmethod else value
        stand_in = stand_ins.get(id(_real(value)))
        needed = stand_in and (_observer or (_filter and type(stand_in) in _FILTERING.values()))
        if bool(needed) != _is_stand_in(value):
            setattr(owner, name, stand_in if needed else _real(value))
    for (kind, name), uses in _METHODS.items():
        if bool(_observer) != _is_stand_in(method := getattr(kind, name)):
            setattr(kind, name, _Method(method, uses) if _observer else method.real)


def _is_stand_in(value: object) -> bool:
    return id(type(value)) in _KINDS


def _real(value: Any) -> Any:
    return value.real if _is_stand_in(value) else value


class _Modules:
    """The loaded modules, which number thousands. One is searched again only if it has grown."""

    def __init__(self) -> None:
        self._loaded: list[Any] = []
        self._modules: list[ModuleType] = []
        self._spaces: list[dict[str, Any]] = []
        self._sizes: list[int] = []
        #: By the id of each module that holds one of the functions: the module, and those names.
        self._holding: dict[int, tuple[ModuleType, list[str]]] = {}

    def holders(self, functions: dict[int, _StandIn]) -> list[tuple[ModuleType, str]]:
        self._follow(sys.modules.copy())
        sizes = list(map(len, self._spaces))
        grown = list(itertools.compress(self._modules, map(operator.ne, sizes, self._sizes)))
        self._sizes = sizes
        for module in (*grown, *filter(_is_plain, [sys.modules.get("__main__")])):
            held = [
                key for key, value in vars(module).copy().items() if id(value) in functions or id(type(value)) in _KINDS
            ]
            self._holding.pop(id(module), None)
            if held:
                self._holding[id(module)] = module, held
        return [(module, name) for module, names in self._holding.values() for name in names]

    def _follow(self, loaded: dict[str, Any]) -> None:
        if len(loaded) != len(self._loaded) or not all(map(operator.is_, loaded.values(), self._loaded)):
            known = dict(zip(map(id, self._modules), self._sizes, strict=True))
            modules = [module for title, module in loaded.items() if _is_plain(module) and title not in _LEFT_ALONE]
            self._sizes = [known.get(id(module), -1) for module in modules]
            self._loaded, self._modules, self._spaces = list(loaded.values()), modules, list(map(vars, modules))


def _is_plain(module: object) -> TypeGuard[ModuleType]:
    return type(module) is ModuleType  # a lazy one would load if it were touched


_modules = _Modules()


def _holders(functions: dict[int, _StandIn]) -> Iterator[tuple[Any, str]]:
    """Where the functions or their stand-ins may be bound."""
    for module, name in _CALLS:
        if module in sys.modules:
            yield sys.modules[module], name
    yield from _modules.holders(functions)
    for module, title in _CLASSES:
        if kind := getattr(sys.modules.get(module), title, None):
            yield from ((kind, name) for name in list(vars(kind)))


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)  # the thread that held it is not in the child
