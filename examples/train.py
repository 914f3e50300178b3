"""An ordinary Trainer script at ZeRO-3, which does not import Shardwright. docs/start.md walks through it.

It teaches a GPT-2 model one sentence, and goes on from the last checkpoint in its output folder if there is one.
"""

import argparse
import os
import signal

import deepspeed
import torch
from accelerate import DistributedType, PartialState
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

SENTENCE = "The lighthouse keeper counts seven green boats before breakfast."
GLOBAL_BATCH = 2

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("out")
parser.add_argument("--die-at", type=int, help="the step at which the ranks get SIGKILL")
options = parser.parse_args()

if not torch.cuda.is_available():
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)  # else each rank thinks it is alone
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # else it is compiled first, which takes minutes


class Die(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == options.die_at:
            os.kill(os.getpid(), signal.SIGKILL)


set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
tokens = tokenizer(SENTENCE + tokenizer.eos_token).input_ids
trainer = Trainer(
    model=AutoModelForCausalLM.from_pretrained(options.model),
    args=TrainingArguments(
        output_dir=options.out,
        deepspeed={
            "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
        },
        per_device_train_batch_size=max(GLOBAL_BATCH // int(os.environ["WORLD_SIZE"]), 1),
        learning_rate=3e-4,
        max_steps=20,
        save_steps=5,
        save_total_limit=2,
        logging_steps=5,
        disable_tqdm=True,
        report_to="none",
    ),
    train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64,
    processing_class=tokenizer,
    callbacks=[Die()],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(options.out) if os.path.isdir(options.out) else None)
