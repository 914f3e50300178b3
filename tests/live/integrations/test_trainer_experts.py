"""Trainer with AutoEP: its saves go on at another size and degree, and its model is the original one."""

import pytest
import torch
import torch.distributed as dist

import shardwright
from tests.live import experts
from tests.live.experts import GLOBAL_BATCH, Setup
from tests.live.training.test_final_model_experts import loaded
from tests.live.truth import differences

QWEN = Setup("qwen2_moe", 3, 2, optimizer="script")
PLAIN, LOW = QWEN.but(degree=None), QWEN.but(stage=2, optimizer="config", dtype="bf16")


def trained(setup, out, resume=None, attach=False):
    """Four steps, with a save after each second. Returns the truth at each, and the losses."""
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    truths = {}

    class Recorder(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            truths[state.global_step] = experts.whole_truth(trainer.model_wrapped)

        def on_train_begin(self, args, state, control, **_):
            if resume:
                self.on_step_end(args, state, control)

    experts.forget_groups()
    if dist.get_rank() == 0:
        torch.manual_seed(int(bool(resume)))
        experts.built(setup.model).save_pretrained(f"{out}-base")
    dist.barrier()
    arguments = TrainingArguments(
        output_dir=out,
        deepspeed=setup.config(dist.get_world_size()),
        per_device_train_batch_size=GLOBAL_BATCH // dist.get_world_size(),
        bf16=setup.dtype == "bf16",
        num_train_epochs=1,
        learning_rate=0.01,
        adam_epsilon=1e-4,
        weight_decay=0.0 if "optimizer" in setup.config(1) else 0.1,
        max_grad_norm=0.0,
        optim="adamw_torch",
        save_steps=2,
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    model = AutoModelForCausalLM.from_pretrained(f"{out}-base", experts_implementation="eager")
    samples = [{"input_ids": row, "labels": row} for step in range(4) for row in experts.tokens(step)]
    trainer = Trainer(model=model, args=arguments, train_dataset=samples, callbacks=[Recorder()])
    if attach:
        shardwright.attach(trainer)
    trainer.train(resume_from_checkpoint=resume)
    if attach:
        trainer.save_model(f"{out}-model")
    return truths, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def goes_on(setup, options, unbroken):
    """By `reshard` and the stock loader, and then attached."""
    truths, losses = unbroken
    ranks = dist.get_world_size()
    if dist.get_rank() == 0:
        shardwright.reshard("run/checkpoint-2", f"for-{ranks}/checkpoint-2", world_size=ranks, **options)
    dist.barrier()
    for folder, attach in ((f"for-{ranks}", False), ("run", True)):
        found, again = trained(setup, f"from-{folder}-{ranks}", f"{folder}/checkpoint-2", attach)
        assert found[2].differences(truths[2]) == [], folder
        assert again == pytest.approx(losses, rel=1e-5 if setup.dtype == "fp32" else 2e-2), folder
    return found[4]


FURTHER = [
    (QWEN, QWEN.but(degree=4), 4, {"expert_parallel": 4}),
    (QWEN, PLAIN, 1, {"expert_parallel": 1}),
    (LOW.but(stage=3), LOW, 2, {"stage": 2}),
    (LOW, LOW.but(stage=3), 2, {"stage": 3}),
    (LOW, LOW, 4, {}),
    (LOW, LOW.but(degree=None), 1, {"expert_parallel": 1}),
    (LOW.but(degree=None), LOW, 2, {"expert_parallel": 2}),
]


@pytest.mark.parametrize(
    ("old", "new", "ranks", "options"),
    [(PLAIN, QWEN, 2, {"expert_parallel": 2}), *(pytest.param(*each, marks=pytest.mark.wide) for each in FURTHER)],
)
@pytest.mark.slow
def test_a_run_goes_on_and_gives_the_original_model(jobs, old, new, ranks, options):
    unbroken = jobs.run(trained, 2, old, "run")[0]
    end = jobs.run(goes_on, ranks, new, options, unbroken)[0]
    assert differences(loaded(jobs.folder / f"from-run-{ranks}-model").state_dict(), end.live) == []
    run = jobs.folder / "run"
    shardwright.prune(run, keep=1, thin=True)
    shardwright.export(run / "checkpoint-2", jobs.folder / "exported", dtype="fp32")
    assert differences(loaded(jobs.folder / "exported").state_dict(), unbroken[0][2].masters) == []
