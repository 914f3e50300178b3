"""A job's data loader: whether it can go on from a saved place, and making it do so."""

from __future__ import annotations

import contextlib
import hashlib
import io
import logging
import math
import pickle
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset

from shardwright.checkpoint.batches import Batch
from shardwright.checkpoint.conventions import Framework
from shardwright.checkpoint.position import Position
from shardwright.distributed import job as jobs
from shardwright.distributed.attachment import Attachment
from shardwright.distributed.channel import Channel
from shardwright.errors import UnsupportedError
from shardwright.text import pluralize
from shardwright.training.resuming import samplers
from shardwright.training.resuming.samplers import Order, StreamRest

#: A sampler with one of these has an order that depends on the job's layout.
_BY_LAYOUT = ("batch_size", "num_replicas", "world_size", "num_processes", "rank")


class Loader:
    """A torch `DataLoader`, one that Accelerate has prepared, or any other iterable.

    Attributes:
        stream: It has no indices, so skipping means reading.
        sampler: The one whose indices torch's own `BatchSampler` groups, if that is how batches are made.
    """

    def __init__(self, loader: Any) -> None:
        self._outer, self._base = loader, getattr(loader, "base_dataloader", loader)
        self._prepared = self._base is not loader
        self._dispatched = type(loader).__name__ == "DataLoaderDispatcher"
        self._torch = isinstance(self._base, DataLoader)
        self.stream = not self._torch or isinstance(self._base.dataset, IterableDataset)
        batcher: Any = None if self.stream else self._base.batch_sampler
        while type(batcher).__name__ in ("SkipBatchSampler", "BatchSamplerShard"):  # Accelerate's
            batcher = batcher.batch_sampler
        self._batcher: Any = batcher
        grouped = getattr(type(self._batcher), "__iter__", None) is BatchSampler.__iter__
        sampler = self._batcher.sampler if grouped else None
        self.sampler: Any = sampler.inner if isinstance(sampler, Order) else sampler
        self._undo = contextlib.ExitStack()
        self._order: dict[str, Any] = {}

    @property
    def micro(self) -> int | None:
        size = getattr(self._batcher, "batch_size", None) or getattr(self._base, "batch_size", None)
        return size if type(size) is int else None

    @property
    def drop_last(self) -> bool:
        return bool(getattr(self._batcher or self._base, "drop_last", False))

    def size(self, batch: Batch) -> int | None:
        """The samples in an epoch, over all ranks."""
        try:
            if samplers.is_strided(self.sampler):
                return len(self.sampler.dataset)
            if self.sampler is not None:
                return len(self.sampler) * (1 if self._prepared else batch.ranks)
            return len(self._source()[1]) if self._shared_stream else len(self._outer) * batch.width
        except (TypeError, NotImplementedError):
            return None

    def dataset_sizes(self) -> list[int]:
        """Of its dataset, and of those that this is a `Subset` of."""
        sizes, dataset = [], getattr(self._base, "dataset", None)
        while not self.stream and isinstance(dataset, Sized):
            sizes.append(len(dataset))
            dataset = dataset.dataset if isinstance(dataset, Subset) else None
        return sizes

    def watch(self) -> None:
        """From now on, note what `order` needs."""
        if self.sampler is not None and samplers.generator_of(self.sampler):
            self._stand_in()

    def order(self) -> dict[str, Any]:
        """What it takes to draw the pass that is under way again."""
        drawn = getattr(self._batcher.sampler, "drawn", None) if self.sampler is not None else None
        generator = {} if drawn is None else {"generator": samplers.packed(drawn)}
        dataset = getattr(self._base, "dataset", None)
        epoch = getattr(dataset, "epoch", None) if hasattr(dataset, "set_epoch") and not self._prepared else None
        told = {"dataset_epoch": epoch} if type(epoch) is int else {}
        return samplers.settings_of(self.sampler) | generator | told | self._order

    def first_draw(self) -> dict[str, Any]:
        """The order of the pass that has been started, to draw it again. Without workers it is still to be drawn."""
        generator = samplers.generator_of(self.sampler)
        return {"generator": samplers.packed(generator.get_state())} | self.order() if generator else {}

    def generator_state(self) -> dict[str, Any]:
        """What later epochs are drawn from, for a framework that saves no generators."""
        generator = samplers.generator_of(self.sampler)
        return {"generator_now": samplers.packed(generator.get_state())} if generator else {}

    def restore_generator(self, order: Mapping[str, Any]) -> None:
        if "generator_now" in order and (generator := samplers.generator_of(self.sampler)):
            generator.set_state(samplers.unpacked(order["generator_now"]))

    def set_dataset_epoch(self, order: Mapping[str, Any]) -> None:
        """A script tells its dataset the epoch as that starts, and a resume inside one does not start it again."""
        if "dataset_epoch" in order and hasattr(getattr(self._base, "dataset", None), "set_epoch"):
            self._base.dataset.set_epoch(order["dataset_epoch"])

    def repeats_itself(self, saved: Position) -> bool:
        """Whether it draws the saved job's order with no help."""
        return not saved.order or saved.order == samplers.settings_of(self.sampler)

    def obstacle(self, saved: Position, batch: Batch, channel: Channel) -> str | None:
        """Collective. Why this loader cannot go on from the middle of that epoch, as in "cannot, because ..."."""
        old = saved.batch
        same_batches = old.deals_like(batch) and saved.offset % batch.width == 0
        same_ranks = old.ranks == batch.ranks and saved.offset % batch.ranks == 0
        if self.sampler is not None:
            name, drawn = type(self.sampler).__name__, "generator" in saved.order
            # In a first epoch, the script's own seed gives the same order again.
            generator = samplers.generator_of(self.sampler)
            if generator and not drawn and (saved.epoch or old != batch or not samplers.is_seeded(generator)):
                return f"its {name} shuffles with a generator whose state was not saved"
            fixed = not any(hasattr(self.sampler, setting) for setting in _BY_LAYOUT)
            if samplers.is_strided(self.sampler) or (self._prepared and (fixed or drawn)):
                return None
            keeps = same_batches or (same_ranks and not self._prepared and not hasattr(self.sampler, "batch_size"))
            return None if keeps else f"the order of its {name} depends on the ranks or the batch"
        if same_batches:
            return None
        if not self._torch or not self.stream or not self.micro:
            return "its loader makes batches in a way of its own"
        if not same_ranks and not (self._shared_stream and self._same_on_all_ranks(channel)):
            return "each rank reads a stream of its own"
        if self._base.num_workers > 1 and (old.micro != batch.micro or saved.offset % batch.width):
            return "the order of a stream with several workers depends on the micro-batch"
        return None

    def batches_left(self, saved: Position, batch: Batch) -> float:
        """The micro-batches that each rank has still to take in that epoch."""
        if saved.size is None:
            return math.inf
        left = max(saved.size - saved.offset, 0)
        if samplers.is_strided(self.sampler):  # it evens out the ranks before there are batches
            left = (left // batch.ranks if self.sampler.drop_last else -(-left // batch.ranks)) * batch.ranks
        return replace(batch, accumulation=1).steps(left, self.drop_last)

    def seek(self, saved: Position, batch: Batch, *, shorten: bool = False) -> int:
        """Make the next pass start at the saved place. Returns how many batches the caller must still read past.

        With `shorten`, the loader's length is that of the rest. Call `end_pass` after it.
        """
        offset, (batches, uneven) = saved.offset, divmod(saved.offset, batch.width)
        if self.sampler is not None:
            self._seek_indices(saved, batch, shorten)
        elif not self.stream:
            name = "sampler" if self._base.batch_sampler is None else "batch_sampler"
            order, skipped = Order(getattr(self._base, name)), batches * (batch.ranks if self._dispatched else 1)
            order.once = lambda: islice(order.inner, skipped, None)
            self._replace(self._base, name, order)
        elif self._torch and self._base.num_workers <= 1 and (uneven or saved.batch.micro != batch.micro):
            holder, stream = self._source()
            skipped = offset if self._shared_stream else offset // batch.ranks
            self._replace(holder, "dataset", StreamRest(stream, skipped))
        elif self._prepared:
            self._replace(self._outer, "skip_batches", batches)
        else:
            return batches
        return 0

    def end_pass(self) -> None:
        self._undo.close()
        self._order = {}

    def _seek_indices(self, saved: Position, batch: Batch, shorten: bool) -> None:
        sampler, order = self.sampler, self._stand_in()
        strided = samplers.is_strided(sampler) and not self._prepared
        skipped = saved.offset if strided or self._prepared else saved.offset // batch.ranks

        def rest() -> Any:
            indices = islice(samplers.replay(sampler, saved.order, all_ranks=strided), skipped, None)
            return samplers.dealt(list(indices), sampler) if strided else indices

        order.once, self._order = rest, saved.order
        if shorten:
            order.length = len(sampler) - skipped
            self._undo.callback(setattr, order, "length", None)

    def _stand_in(self) -> Order:
        if not isinstance(self._batcher.sampler, Order):
            self._batcher.sampler = Order(self.sampler)
        order: Order = self._batcher.sampler
        return order

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        """Until the pass ends. A `DataLoader` forbids setting these, and its persistent workers keep the old ones."""

        def put(value: Any) -> None:
            vars(owner)[name], self._base._iterator = value, None

        self._undo.callback(put, getattr(owner, name))
        put(value)

    @property
    def _shared_stream(self) -> bool:
        """Whether Accelerate deals one stream to all ranks. One of `datasets` it may cut by file instead."""
        return self.stream and self._prepared and (self._dispatched or not hasattr(self._source()[1], "n_shards"))

    def _source(self) -> tuple[Any, Any]:
        """The object whose `dataset` is the script's own, and that dataset."""
        dataset = self._base.dataset
        holder = dataset if type(dataset).__name__ == "IterableDatasetShard" else self._base
        return holder, holder.dataset

    def _same_on_all_ranks(self, channel: Channel) -> bool:
        what = "comparing the streams"
        return channel.decide(lambda: digest(iter(self._source()[1])), lambda starts: len(set(starts)) == 1, what)


def digest(values: Iterator[Any]) -> bytes:
    """Of the first of them. It is equal in two processes if their contents are."""

    class ByValue(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return None
            return hashlib.sha256(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()).hexdigest()

    data = io.BytesIO()
    ByValue(data).dump(next(values, None))
    return hashlib.sha256(data.getvalue()).digest()


def restart_or_refuse(attachment: Attachment, saved: Position, batch: Batch, folder: str, obstacle: str) -> Position:
    """For a place that cannot be kept: the start of its epoch, if the job has agreed to that."""
    where = f"is {saved.offset:,} samples into an epoch, and this job cannot go on from there, because {obstacle}"
    if not attachment.options.restart_epoch:
        settings = "Resume" if saved.batch == batch else f"{_settings(saved, attachment.framework)}, or"
        advice = f"{settings} from a save at the end of an epoch. "
        advice += "To train on this epoch again from its start, use attach(..., restart_epoch=True)."
        raise UnsupportedError(where, file=folder, advice=advice, code="place-lost")
    jobs.current().say(f"{folder} {where}. The epoch starts again.", logging.WARNING)
    return saved.restarted()


def _settings(saved: Position, framework: Framework) -> str:
    (micro, accumulation), old = framework.batch_settings, saved.batch
    return f"Resume on {pluralize(old.ranks, 'rank')} with {micro} {old.micro} and {accumulation} {old.accumulation}"
