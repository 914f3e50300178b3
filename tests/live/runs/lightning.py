"""Lightning's ``Trainer`` with its DeepSpeed strategy. It keeps its place in the data only at an epoch boundary."""

import os

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.utils.data import DataLoader

from tests.live import devices
from tests.live.models import make_model, make_optimizer, make_scheduler
from tests.live.runs.base import Run

PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-true"}


class TinyModule(pl.LightningModule):
    """``load_from_checkpoint`` can rebuild it from its hyperparameters."""

    def __init__(self, kind="tiny", features=("tied",)):
        super().__init__()
        self.save_hyperparameters({"kind": kind, "features": features})
        self.lm = make_model(kind, [feature for feature in features if feature != "wrapped"])
        self.run = None

    def training_step(self, batch):
        loss = self.lm(**batch)["loss"]
        self.run.record_loss(loss)
        return loss

    def configure_optimizers(self):
        optimizer = make_optimizer(self, self.run.recipe)
        scheduler = make_scheduler(optimizer, self.run.recipe.schedule_steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_start(self):
        self.run.record_start()


class Saver(ModelCheckpoint):
    """Records each step, and lets the stock callback save at those in ``save_at``."""

    def __init__(self, run):
        recipe = run.recipe
        rotation = {"save_top_k": recipe.keep, "monitor": "step", "mode": "max"} if recipe.keep else {"save_top_k": -1}
        super().__init__(recipe.out, "{step}", every_n_train_steps=1, save_last=recipe.automatic_names, **rotation)
        self.run = run

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (index + 1) % self.run.accumulation == 0:
            self.run.record_step()
            if self.run.save_is_due():
                super().on_train_batch_end(trainer, module, outputs, batch, index)


class FrameworkRun(Run):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.model = self.build_model(TinyModule)
        self.model.run = self
        del self.config["gradient_accumulation_steps"]  # Lightning insists on setting it
        local_size = int(os.environ["LOCAL_WORLD_SIZE"])
        strategy = DeepSpeedStrategy(config=self.config, **devices.lightning_placement())
        arguments = {
            "accelerator": devices.KIND,
            "devices": local_size if devices.KIND == "cpu" else "auto",  # it refuses more GPUs than there are
            "num_nodes": self.world_size // local_size,
            "strategy": strategy,
            "precision": PRECISIONS[recipe.dtype],
            "accumulate_grad_batches": self.accumulation,
            "max_steps": recipe.steps,
            "callbacks": [Saver(self)],
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        self.target = pl.Trainer(**arguments | recipe.options)

    @property
    def engine(self):
        return self.target.strategy.deepspeed_engine

    def train(self):
        resume = self.recipe.resume
        if resume is True:
            resume = "last" if self.recipe.automatic_names else self.newest_save("step=*.ckpt")
        loader = DataLoader(self.dataset, batch_size=self.micro_batch, generator=torch.Generator())
        self.target.fit(self.model, loader, ckpt_path=resume)

    def save(self, path):
        self.target.save_checkpoint(path)
