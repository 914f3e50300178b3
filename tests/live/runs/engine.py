"""A hand-written loop around ``deepspeed.initialize``."""

from pathlib import Path

import deepspeed
from torch.utils.data import default_collate

from tests.live.models import make_optimizer, make_scheduler
from tests.live.runs.base import Run


class FrameworkRun(Run):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.model = self.build_model()
        optimizer = make_optimizer(self.model, recipe)
        scheduler = make_scheduler(optimizer, recipe.schedule_steps)
        self.engine, *_ = deepspeed.initialize(
            model=self.model, optimizer=optimizer, lr_scheduler=scheduler, config=self.config
        )
        self.target = self.engine
        self.client_state = None  # as load_checkpoint returned it

    def train(self):
        if self.recipe.resume:
            self.load(self.recipe.out if self.recipe.resume is True else self.recipe.resume)
        self.record_start()
        if self.step == 0 and self.save_is_due():
            self.save()
        while self.step < self.recipe.steps:
            self.train_step()
            if self.save_is_due():
                self.save()

    def train_step(self):
        size = self.recipe.global_batch
        first = self.step % self.recipe.epoch_steps * size
        mine = self.dataset[first + self.rank : first + size : self.world_size]
        for start in range(0, len(mine), self.micro_batch):
            loss = self.engine(**default_collate(mine[start : start + self.micro_batch]))["loss"]
            self.record_loss(loss)
            self.engine.backward(loss)
            self.engine.step()
        self.record_step()

    def save(self, path=None):
        self.engine.save_checkpoint(str(path or self.recipe.out), **self.recipe.save_options)

    def load(self, path):
        """``path`` is a run folder, or a ``global_stepN`` folder in one."""
        path = Path(path)
        folder, tag = (path.parent, path.name) if path.name.startswith("global_step") else (path, None)
        _, self.client_state = self.engine.load_checkpoint(str(folder), tag)
