"""The facts about the job that a model file records."""

from __future__ import annotations

import contextlib

from shardwright.checkpoint.state import Header
from shardwright.errors import ShardwrightError
from shardwright.formats.deepspeed.files import TagFolder
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.serialization.torch_reader import interpreting


def any_model_file(tag: TagFolder, tries: int | None = None) -> ModelFile | None:
    """The first that can be read, of the first `tries`."""
    for path in tag.model_files()[:tries]:
        with contextlib.suppress(ShardwrightError), interpreting(path):
            model = ModelFile(path)
            if model.precision:  # it fails here if the state dict makes no sense
                return model
    return None


def header_of(model: ModelFile) -> Header:
    def count(value: object) -> int | None:
        number = int(value) if isinstance(value, float) and value.is_integer() else value
        return number if type(number) is int and number >= 0 else None

    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    total, micro, accumulation = (count(model.config(key)) or None for key in keys)
    samples, sharing = count(model.state.get("global_samples")), count(model.config("tensor_parallel", "autotp_size"))
    counted = total or (samples or 0) // max(model.step, 1)
    # DeepSpeed counts a sample once for each rank of AutoTP that shares it, unless the script gave it an `mpu`.
    if sharing and counted != (micro or 0) * (accumulation or 1) * model.world_size:
        total, samples = total and total // sharing, samples and samples // sharing
    with interpreting(model.path):
        precision = model.precision
    return Header(
        file=model.path,
        step=model.step,
        skipped_steps=count(model.state.get("skipped_steps")) or 0,
        world_size=model.world_size,
        processes=model.world_size * (count(model.state.get("mp_world_size")) or 1),
        precision=precision,
        release=model.version,
        samples=samples,
        batch_settings=(total, micro, accumulation),
        client_state=model.client_state,
        scheduler=model.state.get("lr_scheduler"),
    )
