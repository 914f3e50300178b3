"""A DeepSpeed config, with typed settings in which "auto" and absent stay apart."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal

from shardwright.errors import NotFoundError, ShardwrightError
from shardwright.launch.config_files import read_config_file

Auto = Literal["auto"]
AUTO: Final = "auto"

_DTYPES = {"fp32": "fp32", "float32": "fp32", "float": "fp32", "bf16": "bf16", "bfloat16": "bf16"}
_DTYPES |= {"fp16": "fp16", "float16": "fp16", "half": "fp16"}
_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)

#: Settings in an Accelerate config that fill DeepSpeed's "auto", with their defaults.
_FROM_ACCELERATE = {
    "zero_stage": ("zero_optimization.stage", 2),
    "zero3_save_16bit_model": ("zero_optimization.stage3_gather_16bit_weights_on_model_save", False),
    "offload_optimizer_device": ("zero_optimization.offload_optimizer.device", "none"),
    "offload_param_device": ("zero_optimization.offload_param.device", "none"),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", AUTO),
    "gradient_clipping": ("gradient_clipping", AUTO),
}


@dataclass(frozen=True)
class DeepSpeedConfig:
    """Each setting is its value, AUTO, or None if absent. One of the wrong type raises when it is asked for.

    Attributes:
        values: The config as DeepSpeed would be given it.
        path: The file, for errors.
    """

    values: Mapping[str, Any]
    path: str | None = None

    def get(self, key: str) -> Any:
        """The raw value of a dotted key."""
        value: Any = self.values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    def integer(self, key: str) -> int | Auto | None:
        value = self.get(key)
        if value is None or value == AUTO:
            return None if value is None else AUTO
        try:
            if not isinstance(value, bool) and float(value).is_integer():
                return int(value) if isinstance(value, int) else int(float(value))
        except (TypeError, ValueError, OverflowError):
            pass
        raise self._wrong(key, "a whole number")

    def flag(self, key: str) -> bool | Auto | None:
        value = self.get(key)
        if value is None or value == AUTO:
            return None if value is None else AUTO
        if str(value).lower() in _WORDS:
            return _WORDS[str(value).lower()]
        raise self._wrong(key, "true or false")

    @property
    def stage(self) -> int | Auto | None:
        if isinstance(early := self.get("zero_optimization"), bool):  # the first releases' spelling
            return int(early)
        stage = self.integer("zero_optimization.stage")
        if stage not in (None, AUTO, 0, 1, 2, 3):
            raise self._wrong("zero_optimization.stage", "0, 1, 2 or 3")
        return stage

    @property
    def fp16(self) -> bool | Auto | None:
        return self.flag("fp16.enabled")

    @property
    def bf16(self) -> bool | Auto | None:
        return self.flag("bf16.enabled" if "bf16" in self.values else "bfloat16.enabled")

    @property
    def precision(self) -> Literal["fp32", "bf16", "fp16", "auto"] | None:
        """fp32 if a 16-bit type is switched off and none on; None if neither is mentioned."""
        fp16, bf16 = self.fp16, self.bf16
        if fp16 is True and bf16 is True:
            raise ShardwrightError(
                "enables both fp16 and bf16", file=self.path, advice="Keep one of them.", code="config"
            )
        if True in (fp16, bf16):
            return "fp16" if fp16 is True else "bf16"
        if AUTO in (fp16, bf16):
            return AUTO
        return None if fp16 is None and bf16 is None else "fp32"

    @property
    def grad_accum_dtype(self) -> str | None:
        """fp32, bf16, fp16 or AUTO."""
        value = self.get("data_types.grad_accum_dtype")
        if value is None or value == AUTO:
            return None if value is None else AUTO
        if (dtype := _DTYPES.get(str(value).removeprefix("torch."))) is None:
            raise self._wrong("data_types.grad_accum_dtype", "fp32, bf16 or fp16")
        return dtype

    @property
    def sub_group_size(self) -> int | Auto | None:
        return self.integer("zero_optimization.sub_group_size")

    @property
    def round_robin_gradients(self) -> bool | Auto | None:
        return self.flag("zero_optimization.round_robin_gradients")

    @property
    def parameter_alignment(self) -> bool | Auto | None:
        return self.flag("zero_optimization.parameter_alignment")

    @property
    def gathers_on_save(self) -> bool | Auto | None:
        """Whether ZeRO-3 gathers the 16-bit weights when a model is saved, under any of the setting's names."""
        names = (
            "stage3_gather_16bit_weights_on_model_save",
            "gather_16bit_weights_on_model_save",
            "stage3_gather_fp16_weights_on_model_save",
        )
        return next((value for name in names if (value := self.flag(f"zero_optimization.{name}")) is not None), None)

    @property
    def train_batch_size(self) -> int | Auto | None:
        return self.integer("train_batch_size")

    @property
    def micro_batch_size(self) -> int | Auto | None:
        return self.integer("train_micro_batch_size_per_gpu")

    @property
    def gradient_accumulation_steps(self) -> int | Auto | None:
        return self.integer("gradient_accumulation_steps")

    def _wrong(self, key: str, expected: str) -> ShardwrightError:
        cause = f"{key} is {repr(self.get(key))[:60]}, not {expected}"
        return ShardwrightError(cause, file=self.path, advice=f"Set it to {expected}.", code="config")


def read_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> DeepSpeedConfig:
    """From a dict, a DeepSpeed config file, or an Accelerate config file that holds or points to one."""
    if isinstance(source, Mapping):
        return DeepSpeedConfig(source)
    file = read_config_file(source)
    path = file.source.path
    if not file.is_accelerate:
        return DeepSpeedConfig(file.values, path)
    settings = accelerate_settings(file.values)
    if not settings.get("deepspeed_config") and settings.get("distributed_type") != "DEEPSPEED":
        raise ShardwrightError(
            "is an Accelerate config that does not use DeepSpeed",
            file=path,
            advice="Name the DeepSpeed config itself.",
            code="config",
        )
    if cause := unknown_precision(settings):
        raise ShardwrightError(cause, file=path, advice="Set it to one of those.", code="config")
    if (pointer := pointer_of(settings)) is None:
        return from_accelerate(settings, None, path)
    if (found := find_pointed(pointer, path)) is None:
        raise NotFoundError(
            f"points to {pointer}, which is neither in this folder nor beside it",
            file=path,
            advice="Name the DeepSpeed config itself, or run from the folder that the job starts in.",
        )
    return from_accelerate(settings, read_config_file(found).values, found)


def accelerate_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """An Accelerate config with its DeepSpeed section lifted to the top, where the launcher's flags name it."""
    section = values.get("deepspeed_config")
    return {**values, **(section if isinstance(section, Mapping) else {})}


def unknown_precision(settings: Mapping[str, Any]) -> str | None:
    """What is wrong with Accelerate's `mixed_precision`, if anything. To YAML, a bare `no` is False."""
    mixed = settings.get("mixed_precision")
    if not mixed or str(mixed).lower() in ("no", "fp16", "bf16", "fp8"):
        return None
    return f"mixed_precision is {repr(mixed)[:60]}, and Accelerate takes only no, fp16, bf16 or fp8"


def pointer_of(settings: Mapping[str, Any]) -> str | None:
    """The DeepSpeed config file that Accelerate's settings name."""
    pointer = settings.get("deepspeed_config_file")
    return None if pointer in (None, "none", "") else str(pointer)


def find_pointed(pointer: str, origin: str) -> str | None:
    """Accelerate looks in the folder that the job starts in. That may be this one, or the config's own."""
    return next(filter(os.path.isfile, (pointer, os.path.join(os.path.dirname(origin), pointer))), None)


def from_accelerate(
    settings: Mapping[str, Any], pointed: Mapping[str, Any] | None, path: str | None
) -> DeepSpeedConfig:
    """What Accelerate 1.x makes of its settings and of the file that they point to, before it sees the script."""
    values: dict[str, Any] = {"train_batch_size": AUTO, "train_micro_batch_size_per_gpu": AUTO}
    if pointed is not None:
        values = dict(pointed)
    for name, (key, default) in _FROM_ACCELERATE.items():
        if pointed is None or DeepSpeedConfig(values).get(key) == AUTO:
            values = _with(values, key, default if settings.get(name) is None else settings[name])
    if settings.get("mixed_precision") is not None:
        mixed = str(settings["mixed_precision"]).lower()
        for name, enabled in (("fp16", mixed == "fp16"), ("bf16", mixed in ("bf16", "fp8"))):
            if name not in values or DeepSpeedConfig(values).get(f"{name}.enabled") == AUTO:
                values = _with(values, f"{name}.enabled", enabled)
    return DeepSpeedConfig(values, path)


def _with(values: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    head, _, rest = key.partition(".")
    return {**values, head: _with(values.get(head) or {}, rest, value) if rest else value}
