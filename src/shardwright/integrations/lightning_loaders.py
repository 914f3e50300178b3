"""The state of Lightning's loaders and DataModule, which a save must hold for each rank and as of the last batch."""

from __future__ import annotations

import copy
import pickle
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from shardwright.checkpoint.conventions import LIGHTNING_LOADERS
from shardwright.distributed import job
from shardwright.distributed.attachment import Attachment, main_channel
from shardwright.distributed.wrapping import wrap
from shardwright.training.resuming.loaders import Loader, digest


@dataclass(frozen=True)
class SavedLoaders:
    """What a save holds for this rank.

    Attributes:
        states: Of the loaders that have one, such as torchdata's.
        own: They are this rank's, as of the last batch. Lightning's may be rank 0's, and a batch ahead.
        own_place: The DataModule's state moves the start of the data.
        built_before: The loaders are older than that state, as after `estimated_stepping_batches`.
    """

    states: list[Any]
    own: bool
    order: dict[str, Any]
    own_place: bool
    built_before: bool


class LoaderStates:
    """Saves and restores them in Lightning's stead. `order` gives the first loader's."""

    def __init__(self, trainer: Any, attachment: Attachment, order: Callable[[], dict[str, Any]]) -> None:
        self._trainer, self._attachment, self._order = trainer, attachment, order
        self._before_prefetch: list[Any] = []
        self._first_batch: str | None = None  # of a stream's epoch, as a digest
        wrap(trainer.fit_loop.epoch_loop, "advance", self._advance)
        wrap(trainer.strategy, "save_checkpoint", self._save_checkpoint)

    def _advance(self, inner: Any, fetcher: Any) -> Any:
        """Of a loader with no length, Lightning holds one batch ready. Taking that fetches the next."""
        ahead = getattr(fetcher, "batches", None)
        self._before_prefetch = copy.deepcopy(fetcher.combined_loader._state_dicts()) if ahead else []
        if ahead and self._trainer.datamodule and not self._trainer.fit_loop.epoch_loop.batch_progress.current.ready:
            self._first_batch = _digest_of(lambda: iter(ahead[0]))
        return inner(fetcher)

    def _save_checkpoint(self, inner: Any, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        def own() -> tuple[list[Any], dict[str, Any]]:
            ahead = getattr(self._trainer.fit_loop._data_fetcher, "batches", None)
            states = (ahead and self._before_prefetch) or _loop_state(checkpoint).get("combined_loader", [])
            return states, self._order() | ({"first_batch": self._first_batch} if self._first_batch else {})

        if job.started() and "loops" in checkpoint:
            ranks = main_channel(self._attachment).run(own, "saving the loaders")
            alike = not any(states for states, _ in ranks) and all(order == ranks[0][1] for _, order in ranks)
            checkpoint = checkpoint | {LIGHTNING_LOADERS: ranks[:1] if alike else ranks}
        return inner(checkpoint, *args, **kwargs)

    def take(self, checkpoint: dict[str, Any]) -> SavedLoaders:
        """Removes the states, which Lightning would load too early, or not at all once the loaders exist."""
        stock, ranks = _loop_state(checkpoint).pop("combined_loader", []), checkpoint.pop(LIGHTNING_LOADERS, None)
        states, order = ranks[job.current().rank % len(ranks)] if ranks else (stock, {})
        order = dict(order)
        self._first_batch = order.pop("first_batch", None)
        channel = main_channel(self._attachment)
        own_place = channel.decide(lambda: not states and self._moves_the_start(checkpoint), any, "reading the data")
        return SavedLoaders(states, bool(ranks), order, own_place, self._trainer.fit_loop._combined_loader is not None)

    def restore(self, states: list[Any], fetcher: Any, *, finished: bool) -> None:
        fetcher.combined_loader._load_state_dicts(states)
        if finished and fetcher.length is not None:  # Lightning stops at the length, so the loader has not seen its end
            iter(fetcher)

    def _moves_the_start(self, checkpoint: dict[str, Any]) -> bool:
        """Whether the DataModule's loader starts elsewhere once it has its state. A vocabulary, say, moves nothing."""
        module = self._trainer.datamodule
        state = checkpoint.get(type(module).__qualname__)
        if module is None or not state or self._trainer.fit_loop._data_source.instance is not module:
            return False
        before = _start_of(module)
        module.load_state_dict(copy.deepcopy(state))
        return _start_of(module) not in (before, self._first_batch or before)


def _loop_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    return state


def _digest_of(start: Callable[[], Iterator[Any]]) -> str | None:
    """None for a batch that cannot be pickled, which then tells nothing."""
    try:
        return digest(start()).hex()
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return None


def _start_of(module: Any) -> object:
    """An indexed loader's length and first indices, or a stream's first batch, under fixed random numbers."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed(0)
            loader = module.train_dataloader()
            loader = getattr(loader, "iterables", loader)
            while isinstance(loader, list | tuple | dict) and loader:
                loader = next(iter(loader.values() if isinstance(loader, dict) else loader))
            if Loader(loader).stream:
                return _digest_of(lambda: iter(loader))
            indices = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            if getattr(getattr(indices, "sampler", None), "generator", None):  # drawing would change the order
                return len(loader)
            return len(loader), digest(iter([list(islice(indices, 4))]))
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
