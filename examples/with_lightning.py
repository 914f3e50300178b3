"""Fine-tune a GPT-2 model with Lightning at ZeRO-2. With --resume, it goes on from the last whole save.

torchrun --nproc-per-node 2 examples/with_lightning.py distilbert/distilgpt2 run
shardwright export run model --strip-prefix lm. --base distilbert/distilgpt2
"""

import argparse
import os

import lightning.pytorch as pl
import sums
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwright

GLOBAL_BATCH = 4


class FineTuner(pl.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.save_hyperparameters()
        self.lm = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, batch):
        return self.lm(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def main(argv=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args(argv)

    ranks, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = pl.Trainer(
        strategy=DeepSpeedStrategy(stage=2, reduce_bucket_size=10**7, allgather_bucket_size=10**7),
        devices=per_node,
        num_nodes=ranks // per_node,
        max_epochs=options.epochs,
        accumulate_grad_batches=max(GLOBAL_BATCH // ranks, 1),
        callbacks=[ModelCheckpoint(options.out)],
        logger=False,
    )
    shardwright.attach(trainer, background=True)
    rows = sums.examples(AutoTokenizer.from_pretrained(options.model), 8, encoder_decoder=False)
    trainer.fit(FineTuner(options.model), DataLoader(rows), ckpt_path="last" if options.resume else None)
    return trainer.strategy.deepspeed_engine


if __name__ == "__main__":
    main()
