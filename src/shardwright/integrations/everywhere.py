"""Attaches to whatever a script builds, without importing a framework before the script does.

Scripts set environment variables between their imports, so the order of those must stay the script's own.
"""

from __future__ import annotations

import atexit
import functools
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from shardwright.distributed import job
from shardwright.distributed.attachment import Options
from shardwright.distributed.wrapping import require, wrap
from shardwright.integrations.attach import CLASSES, attach_with
from shardwright.integrations.handover import Handover
from shardwright.training import leftovers

_run: tuple[Handover, Callable[[], Options]]
_hooked = _attached = False
_inside = 0  # constructors and `prepare` calls under way, whose own Accelerators and engines are theirs


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, hooks: dict[str, Callable[[ModuleType], None]]) -> None:
        self._hooks = hooks
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._hooks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, inner: Any, module: ModuleType) -> None:
        inner(module)
        if hook := self._hooks.pop(module.__name__, None):
            hook(module)


def install(handover: Handover, options: Callable[[], Options]) -> None:
    """Attach with `options` here, and hand them over to the processes that this one starts. The last call's hold."""
    global _run, _hooked
    _run = handover, options
    handover.offer()
    if _hooked:
        return
    _hooked = True
    atexit.register(_report)
    leftovers.hide()
    hooks: dict[str, Callable[[ModuleType], None]] = {"deepspeed": _hook_initialize}
    for framework, module, name in CLASSES:
        if framework != "engine":
            hooks[module] = functools.partial(_hook_class, framework, name)
    for package in ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning"):
        hooks[f"{package}.strategies.launchers.subprocess_script"] = _hook_launcher
    for module in [module for module in hooks if module in sys.modules]:
        hooks.pop(module)(sys.modules[module])
    sys.meta_path.insert(0, _AfterImport(hooks))


def installed() -> bool:
    return _hooked


def _report() -> None:
    """However the script ends."""
    handover = _run[0]
    if handover.owner != os.getpid() or handover.was_accepted() or _attached or os.environ.get("RANK", "0") != "0":
        return
    job.log.warning("Nothing was attached: neither the script nor a process that it started here used DeepSpeed.")


def _nested(inner: Any, *args: Any, **kwargs: Any) -> Any:
    global _inside
    _inside += 1
    try:
        return inner(*args, **kwargs)
    finally:
        _inside -= 1


def _attach(x: Any) -> None:
    global _attached
    handover, options = _run
    attach_with(x, options())
    handover.accept()
    _attached = True


def _hook_initialize(deepspeed: ModuleType) -> None:
    def initialize(inner: Any, *args: Any, **kwargs: Any) -> Any:
        built = inner(*args, **kwargs)
        if not _inside:
            _attach(built[0])
        return built

    wrap(deepspeed, "initialize", initialize)


def _hook_class(framework: str, name: str, module: ModuleType) -> None:
    def construct(inner: Any, x: Any, *args: Any, **kwargs: Any) -> None:
        _nested(inner, x, *args, **kwargs)
        if _inside or not _uses_deepspeed(framework, x):
            return
        if framework == "lightning":
            wrap(x.strategy, "init_deepspeed", _nested)
        _attach(x)

    kind = getattr(module, name)
    wrap(kind, "__init__", construct)
    if framework == "accelerate":
        wrap(kind, "_prepare_deepspeed", _nested)
    if framework == "trainer":
        wrap(kind, "create_accelerator_and_postprocess", _nested)


def _hook_launcher(module: ModuleType) -> None:
    """Without torchrun or srun, Lightning starts the other ranks with a command that names only the script."""

    def through_us(inner: Any, *args: Any, **kwargs: Any) -> Any:
        result = inner(*args, **kwargs)
        command = result[0] if isinstance(result, tuple) else result
        if command[1:3] != ["-m", "shardwright.run"]:
            command[1:1] = ["-m", "shardwright.run", *_run[0].flags]
        return result

    for name in ("_basic_subprocess_cmd", "_hydra_subprocess_cmd"):
        require(module, "lightning", name)
        wrap(module, name, through_us)


def _uses_deepspeed(framework: str, x: Any) -> bool:
    return bool(importlib.util.find_spec("deepspeed")) and import_module(f"{__package__}.{framework}").uses_deepspeed(x)
