"""A run under Lightning, which counts each rank's micro-batches, and starts a plain loader from the top."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from typing import Any

from shardwright.checkpoint.batches import Batch
from shardwright.checkpoint.conventions import LIGHTNING_LOADERS
from shardwright.checkpoint.position import Measure, Position, lightning_position
from shardwright.checkpoint.schedules import count_of, recounted
from shardwright.checkpoint.state import Header
from shardwright.checkpoint.write_plan import Revision
from shardwright.commands.reshard.continuing.script import Continuation, ScriptRun
from shardwright.serialization.inert import as_dict, dig
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.paths import StoragePath

_BATCHES = "epoch_loop.batch_progress"


class LightningRun(ScriptRun):
    """Its epoch does not follow from the step, so the step keeps its number."""

    def __init__(
        self, root: StoragePath, header: Header, old: Batch, position: Position | None, schedule: Measure | None
    ) -> None:
        super().__init__(root, header, old, position, schedule or (position.schedule if position else None))
        self._loops = header.client_state.get("loops")
        self._place = position or lightning_position(self._loops, old, None, (header.step or 0) * old.total)
        self._stateful = bool(dig(self._loops, "fit_loop", "state_dict", "combined_loader"))
        self.accumulation = self._place.first_accumulation or old.accumulation

    def obstacle(self, new: Batch) -> str | None:
        inside = f"it is {self._place.offset:,} samples into an epoch"
        if self._place.offset and self._stateful and not self._same_batches(new):
            return f"{inside}, and its loader keeps a place of its own, in the old ranks' batches"
        if self._place.offset and new.total != self.old.total:
            return f"{inside}, where Lightning cannot find its place"
        return None

    def continued(self, new: Batch) -> Continuation:
        old, place = self.old, self._place
        result = Continuation(Revision(old, new, gradient_scale=Fraction(self.accumulation, new.accumulation)))
        with interpreting(self.header.file):
            if dig(self._loops, "fit_loop", _BATCHES) is not None and not self._same_batches(new):
                result.revision.entries |= {"loops": self._recounted_loops(new), LIGHTNING_LOADERS: self._orders()}
            if new.total != old.total or place.resized:
                self._reschedule(new, result)
        # An attached job must still see which ranks read the epoch's first samples.
        result.position = replace(place, batch=old if place.offset else new, first_accumulation=new.accumulation)
        if "lr_schedulers" in result.revision.entries:
            result.position = replace(result.position, first_total=None)
        if place.offset and not self._stateful:
            result.notes.append(
                f"The save is {place.offset:,} samples into an epoch. Without shardwright.attach, Lightning feeds the "
                "epoch's first samples again, as it does on the ranks that saved it."
            )
        return result

    def _recounted_loops(self, new: Batch) -> dict[str, Any]:
        fit = dict(as_dict(dig(self._loops, "fit_loop")))
        progress = fit[_BATCHES] = dict(as_dict(fit[_BATCHES]))
        for span in ("total", "current"):
            counts = as_dict(progress[span])
            shift = -(-counts["ready"] * self.old.width // new.width) - counts["ready"]
            progress[span] = {stage: max(count + shift, 0) for stage, count in counts.items()}
        fit["state_dict"] = {
            key: each for key, each in as_dict(fit.get("state_dict")).items() if key != "combined_loader"
        }
        return as_dict(self._loops) | {"fit_loop": fit}

    def _orders(self) -> list[Any]:
        """What an attached job saved for each rank, less the loaders' states."""
        return [([], order) for _, order in self.header.client_state.get(LIGHTNING_LOADERS) or ()]

    def _reschedule(self, new: Batch, result: Continuation) -> None:
        """A scheduler that steps once in an epoch stays as it is."""
        states, place = self.header.client_state.get("lr_schedulers") or [], self._place
        by_step = [count_of(state) > place.epoch or count_of(state) == self.header.step for state in states]
        if not any(by_step) or self.measure() == "steps":
            return
        size = place.size or dig(self._loops, "fit_loop", _BATCHES, "current", "ready") * self.old.width
        before, after = (batch.steps(size, place.drop_last) for batch in (self.old, new))
        count = place.epoch * after + place.offset // new.total
        result.revision.entries["lr_schedulers"] = [
            recounted(state, count, after, before) if stepped and before and after else state
            for state, stepped in zip(states, by_step, strict=True)
        ]
