"""An Accelerate loop, with ``save_state`` and ``load_state``."""

from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import ProjectConfiguration
from torch import Generator
from torch.utils.data import DataLoader

from tests.live.models import make_optimizer, make_scheduler
from tests.live.runs.base import Run


class FrameworkRun(Run):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.model = self.build_model()
        project = ProjectConfiguration(
            project_dir=recipe.out, automatic_checkpoint_naming=recipe.automatic_names, total_limit=recipe.keep
        )
        arguments = {
            "deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=self.config),
            "gradient_accumulation_steps": self.accumulation,
            "project_config": project,
        }
        self.target = Accelerator(**arguments | recipe.options)
        self.engine = None

    def prepare(self):
        optimizer = make_optimizer(self.model, self.recipe)
        # Accelerate steps the scheduler once for each process, so scripts stretch it to match.
        scheduler = make_scheduler(optimizer, self.recipe.schedule_steps * self.world_size)
        # Its own generator: otherwise starting to iterate draws from the global one, and a resume shifts dropout.
        loader = DataLoader(self.dataset, batch_size=self.micro_batch, generator=Generator())
        prepared = self.target.prepare(self.model, optimizer, scheduler, loader)
        self.engine, self.optimizer, self.scheduler, self.loader = prepared

    def train(self):
        if self.engine is None:
            self.prepare()
        if self.recipe.resume:
            self.target.load_state(self._resume_path())
        self.record_start()
        if self.step == 0 and self.save_is_due():
            self.save()
        while self.step < self.recipe.steps:
            self._finish_epoch()

    def save(self, path=None):
        self.target.project_configuration.iteration = self.step
        self.target.save_state(str(path or self.recipe.checkpoint(self.step)), **self.recipe.save_options)

    def _resume_path(self):
        if self.recipe.resume is not True:
            return str(self.recipe.resume)
        return None if self.recipe.automatic_names else self.newest_save("step_*")

    def _finish_epoch(self):
        accelerator = self.target
        done = self.step % self.recipe.epoch_steps * self.accumulation
        for batch in accelerator.skip_first_batches(self.loader, done):
            with accelerator.accumulate(self.engine):
                loss = self.engine(**batch)["loss"]
                self.record_loss(loss)
                accelerator.backward(loss)
                self.optimizer.step()
                self.scheduler.step()
            if accelerator.sync_gradients:
                self.record_step()
                if self.save_is_due():
                    self.save()
                if self.step >= self.recipe.steps:
                    return
