"""What to tell a job whose batch is not the one that was saved, in its own framework's words."""

from __future__ import annotations

from collections.abc import Iterator

from shardwright.runs.batches import Batch, advise, consequences, lightning_scaling

_SETTINGS = {
    "engine": ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    "trainer": ("per_device_train_batch_size", "gradient_accumulation_steps"),
    "accelerate": ("the DataLoader's batch_size", "gradient_accumulation_steps"),
    "lightning": ("the DataLoader's batch_size", "accumulate_grad_batches"),
}


def batch_advice(old: Batch, new: Batch, framework: str) -> Iterator[str]:
    lightning, (micro, accumulation) = framework == "lightning", _SETTINGS[framework]
    if change := consequences(old, new):
        keep = advise(old, new.ranks, None if lightning else new.micro, lightning=lightning)
        aim = "To keep it" if keep.total == old.total else f"These ranks cannot keep it. For {keep.total:,}"
        yield f"{change} {aim}, set {micro} to {keep.micro} and {accumulation} to {keep.accumulation}."
    if lightning and (scaling := lightning_scaling(old, new)):
        yield scaling
