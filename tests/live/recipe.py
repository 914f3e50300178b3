"""The description of a small deterministic training run. Plain data: importing it loads no framework."""

from dataclasses import dataclass, field, replace

FRAMEWORKS = ("engine", "trainer", "accelerate", "lightning")


@dataclass(frozen=True)
class Recipe:
    framework: str = "engine"
    stage: int = 2
    dtype: str = "fp32"  # or bf16, fp16
    zero: dict = field(default_factory=dict)  # added to zero_optimization
    config: dict = field(default_factory=dict)  # added to the DeepSpeed config
    options: dict = field(default_factory=dict)  # for TrainingArguments, Accelerator or Lightning's Trainer

    model: str = "tiny"  # or gpt2, a transformers model
    # tied, frozen (two parameters), frozen_embedding, scalar (zero-dimensional), unused (never gets a gradient),
    # wrapped (under the attribute lm, as always with Lightning), zero_init (built under deepspeed.zero.Init), dropout
    # (losses depend on the RNG state, which only Trainer and Accelerate save). gpt2 has no scalar or unused parameter.
    features: tuple = ("tied",)
    seed: int | None = None  # of the initial weights: 0, or 1 when resuming, so that a tensor left unloaded shows

    optimizer: str = "AdamW"  # a class in torch.optim, or FusedAdam or DeepSpeedCPUAdam, which are compiled
    optimizer_options: dict = field(default_factory=dict)
    groups: int = 2  # matrices, then the rest; a third holds one element. Trainer always makes its own two

    steps: int = 3  # stop once this many steps are done, counting those before a resume
    schedule_steps: int = 20  # the learning rate falls to zero over this many
    epoch_steps: int = 4
    global_batch: int = 12  # the same samples at any world size
    micro_batch: int | None = None  # per rank; accumulation makes up the rest. Default: no accumulation

    out: str = "run"
    save_at: tuple = ()  # steps after which to save; 0 is before the first (engine and Accelerate only)
    save_options: dict = field(default_factory=dict)  # for the engine's save_checkpoint or Accelerate's save_state
    keep: int | None = None  # the framework's own rotation; Accelerate needs automatic_names
    automatic_names: bool = False  # Accelerate: automatic_checkpoint_naming. Lightning: last.ckpt as well
    resume: object = None  # a path as the framework takes it, or True for the newest in out

    def but(self, **changes):
        return replace(self, **changes)

    def has(self, feature):
        return feature in self.features

    def checkpoint(self, step):
        """Where the framework puts the save of ``step``, relative to the ranks' working directory."""
        names = {
            "engine": f"global_step{step}",
            "trainer": f"checkpoint-{step}",
            "accelerate": f"checkpoints/checkpoint_{step}" if self.automatic_names else f"step_{step}",
            "lightning": f"step={step}.ckpt",
        }
        return f"{self.out}/{names[self.framework]}"

    def batches(self, world_size):
        """The micro-batch size and the gradient accumulation that make the global batch."""
        micro = self.micro_batch or self.global_batch // world_size
        accumulation, left = divmod(self.global_batch, micro * world_size)
        if left:
            raise ValueError(f"{world_size} ranks of {micro} samples cannot make a batch of {self.global_batch}")
        return micro, accumulation

    def deepspeed_config(self, world_size):
        micro, accumulation = self.batches(world_size)
        zero = {"stage": self.stage, "reduce_bucket_size": 10_000}
        if self.stage == 3:
            zero |= {"stage3_param_persistence_threshold": 20, "stage3_prefetch_bucket_size": 1000}
        precision = {
            "fp32": {},
            "bf16": {"bf16": {"enabled": True}},
            "fp16": {"fp16": {"enabled": True, "initial_scale_power": 8}},  # low enough that no step is skipped
        }
        return {
            "train_micro_batch_size_per_gpu": micro,
            "gradient_accumulation_steps": accumulation,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": zero | self.zero,
            **precision[self.dtype],
            **self.config,
        }
