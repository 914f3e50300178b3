"""What the four frameworks' runs have in common: the model, the data and the record of each step."""

import re
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist

from tests.live import devices
from tests.live.models import make_dataset, make_model
from tests.live.truth import read_truth


class Run:
    """Subclasses give ``target`` (the framework's object), ``engine`` (once built), ``train()`` and ``save(path)``."""

    def __init__(self, recipe):
        self.recipe = recipe
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.micro_batch, self.accumulation = recipe.batches(self.world_size)
        self.config = recipe.deepspeed_config(self.world_size)
        self.dataset = make_dataset(recipe)
        self.losses, self.rates, self.saved = {}, {}, {}
        self.start = None
        self.on_step = None
        self._micro_losses = []
        self._rates = None

    @property
    def step(self):
        return self.engine.global_steps

    def truth(self):
        return read_truth(self.engine)

    def build_model(self, make=make_model):
        recipe = self.recipe
        torch.manual_seed(int(bool(recipe.resume)) if recipe.seed is None else recipe.seed)
        with deepspeed.zero.Init(config_dict_or_path=self.config, enabled=recipe.has("zero_init")):
            return make(recipe.model, recipe.features)

    def newest_save(self, pattern):
        """As scripts do it where the framework cannot: the highest number among the names."""
        return str(max(Path(self.recipe.out).glob(pattern), key=lambda path: int(re.findall(r"\d+", path.name)[0])))

    def record_start(self):
        self.start = self.truth()

    def record_loss(self, loss):
        self._micro_losses.append(loss.item())
        self._rates = [group["lr"] for group in self.engine.basic_optimizer.param_groups]

    def record_step(self):
        total = torch.tensor(
            sum(self._micro_losses) / len(self._micro_losses), dtype=torch.float64, device=devices.own()
        )
        dist.all_reduce(total)
        self._micro_losses.clear()
        self.losses[self.step] = total.item() / self.world_size
        self.rates[self.step] = self._rates
        if self.on_step:
            self.on_step(self)

    def save_is_due(self):
        """Whether to save now. If so, records the truth that the save must hold."""
        if self.step in self.recipe.save_at:
            self.saved[self.step] = self.truth()
        return self.step in self.recipe.save_at
