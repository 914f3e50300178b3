"""What a DeepSpeed config's values lead to: the batch, the precision, offloading and the saved model."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass

from shardwright.commands.doctor.checks.keys import at_key, setting
from shardwright.commands.doctor.findings import LaunchFinding, Severity
from shardwright.commands.doctor.reading.launch import Launch, replacing
from shardwright.commands.doctor.reading.words import number
from shardwright.errors import ShardwrightError
from shardwright.launch.config_files import ConfigFile
from shardwright.launch.ds_config import AUTO, DeepSpeedConfig
from shardwright.text import pluralize

_TOTAL, _MICRO, _STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_GATHER = "stage3_gather_16bit_weights_on_model_save"
_TRAINER_FLAGS = {_MICRO: "per_device_train_batch_size", _STEPS: "gradient_accumulation_steps"}


@dataclass(frozen=True)
class Use:
    """A config as one job uses it.

    Attributes:
        file: Where its settings are written. None if they are all flags of `accelerate launch`.
        reader: The program that opens it, if known.
        world: The job's ranks, if known.
    """

    config: DeepSpeedConfig
    file: ConfigFile | None
    reader: str | None = None
    launch: Launch | None = None
    world: int | None = None

    def finding(
        self, key: str, severity: Severity, code: str, cause: str, fix: str | None, advice: str = ""
    ) -> LaunchFinding:
        return at_key(self.file, key, severity, code, cause, fix, advice)

    @property
    def inline(self) -> bool:
        """Whether the settings have Accelerate's names."""
        return self.file is None or self.file.is_accelerate


def check_settings(use: Use) -> Iterator[LaunchFinding]:
    for check in (_batch, _precision, _offload, _saving, _best_model):
        try:
            yield from check(use)
        except ShardwrightError as error:  # a value of the wrong type, whose key begins the message
            yield use.finding(error.cause.split()[0], "error", "config-value", error.cause, None, error.advice)


def _batch(use: Use) -> Iterator[LaunchFinding]:
    config = use.config
    sizes: dict[str, int] = {}
    for key in (_TOTAL, _MICRO, _STEPS):
        value = config.integer(key)
        flag = use.launch.argument(_TRAINER_FLAGS.get(key, "")) if use.launch and use.reader == "Trainer" else None
        asked = number(flag.value) if flag else None
        if isinstance(value, int) and (value < 1 or (isinstance(config.get(key), str) and not use.inline)):
            cause = f"{key} is {json.dumps(config.get(key))}, and must be a number above 0, without quotes"
            yield use.finding(key, "error", "batch", cause, setting(key, max(value, 1)))
            return
        if isinstance(value, int) and flag and asked and asked != value:
            cause = f"{key} is {value} and {flag.spelling} is {asked}, which Trainer refuses"
            yield use.finding(key, "error", "batch", cause, setting(key, AUTO))
            return
        if size := value if isinstance(value, int) else asked:
            sizes[key] = size
    if config.get(_TOTAL) is None and config.get(_MICRO) is None and use.reader != "Lightning":
        cause = f"DeepSpeed needs {_TOTAL} or {_MICRO}, and only Lightning adds one itself"
        fix = setting(_MICRO, 1 if use.reader == "DeepSpeed" else AUTO)
        yield use.finding("", "warning", "batch", cause, fix)
    if _TOTAL in sizes:
        yield from _arithmetic(use, sizes)


def _arithmetic(use: Use, sizes: dict[str, int]) -> Iterator[LaunchFinding]:
    total, ranks = sizes.pop(_TOTAL), _data_parallel(use)
    product = sizes.get(_MICRO, 1) * sizes.get(_STEPS, 1) * (ranks or 1)
    if total == product or (total % product == 0 and (ranks is None or len(sizes) < 2)):
        return
    factors = " x ".join(
        [f"{key} {size}" for key, size in sizes.items()] + ([pluralize(ranks, "rank")] if ranks else [])
    )
    relation = "is not" if ranks and len(sizes) == 2 else "is not a multiple of"
    each = sizes.get(_MICRO, 1) * (ranks or 1)
    if ranks and len(sizes) == 2 and total % each == 0 and isinstance(use.config.get(_STEPS), int):
        advice = f"Or keep the batch, with {setting(_STEPS, total // each)}."
    else:
        advice = ""
    right = product if ranks and len(sizes) == 2 else max(total // product, 1) * product
    cause = f"{_TOTAL} {total} {relation} {factors} = {product}"
    yield use.finding(_TOTAL, "error", "batch", cause, setting(_TOTAL, right), advice)


def _data_parallel(use: Use) -> int | None:
    """The ranks that each get their own samples. None if the model is split in a way that only its code knows."""
    splits = ("pipeline", "tensor_parallel", "sequence_parallel_size", "data_parallel_size")
    words = [word.value.replace("-", "_") for word in use.launch.arguments] if use.launch else []
    flagged = any(word[:2] == "__" and ("parallel" in word or "stages" in word) for word in words)
    return None if flagged or any(key in use.config.values for key in splits) else use.world


def _precision(use: Use) -> Iterator[LaunchFinding]:
    config = use.config
    if (config.fp16, config.bf16) == (True, True):
        cause = "fp16 and bf16 are both enabled, which DeepSpeed refuses"
        advice = "Keep bf16 on an A100 or newer, and fp16 on a V100 or T4."
        yield use.finding("fp16.enabled", "error", "precision", cause, setting("fp16", {"enabled": False}), advice)
        return
    _ = config.grad_accum_dtype  # raises if it is no type
    for name, other in (("fp16", "bf16"), ("bf16", "fp16")):
        flag = use.launch.switched_on(name) if use.launch and use.reader == "Trainer" else None
        if use.launch and flag:
            if getattr(config, other) is True:
                cause = f"--{name} is given, but the config enables {other}, which Trainer refuses"
                yield use.launch.finding("error", "precision", cause, replacing(flag, f"--{other}"))
            elif getattr(config, name) is False:
                cause = f"--{name} is given, but the config switches {name} off, which Trainer refuses"
                yield use.finding(f"{name}.enabled", "error", "precision", cause, setting(name, {"enabled": AUTO}))


def _best_model(use: Use) -> Iterator[LaunchFinding]:
    launch = use.launch
    if launch and (only := launch.switched_on("save_only_model")) and launch.switched_on("load_best_model_at_end"):
        cause = "Trainer refuses --save_only_model with --load_best_model_at_end, since DeepSpeed loads from shards"
        yield launch.finding("error", "flag-clash", cause, replacing(only, ""))


def _offload(use: Use) -> Iterator[LaunchFinding]:
    stage = use.config.stage or 0
    for name, least in (("offload_param", 3), ("offload_optimizer", 1)):
        key = f"zero_optimization.{name}"
        device = use.config.get(f"{key}.device")
        where = f"{name}_device" if use.inline else f"{key}.device"
        if device not in (None, "none", "cpu", "nvme", AUTO):
            fix = f"{where}: cpu" if use.inline else setting("device", "cpu")
            yield use.finding(where, "error", "config-value", f"{name} goes to cpu, nvme or none, not {device!r}", fix)
        elif device in ("cpu", "nvme") and stage != AUTO and stage < least:
            fix = f"zero_stage: {least}" if use.inline else setting("stage", least)
            yield use.finding(where, "warning", "offload", f"{name} does nothing in ZeRO stage {stage}", fix)
        elif device == "nvme" and not use.inline and not use.config.get(f"{key}.nvme_path"):
            cause = f"{name} goes to nvme, but has no nvme_path"
            yield use.finding(where, "error", "offload", cause, setting("nvme_path", "/local_nvme"))


def _saving(use: Use) -> Iterator[LaunchFinding]:
    if use.config.stage != 3 or use.reader == "Lightning":
        return
    key = "zero3_save_16bit_model" if use.inline else f"zero_optimization.{_GATHER}"
    gathers = use.config.gathers_on_save is True
    fix = f"{key}: {json.dumps(not gathers)}" if use.inline else setting(_GATHER, not gathers)
    if gathers:
        cause = (
            "every save of the model gathers all of it into rank 0's memory, and Trainer does so at every checkpoint"
        )
        advice = "Resuming does not need that. If saves are slow, switch it off and use `shardwright export`:"
        yield use.finding(key, "note", "slow-gather", cause, fix, advice)
    else:
        auto = ' (only Accelerate fills its "auto")' if use.config.gathers_on_save == AUTO else ""
        cause = f"ZeRO-3 with the gather on save off{auto} leaves a model file that is missing or holds empty tensors"
        advice = "The weights are safe in the checkpoint: get them with `shardwright export`, or gather at each save:"
        yield use.finding(key, "warning", "empty-model", cause, fix, advice)
