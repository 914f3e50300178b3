"""bf16 on a GPU that only emulates it."""

from __future__ import annotations

from collections.abc import Iterator

from shardwright.commands.doctor.checks.keys import setting
from shardwright.commands.doctor.checks.settings import Use
from shardwright.commands.doctor.findings import LaunchFinding
from shardwright.commands.doctor.machine import Gpu
from shardwright.commands.doctor.reading.launch import Launch, replacing
from shardwright.commands.doctor.reading.words import Word
from shardwright.launch.ds_config import AUTO

_FP16 = {"enabled": True, "loss_scale": 0, "initial_scale_power": 16, "loss_scale_window": 1000, "hysteresis": 2}
_OVERFLOW = "A model that was trained in bf16 may overflow in fp16: watch for a loss scale that keeps falling."


def check_config_bf16(use: Use, gpu: Gpu) -> Iterator[LaunchFinding]:
    enabled = str(use.config.get("bf16.enabled") or use.config.get("bfloat16.enabled")).lower()
    own = use.file.values if use.file else {}
    in_flags = use.launch is not None and bool(_as_fp16(use.launch))
    if enabled == "true" and own.get("mixed_precision") == "bf16":
        yield use.finding("mixed_precision", "error", "bf16", _cause(gpu), "mixed_precision: fp16", _OVERFLOW)
    elif enabled == "true" and not (in_flags and (use.inline or "bf16" not in own or own["bf16"] == {"enabled": AUTO})):
        fix = f"{setting('bf16', {'enabled': False})},\n{setting('fp16', _FP16)}"
        yield use.finding("bf16.enabled", "error", "bf16", _cause(gpu), fix, _OVERFLOW)
    elif use.config.get("torch_autocast.enabled") is True and "bf" in str(use.config.get("torch_autocast.dtype")):
        yield use.finding("torch_autocast.dtype", "error", "bf16", _cause(gpu), setting("dtype", "float16"), _OVERFLOW)
    elif enabled == AUTO and not in_flags and not (use.launch and use.launch.switched_on("fp16")):
        cause = f'bf16 is "auto", so the script decides; {_cause(gpu)}'
        advice = "Give Trainer --fp16, or Accelerate --mixed_precision fp16."
        yield use.finding("bf16.enabled", "warning", "bf16", cause, setting("fp16", _FP16 | {"enabled": AUTO}), advice)


def check_launch_bf16(launch: Launch, gpu: Gpu) -> Iterator[LaunchFinding]:
    if changes := _as_fp16(launch):
        yield launch.finding("error", "bf16", _cause(gpu), changes, _OVERFLOW)


def _as_fp16(launch: Launch) -> dict[Word, str]:
    """Changes that turn each flag that asks for bf16 to fp16."""
    changes: dict[Word, str] = {}
    if flag := launch.switched_on("bf16"):
        changes |= replacing(flag, "--fp16")
    for flag in (launch.flag("mixed_precision"), launch.argument("mixed_precision")):
        if flag and flag.value == "bf16":
            changes |= replacing(flag, f"{flag.spelling}=fp16")
    if (flag := launch.argument("precision", "trainer.precision")) and (flag.value or "").startswith("bf16"):
        changes |= replacing(flag, f"{flag.spelling}={'16-mixed' if '-' in (flag.value or '') else '16'}")
    return changes


def _cause(gpu: Gpu) -> str:
    return (
        f"bf16 needs compute capability 8, and {gpu.name} has {gpu.capability}; "
        "torch's own check passes there only because it counts emulation"
    )
