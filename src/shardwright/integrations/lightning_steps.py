"""Lightning's optimizer steps after a resume with another batch."""

from __future__ import annotations

import math
from typing import Any

from shardwright.checkpoint.position import Position
from shardwright.distributed.wrapping import require, wrap


class Accumulation:
    """Keeps the gradients on the scale of the saved moments, and ends each epoch with a step.

    Lightning and DeepSpeed each divide the loss by the accumulation, so gradients shrink as it grows. And each counts
    micro-batches by itself, so an epoch that ends between two steps would put them out of step for good.

    Attributes:
        first: The loop's count of batches when this pass began.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        require(self._loop, "lightning", "_accumulated_batches_reached")
        self._engine: Any = None
        self._first_accumulation, self.first = 1, 0
        wrap(self._loop, "_accumulated_batches_reached", self._reached)

    def adopt(self, engine: Any, start: Position) -> None:
        """A run that has always had this batch is left as Lightning runs it."""
        if start.resized and self._trainer.lightning_module.automatic_optimization:
            self._first_accumulation = start.first_accumulation or start.batch.accumulation
            if engine is not self._engine:
                self._engine = engine
                wrap(engine, "backward", self._backward)

    def _done(self) -> int:
        return int(self._loop.batch_progress.current.ready - self.first)

    def _reached(self, inner: Any) -> bool:
        if self._engine is not self._trainer.strategy.model:
            return bool(inner())
        return not self._done() % self._trainer.accumulate_grad_batches or bool(self._loop._num_ready_batches_reached())

    def _backward(self, inner: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        accumulation, batches = self._trainer.accumulate_grad_batches, self._trainer.num_training_batches
        self._engine.set_gradient_accumulation_boundary(self._loop._accumulated_batches_reached())
        before = (self._done() - 1) // accumulation * accumulation
        in_step = accumulation if batches == math.inf else max(min(accumulation, batches - self.first - before), 1)
        factor = accumulation / self._first_accumulation * accumulation / in_step
        return inner(loss if factor == 1 else loss * factor, *args, **kwargs)
