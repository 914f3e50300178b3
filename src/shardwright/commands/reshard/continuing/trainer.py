"""A run under Trainer, which finds its epoch and its place in it by dividing the step."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from shardwright.checkpoint.batches import Batch
from shardwright.checkpoint.conventions import TRAINER_ARGUMENTS, TRAINER_STATE, read_trainer_state
from shardwright.checkpoint.position import Measure, Position
from shardwright.checkpoint.schedules import DEEPSPEED_COUNT, count_of, recounted
from shardwright.checkpoint.state import Header
from shardwright.checkpoint.write_plan import Revision
from shardwright.commands.reshard.continuing.script import Continuation, ScriptRun
from shardwright.errors import UsageError
from shardwright.serialization.inert import Call, as_dict, dig
from shardwright.serialization.torch_reader import interpreting, open_torch_file
from shardwright.serialization.torch_writer import torch_file
from shardwright.storage.paths import StoragePath


class TrainerRun(ScriptRun):
    """The step is renumbered to the one at which a job with the new batch would be at the saved place."""

    def __init__(
        self, root: StoragePath, header: Header, old: Batch, position: Position | None, schedule: Measure | None
    ) -> None:
        super().__init__(root, header, old, position, schedule)
        self._state, file = read_trainer_state(root / TRAINER_STATE), root / TRAINER_ARGUMENTS
        saved = open_torch_file(file).value if file.is_file() else None
        self._arguments = saved if isinstance(saved, Call) else None
        arguments = self._arguments.state if self._arguments else None
        known = position.schedule if position else None
        if type(steps := dig(arguments, "max_steps")) is int:
            known = "steps" if steps > 0 else "epochs"
        if schedule and known and schedule != known:
            raise UsageError(f"has a schedule in {known}, not {schedule}", file=root, advice="Leave out --schedule.")
        self.schedule = known or schedule
        self._step = step if type(step := self._state.get("global_step")) is int else header.step or 0
        self._drop_last = dig(arguments, "dataloader_drop_last") is True
        self._by_length = dig(arguments, "group_by_length") is True or dig(arguments, "train_sampling_strategy") in (
            "group_by_length",
            "batch_rebalance",
        )
        self._place, self._sizes = self._derive()
        if position and (position.size or position.resized) and position.batch.total == old.total:
            self._place, self._sizes = position, {position.size} if position.size else set()
        self.other_ways = self.other_ways if self.schedule != "steps" or self._by_length else []

    def _derive(self) -> tuple[Position | None, set[int]]:
        """The place, and the least and the most samples that an epoch can have. Trainer saves only how far it is."""
        old, step, epochs = self.old, self._step, self._state.get("epoch") or 0
        if not isinstance(epochs, int | float) or not 0 <= epochs < math.inf:
            return None, set()
        if epochs < 1:
            return Position(step * old.total, old, 0, step * old.total), set()
        epoch, about, fits = int(epochs), round(step * old.accumulation / epochs), []
        for batches in range(max(about - old.accumulation, 1), about + old.accumulation + 1):
            steps = step - epoch * (whole := math.ceil(batches / old.accumulation))
            if 0 <= steps < whole and math.isclose(epoch + steps * old.accumulation / batches, epochs, rel_tol=1e-12):
                fits.append((batches + self._drop_last, steps))
        if not fits:
            return None, set()
        least, most = (fits[0][0] - 1) * old.width + 1, fits[-1][0] * old.width
        place = Position(step * old.total, old, epoch, fits[0][1] * old.total)
        return place, {least - self._drop_last, most - self._drop_last}

    def _new_step(self, new: Batch) -> int | str:
        """Or why there is none."""
        old, place = self.old, self._place
        if self._by_length and (place is None or place.offset) and new != old:
            return "Trainer groups its samples by length, in an order that depends on the batch"
        same_epochs = not self._drop_last or new.width == old.width
        if new.total == old.total and same_epochs and not (place and place.resized):
            return self._step
        if place is None:
            return f"{TRAINER_STATE} does not tell how far into an epoch it is"
        if place.offset % new.total:
            return f"it is {place.offset:,} samples into an epoch, and Trainer skips only whole steps"
        lengths = {new.steps(size, self._drop_last) for size in self._sizes} if place.epoch else {0}
        if len(lengths) != 1:
            return "its files do not tell the number of samples in an epoch exactly enough to count the new steps"
        return place.epoch * lengths.pop() + place.offset // new.total

    def obstacle(self, new: Batch) -> str | None:
        step = self._new_step(new)
        if isinstance(step, str):
            return step
        # A run that has reached its max_steps has no schedule left to keep. It goes on only with a new one.
        finished = type(total := self._state.get("max_steps")) is int and 0 < total <= self._step
        if step != self._step and self.schedule == "steps" and not finished:
            return f"Trainer would find its place only at step {step:,}, and max_steps needs it to stay {self._step:,}"
        return None

    def continued(self, new: Batch) -> Continuation:
        old, step, result = self.old, self._new_step(new), Continuation(Revision(self.old, new))
        assert isinstance(step, int)
        same = step == self._step and new.total == old.total
        if place := self._place:  # an attached job must still see which ranks read the epoch's first samples
            result.position = replace(place, batch=place.batch if same and place.offset else new, resized=False)
        if step == self._step:
            return result
        self.measure()  # one in steps is an obstacle until it has ended, so its measure must be known
        result.revision.step, result.trainer_state["global_step"] = step, step
        if type(total := self._state.get("max_steps")) is int:
            result.trainer_state["max_steps"] = step + math.ceil((total - self._step) * old.total / new.total)
        if count_of(self.header.scheduler):
            with interpreting(self.header.file):
                result.revision.entries["lr_scheduler"] = recounted(self.header.scheduler, step, old.total, new.total)
        for file in self.scheduler_files():
            with interpreting(file):
                state = recounted(open_torch_file(file).value, step, old.total, new.total)
            result.files[file.name] = partial(torch_file, state)
        result.keep.append(f"a new output folder, since step {self._step:,} is now step {step:,}")
        if self.schedule == "steps":
            result.keep.append(f"max_steps={step} plus the steps that it is to add, since the run had finished")
        result.position = result.position and replace(result.position, first_total=None)
        self._rescale_lengths(step, result)
        return result

    def _rescale_lengths(self, step: int, result: Continuation) -> None:
        """A warm-up that is given in steps is in no scheduler's state, so the job must be given the new number."""

        def rescaled(settings: Any, names: tuple[str, ...]) -> dict[str, int]:
            lengths = {name: dig(settings, name) for name in names}
            return {
                name: max(round(n * step / max(self._step, 1)), 1)
                for name, n in lengths.items()
                if isinstance(n, int | float) and 1 <= n < math.inf  # below 1, it is a share of the run
            }

        if self._arguments is None:
            result.keep.append(f"any warm-up that is given in steps, times {step:,}/{self._step:,}")
            return
        arguments = self._arguments.state
        own, more = rescaled(arguments, ("warmup_steps",)), dig(arguments, "lr_scheduler_kwargs")
        result.keep += [f"{name}={n}, so that the warm-up ends at the same sample" for name, n in own.items()]
        changes: dict[str, Any] = dict(own)
        if inner := rescaled(more, ("num_stable_steps", "num_decay_steps", "timescale")):
            changes["lr_scheduler_kwargs"] = as_dict(more) | inner
            result.keep += [f"{name}={n} in lr_scheduler_kwargs" for name, n in inner.items()]
        if count_of(self.header.scheduler) and DEEPSPEED_COUNT in as_dict(self.header.scheduler):
            result.keep.append(f'the config\'s scheduler with its steps "auto", or times {step:,}/{self._step:,}')
        if changes:  # for a second reshard
            saved = replace(self._arguments, state=as_dict(arguments) | changes)
            result.files[TRAINER_ARGUMENTS] = partial(torch_file, saved)
