"""A TRL script that knows nothing of Shardwright: `train_trl.py sft|dpo|grpo`."""

import os
import sys

import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.trainer_utils import get_last_checkpoint

method = sys.argv[1].upper()
prompts = [f"a{i % 7} a{i % 5}" for i in range(64)]
columns = {
    "SFT": {"text": [f"{prompt} a1 a2" for prompt in prompts]},
    "DPO": {"prompt": prompts, "chosen": [" a1 a2"] * 64, "rejected": [" a3 a4"] * 64},
    "GRPO": {"prompt": prompts},
}[method]
settings = getattr(trl, f"{method}Config")(
    output_dir="run",
    deepspeed="ds.json",
    per_device_train_batch_size=4 // int(os.environ["WORLD_SIZE"]),
    max_steps=6,
    save_steps=2,
    learning_rate=0.01,
    optim="adamw_torch",
    bf16=False,
    gradient_checkpointing=False,
    dataloader_pin_memory=False,
    report_to="none",
    **{"num_generations": 2, "max_completion_length": 4, "beta": 0.1} if method == "GRPO" else {},
)
more = {"reward_funcs": lambda completions, **_: [sum(map(ord, text)) % 7 for text in completions]}
more = {"SFT": {}, "DPO": {"ref_model": AutoModelForCausalLM.from_pretrained("model")}, "GRPO": more}[method]
trainer = getattr(trl, f"{method}Trainer")(
    model=AutoModelForCausalLM.from_pretrained("model"),
    args=settings,
    train_dataset=Dataset.from_dict(columns),
    processing_class=AutoTokenizer.from_pretrained("model"),
    **more,
)
trainer.train(resume_from_checkpoint=get_last_checkpoint("run") if os.path.isdir("run") else None)
