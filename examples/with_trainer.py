"""Fine-tune a T5 model with Trainer at ZeRO-3. With --resume, on any nodes, it goes on from the last whole save.

torchrun --nproc-per-node 2 examples/with_trainer.py google/flan-t5-small run
shardwright export run model
"""

import argparse
import os

import sums
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, Trainer, TrainingArguments

import shardwright

GLOBAL_BATCH = 4


def main(argv=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args(argv)

    # Once the arguments exist, transformers 5 loads into ZeRO-3 placeholders, and then ties Flan-T5's separate head.
    model = AutoModelForSeq2SeqLM.from_pretrained(options.model)
    arguments = TrainingArguments(
        output_dir=options.out,
        deepspeed={
            "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
        },
        max_steps=options.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=max(GLOBAL_BATCH // int(os.environ["WORLD_SIZE"]), 1),
        save_steps=2,
        save_total_limit=2,
        report_to="none",
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    trainer = Trainer(
        model=model,
        args=arguments,
        train_dataset=sums.examples(tokenizer, 60, encoder_decoder=True),
        processing_class=tokenizer,
    )
    shardwright.attach(trainer, background=True)
    trainer.train(resume_from_checkpoint=options.resume)
    return trainer.model_wrapped


if __name__ == "__main__":
    main()
