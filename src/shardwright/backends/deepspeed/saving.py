"""Runs DeepSpeed's own `save_checkpoint`, so that the files are its own, and takes over only their writing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime import engine as engine_module
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

from shardwright.backends.deepspeed import persistent
from shardwright.distributed.wrapping import require, wrapped
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.files import SWAP_FOLDER

_EPILOGUE = "checkpoint_event_epilogue"
_TAG_VALIDATION = "_checkpoint_tag_validation"


def can_save(engine: Any) -> bool:
    """At stage 3, DeepSpeed gives an engine with no optimizer no writer at all."""
    return engine.checkpoint_engine is not None


def sets_tag_validation(engine: Any) -> bool:
    """Whether the config says what is to happen when ranks give different tags."""
    return "tag_validation" in (engine._config._param_dict.get("checkpoint") or {})


def probe_saving(engine: Any) -> None:
    """Refuse a release, or a configured writer, that we cannot stand in for. `engine` may be the class."""
    require(engine, "deepspeed", "save_checkpoint", "load_checkpoint", "_save_checkpoint", "_save_zero_checkpoint")
    require(engine, "deepspeed", "_take_model_step", _TAG_VALIDATION)
    require(engine_module, "deepspeed", "dist")
    require(torch.storage.TypedStorage, "torch", "_pickle_storage_type", "_size")
    require(torch.UntypedStorage, "torch", "_cdata")
    require(torch._C, "torch", "_storage_Use_Count")
    if isinstance(engine, type):
        return
    require(
        engine, "deepspeed", "checkpoint_engine", "global_steps", "save_non_zero_checkpoint", "save_zero_checkpoint"
    )
    if can_save(engine) and type(engine.checkpoint_engine) is not TorchCheckpointEngine:
        raise UnsupportedError(
            f"this engine writes its checkpoints with {type(engine.checkpoint_engine).__name__}",
            advice="Remove checkpoint.writer, nebula and datastates from the DeepSpeed config. "
            "For saves that do not stall, attach with background=True.",
            code="unsupported-writer",
        )


class _Collector:
    """Stands in for the engine's checkpoint engine."""

    def __init__(self, stock: Any, take: Callable[[Any, Path], None]) -> None:
        self._stock, self._take = stock, take
        self.error: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def save(self, state_dict: Any, path: str) -> None:
        # The error waits, because the other ranks may yet need this one in a collective.
        if self.error is None:
            try:
                self._take(state_dict, Path(os.path.abspath(path)))
            except Exception as error:
                self.error = error


class _WithoutBarriers:
    """`deepspeed.comm`, less the barriers that order folders, files and `latest`.

    Our own agreement orders those. A rank that fails would leave the others in a barrier, where no error can reach.
    """

    def __init__(self, comm: Any) -> None:
        self._comm = comm

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        pass


@contextlib.contextmanager
def _through_the_epilogue(optimizer: Any) -> Iterator[None]:
    """At stage 3 a save ends in a collective. A rank that fails before it, as on a full disk, must still take part."""
    owed = hasattr(optimizer, _EPILOGUE)

    def epilogue(inner: Any) -> None:
        nonlocal owed
        owed = False
        inner()

    with wrapped(optimizer, _EPILOGUE, epilogue) if owed else contextlib.nullcontext():
        try:
            yield
        except Exception:
            if owed:
                getattr(optimizer, _EPILOGUE)()
            raise


def collect_files(
    engine: Any, save: Callable[[], object], take: Callable[[Any, Path], None], *, keep_gathered: bool = False
) -> None:
    """Call `save`, and hand `take` each object that it would write, with its path. The tensors in it are live.

    The ranks must have compared their tags. With `keep_gathered` it is `persistent.kept`, and makes no collective call.
    """
    stock, comm = engine.checkpoint_engine, engine_module.dist
    collector = _Collector(stock, take)
    engine.checkpoint_engine, engine_module.dist = collector, _WithoutBarriers(comm)
    try:
        with (
            wrapped(engine, _TAG_VALIDATION, lambda *_: None),
            persistent.kept(engine) if keep_gathered else _through_the_epilogue(engine.optimizer),
        ):
            save()
    finally:
        engine.checkpoint_engine, engine_module.dist = stock, comm
    if collector.error:
        raise collector.error


def swap_folder(rank: int) -> str:
    """Where in a tag folder the engine itself copies a rank's NVMe files."""
    return f"{SWAP_FOLDER}/rank{rank:02d}"
