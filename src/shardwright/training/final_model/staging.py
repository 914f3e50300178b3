"""One writing of the model, from the agreed plan to the published folder. Every rank makes the same calls."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from shardwright import monitor
from shardwright.backends.deepspeed.masters import holds_its_masters
from shardwright.backends.deepspeed.tensors import (
    ShardedTensor,
    partitioned,
    schedule_free_mode,
    why_unsupported,
)
from shardwright.distributed import job, phases
from shardwright.errors import OutputError, ShardwrightError, UnsupportedError
from shardwright.runs.heartbeats import this_machine
from shardwright.storage.sinks import writing
from shardwright.storage.space import require_space
from shardwright.text import abbreviate, format_size
from shardwright.training.final_model import publishing
from shardwright.training.final_model.plan import (
    LiveModelPlan,
    Request,
    make_plan,
    not_finite,
    save_adapters,
    to_keep,
    write_config,
)
from shardwright.training.final_model.writing import Writer, mapped, rearranged


class StagedModel:
    """Written and synced in a hidden folder on each disk.

    Attributes:
        wanted: Set it to False on a disk's first rank to keep that disk's copy from being published.
    """

    def __init__(self, plan: LiveModelPlan, out: Path, shown: Path) -> None:
        self.plan, self.out, self.wanted = plan, out, True
        self._shown, self._job, self._what = shown, job.current(), f"writing the model to {shown}"
        self._channel = self._job.channel()
        self._whole: dict[ShardedTensor, Any] = {}
        looks = self._channel.decide(self._look, _agree, self._what)
        token, exists, self._machines = looks
        home = out if exists else out.parent
        self.disks = self._job.disks(home, self._channel)
        self.folder = home / publishing.staging_name(out, token)

    def _look(self) -> tuple[str, bool, str]:
        job.look_again(self.out)
        if self.out.exists() and not self.out.is_dir():
            raise OutputError("is a file, and the output is a folder", file=self._shown, advice="Choose another name.")
        layout = [(name, live.shape, live.dtype.name) for name, live in self.plan.lives.items()]
        layout += [(name, (source.size,), "") for name, source in self.plan.files.items()]
        digest = hashlib.sha256(repr(layout).encode()).hexdigest()
        return digest, self.out.is_dir(), f"{job.node_name()}/{this_machine().partition('/')[2][:36]}"

    def write(self, engine: Any, request: Request, tokenizer: Any) -> None:
        files, rank, is_leader = self.plan.files, self._job.rank, self.disks.is_leader
        on_my_disk = set(self.disks.mine)
        teams = [team for ranks in self._machines if (team := [each for each in ranks if each in on_my_disk])]
        writer = Writer(files, self.folder, self._shown, rank, teams)
        size = sum(source.size for source in files.values())

        def describe() -> None:
            require_space(self.folder.parent, size, self._shown)
            with writing(self._shown):
                self.folder.mkdir()
                write_config(self.plan, self.folder)
                if tokenizer is not None:
                    tokenizer.save_pretrained(self.folder)

        def write() -> tuple[int, set[str]]:
            kept = [live for lives in rearranged(files) for live in lives] if request.state_dict else []
            with partitioned(engine):
                for live in dict.fromkeys([*self.plan.adapters.values(), *kept]):
                    with live.whole() as values:
                        if any(rank == team[0] for team in teams):
                            own = self._whole[live] = _copied(live, values)
                            changed = live.trained or own.dtype != values.dtype
                            if (
                                changed
                                and own.is_floating_point()
                                and own.element_size() > 1
                                and not own.isfinite().all()
                            ):
                                writer.not_finite.add(live.name)
                writer.write(one_machine=len(self._machines) == 1 and self.disks.shared, progress=phase.progress)
            return writer.written, writer.not_finite

        def check(results: list[tuple[int, set[str]]]) -> set[str]:
            for ranks in self.disks.groups:
                if (written := sum(results[each][0] for each in ranks)) != size:
                    cause = f"the ranks hold {written:,} of the model's {size:,} bytes: the layout is not one we know"
                    raise UnsupportedError(cause, advice="Save a checkpoint, and use `shardwright export`.")
            found: set[str] = set().union(*(names for _, names in results))
            if not request.allow_nonfinite and (weights := [n for n in found if self.plan.lives[n].is_parameter]):
                raise not_finite(weights)
            return found

        def finish() -> None:
            writer.sync()
            if is_leader and self.plan.adapters:
                with writing(self._shown):
                    save_adapters(self.plan, self._whole, self.folder)

        with phases.phase(self._what) as phase:
            self._channel.together(lambda: describe() if is_leader else None, self._what)
            self._channel.together(writer.create, self._what)
            if found := self._channel.decide(write, check, self._what):
                self.plan.notes.append(f"Values are NaN or infinite in {abbreviate(sorted(found))}.")
            self._channel.together(finish, self._what)

    def state_dict(self) -> dict[str, Any]:
        """What DeepSpeed's gather would give, under the live names, on the first rank of a node."""
        tensors = self._whole | mapped(self.plan.files, self.folder)
        return {name: tensors[live] for name, live in self.plan.lives.items() if live in tensors}

    def publish(self, started: float) -> None:
        def publish() -> int:
            if not (self.disks.is_leader and self.wanted):
                return 0
            with writing(self._shown):
                size = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
                publishing.publish(self.folder, self.out, self.plan.files)
            return size

        size = self._channel.decide(publish, lambda sizes: max(sizes), self._what)
        job.look_again(self.out)
        if size:
            copies = "" if self.disks.shared else f", on each of {len(self.disks.groups)} disks"
            took = f"in {time.monotonic() - started:.2f} s{copies}"
            self._job.say(f"Saved the model to {self._shown} ({format_size(size)}) {took}.")
            for note in self.plan.notes:
                self._job.say(note, logging.WARNING)


def _copied(live: ShardedTensor, values: Any) -> Any:
    dtype, own = getattr(torch, live.dtype.name), values.to("cpu", copy=True)
    return (own.view(dtype) if live.dtype.itemsize == 1 else own.to(dtype)).view(live.shape)


@contextlib.contextmanager
def staged_model(engine: Any, out: Path, request: Request, tokenizer: Any) -> Iterator[StagedModel]:
    """Write the model, and publish it when the block ends."""
    if reason := why_unsupported(engine):
        advice = "Save a checkpoint, and use `shardwright export`."
        raise UnsupportedError(f"save_model cannot write a model that uses {reason}", advice=advice)
    with monitor.collective("save_model", "saving"):
        started, channel = time.monotonic(), job.current().channel()
        what = "naming the model's weights"
        masters, kept = channel.decide(
            lambda: _look(engine, request), lambda each: _choose(engine, request, each), what
        )
        plan = channel.together(lambda: make_plan(engine, request, masters=masters, kept=kept), what)
        staged = StagedModel(plan, Path(os.path.realpath(out)), out)
        try:
            staged.write(engine, request, tokenizer)
            yield staged
            staged.publish(started)
        finally:
            if staged.disks.is_leader:
                publishing.discard(staged.folder)


def _wants_masters(engine: Any, request: Request) -> bool:
    """Another type than the live one is best made from them."""
    own = {str(parameter.dtype) for parameter in engine.module.parameters() if parameter.requires_grad}
    return request.dtype is not None and bool(own - {"torch.float32", f"torch.{request.dtype.name}"})


def _look(engine: Any, request: Request) -> tuple[bool, bool, list[str]]:
    """Whether the model holds this rank's masters, where that matters, and the frozen weights to keep."""
    matters = schedule_free_mode(engine) or _wants_masters(engine, request)
    return not matters or bool(holds_its_masters(engine)), *to_keep(engine, request)


def _choose(engine: Any, request: Request, looks: list[tuple[bool, bool, list[str]]]) -> tuple[bool, list[str]]:
    """Whether to write the masters: only if they are the model as it stands, or a schedule-free optimizer's average."""
    held, mode = all(look[0] for look in looks), schedule_free_mode(engine)
    kept = max(looks, key=lambda look: look[1])[2]  # a rank that has the base model knows best
    if mode == "train" or (mode and held and engine.zero_optimization_stage() == 3):
        raise UnsupportedError(
            "the weights of a schedule-free optimizer in train mode are not the ones to evaluate",
            advice="Call optimizer.eval() first. At stage 3 it does not reach the weights, so use stage 1 or 2.",
            code="weights-ambiguous",
        )
    return bool(mode) or (held and _wants_masters(engine, request)), kept


def _agree(looks: list[tuple[str, bool, str]]) -> tuple[str, bool, list[list[int]]]:
    """A name for this attempt, whether the output exists, and the ranks of each machine."""
    if odd := next((rank for rank, look in enumerate(looks) if look[0] != looks[0][0]), None):
        advice = "Give save_model the same model and the same options on every rank."
        raise ShardwrightError(f"ranks 0 and {odd} would write different models", advice=advice)
    machines: dict[str, list[int]] = {}
    for rank, look in enumerate(looks):
        machines.setdefault(look[2], []).append(rank)
    return os.urandom(4).hex(), any(look[1] for look in looks), list(machines.values())
