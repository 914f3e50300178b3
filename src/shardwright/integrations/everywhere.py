"""Attaches to whatever a script builds, without importing a framework before the script does.

Scripts set environment variables between their imports, so the order of those must stay the script's own.
"""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from shardwright import monitor
from shardwright.distributed import job
from shardwright.distributed.attachment import Options
from shardwright.distributed.wrapping import require, wrap
from shardwright.integrations.attach import CLASSES, attach_with, wait

_attached = 0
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


def install(options: Options, flags: Sequence[str]) -> None:
    """`flags` say the same as `options`, for the processes that Lightning starts."""
    monitor.start(options)
    hooks: dict[str, Callable[[ModuleType], None]] = {"deepspeed": functools.partial(_hook_initialize, options)}
    for framework, module, name in CLASSES:
        if framework != "engine":
            hooks[module] = functools.partial(_hook_class, options, framework, name)
    for package in ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning"):
        hooks[f"{package}.strategies.launchers.subprocess_script"] = functools.partial(_hook_launcher, flags)
    for module in [module for module in hooks if module in sys.modules]:
        hooks.pop(module)(sys.modules[module])
    sys.meta_path.insert(0, _AfterImport(hooks))


def finish() -> None:
    """After the script's last line."""
    wait()
    if not _attached and os.environ.get("RANK", "0") == "0":
        job.log.log(logging.WARNING, "Nothing was attached: the script made no DeepSpeed engine.")


def _nested(inner: Any, *args: Any, **kwargs: Any) -> Any:
    global _inside
    _inside += 1
    try:
        return inner(*args, **kwargs)
    finally:
        _inside -= 1


def _attach(x: Any, options: Options) -> None:
    global _attached
    attach_with(x, options)
    _attached += 1


def _hook_initialize(options: Options, deepspeed: ModuleType) -> None:
    def initialize(inner: Any, *args: Any, **kwargs: Any) -> Any:
        built = inner(*args, **kwargs)
        if not _inside:
            _attach(built[0], options)
        return built

    wrap(deepspeed, "initialize", initialize)


def _hook_class(options: Options, framework: str, name: str, module: ModuleType) -> None:
    def construct(inner: Any, x: Any, *args: Any, **kwargs: Any) -> None:
        _nested(inner, x, *args, **kwargs)
        if _inside or not _uses_deepspeed(framework, x):
            return
        if framework == "lightning":
            wrap(x.strategy, "init_deepspeed", _nested)
        _attach(x, options)

    kind = getattr(module, name)
    wrap(kind, "__init__", construct)
    if framework == "accelerate":
        wrap(kind, "_prepare_deepspeed", _nested)
    if framework == "trainer":
        wrap(kind, "create_accelerator_and_postprocess", _nested)


def _hook_launcher(flags: Sequence[str], module: ModuleType) -> None:
    """Without torchrun or srun, Lightning starts the other ranks with a command that names only the script."""

    def through_us(inner: Any, *args: Any, **kwargs: Any) -> Any:
        result = inner(*args, **kwargs)
        command = result[0] if isinstance(result, tuple) else result
        if command[1:3] != ["-m", "shardwright.run"]:
            command[1:1] = ["-m", "shardwright.run", *flags]
        return result

    for name in ("_basic_subprocess_cmd", "_hydra_subprocess_cmd"):
        require(module, "lightning", name)
        wrap(module, name, through_us)


def _uses_deepspeed(framework: str, x: Any) -> bool:
    return bool(importlib.util.find_spec("deepspeed")) and import_module(f"{__package__}.{framework}").uses_deepspeed(x)
