"""The Hugging Face ``Trainer``, with its own optimizer groups, schedule and shuffling."""

from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.live.models import LEARNING_RATE, WEIGHT_DECAY, optimizer_class
from tests.live.runs.base import Run


class Recorder(TrainerCallback):
    def __init__(self, run):
        self.run = run

    def on_train_begin(self, args, state, control, **_):
        self.run.record_start()

    def on_step_end(self, args, state, control, **_):
        self.run.record_step()
        control.should_save = self.run.save_is_due()
        if state.global_step >= self.run.recipe.steps:
            control.should_training_stop = True


class FrameworkRun(Run):
    trainer_class = Trainer  # a test may subclass this run to bring its own

    def __init__(self, recipe):
        super().__init__(recipe)
        self.model = self.build_model()  # first: the arguments make transformers partition new models at stage 3
        self.model.register_forward_hook(self._after_forward)
        arguments = {
            "output_dir": recipe.out,
            "deepspeed": self.config,
            "bf16": recipe.dtype == "bf16",
            "fp16": recipe.dtype == "fp16",
            "per_device_train_batch_size": self.micro_batch,
            "gradient_accumulation_steps": self.accumulation,
            "max_steps": recipe.schedule_steps,
            "learning_rate": LEARNING_RATE,
            "weight_decay": WEIGHT_DECAY,
            "save_steps": 10**6,  # the Recorder asks for each save
            "save_total_limit": recipe.keep,
            "report_to": "none",
            "disable_tqdm": True,
            "dataloader_pin_memory": False,
            "remove_unused_columns": False,
        }
        optimizer = optimizer_class(recipe), {"lr": LEARNING_RATE, **recipe.optimizer_options}
        self.target = self.trainer_class(
            model=self.model,
            args=TrainingArguments(**arguments | recipe.options),
            train_dataset=self.dataset,
            callbacks=[Recorder(self)],
            optimizer_cls_and_kwargs=optimizer,
        )
        self.target.model_accepts_loss_kwargs = False  # so the model's loss is a plain mean, as in the other runs

    @property
    def engine(self):
        return self.target.model_wrapped

    def train(self):
        resume = self.recipe.resume
        self.target.train(resume_from_checkpoint=resume if resume in (None, True) else str(resume))

    def save(self, path):
        self.target.save_model(str(path))

    def _after_forward(self, model, inputs, output):
        if model.training:
            self.record_loss(output["loss"])
