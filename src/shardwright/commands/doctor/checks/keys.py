"""A config's form: its syntax, and keys that are misspelt, misplaced or gone."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.commands.doctor.checks.known_keys import ACCELERATE, BESIDE_A_FILE, LENIENT, REMOVED, SPELLINGS, STRICT
from shardwright.commands.doctor.findings import LaunchFinding, Severity, nearest, resave
from shardwright.commands.doctor.reading.flags import LAUNCHERS
from shardwright.launch.config_files import ConfigFile
from shardwright.launch.ds_config import DeepSpeedConfig, accelerate_settings, pointer_of, unknown_precision

_MAIN_KEY = {"fp16": "enabled", "bf16": "enabled", "zero_optimization": "stage", "optimizer": "type"}
_MAIN_KEY |= {"offload_param": "device", "offload_optimizer": "device", "scheduler": "type"}
_JSON_ONLY = "Trainer, Accelerate and Lightning"


def at_key(
    file: ConfigFile | None, key: str, severity: Severity, code: str, cause: str, fix: str | None, advice: str = ""
) -> LaunchFinding:
    """A finding on the line where a dotted key stands, or as near as the file goes."""
    text, line, at = file.source.text if file else "", None, 0
    for part in filter(None, key.split(".")):
        if match := re.compile(rf"""(?<![\w-]){re.escape(part)}["']?\s*:""").search(text, at):
            line, at = text.count("\n", 0, match.start()) + 1, match.end()
    return LaunchFinding(severity, code, cause, fix, advice, file.source.path if file else None, line)


def setting(key: str, value: Any) -> str:
    """A line of JSON. A long section's body is left out."""
    text = json.dumps(value, default=str, skipkeys=True)
    return f"{json.dumps(key)}: {text if len(text) < 120 else '...'}"


def check_syntax(file: ConfigFile, reader: str | None) -> Iterator[LaunchFinding]:
    """`reader` is the program known to open the file, if any. The user's own code may read any form."""
    path = file.source.path
    severity: Severity = "error" if reader else "note"
    tolerant = file.is_yaml or reader == "DeepSpeed"
    if file.source.byte_order_mark and not tolerant:
        yield resave(path, reader or _JSON_ONLY, severity)
    if (error := file.not_json) and reader != "DeepSpeed":
        cause = f"is not strict JSON ({error.msg}). DeepSpeed reads it, but {reader or _JSON_ONLY} will not"
        advice = "Remove comments and trailing commas, and put double quotes around every key and text."
        yield LaunchFinding(severity, "not-json", cause, None, advice, path, error.lineno)


def check_keys(file: ConfigFile, deepspeed: str | None) -> Iterator[LaunchFinding]:
    """`deepspeed` is the installed release."""
    recent = deepspeed is not None and tuple(map(int, re.findall(r"\d+", deepspeed)[:3])) >= (0, 20, 3)
    for section, known in (LENIENT | STRICT).items():
        values = DeepSpeedConfig(file.values).get(section) if section else file.values
        if values is not None and not isinstance(values, Mapping):
            if not (section == "zero_optimization" and isinstance(values, bool)):
                name = section.rpartition(".")[2]
                fix = setting(name, {_MAIN_KEY[name]: values}) if name in _MAIN_KEY else None
                yield at_key(file, section, "error", "config-value", f"{section} must be a section", fix)
            continue
        for key, value in (values or {}).items():
            key, dotted = str(key), f"{section}.{key}".lstrip(".")
            if key in REMOVED.get(section, ()):
                cause = f"DeepSpeed 0.20 refuses {dotted}, which earlier releases took"
                yield at_key(file, dotted, "error" if recent else "warning", "removed-key", cause, None, "Remove it.")
            elif section == "zero_optimization" and (same := set(SPELLINGS.get(key, ())) & set(values or ())):
                cause = f"{key} and {max(same)} are one setting, and DeepSpeed refuses both together"
                yield at_key(file, dotted, "error", "config-clash", cause, None, f"Remove {key}.")
            elif key not in known and (section in STRICT or not re.match(r"_|//|#|\$|comment|description", key)):
                yield _unknown(file, section, key, value)


def _unknown(file: ConfigFile, section: str, key: str, value: Any) -> LaunchFinding:
    dotted, sections = f"{section}.{key}".lstrip("."), LENIENT | STRICT
    cause = f"DeepSpeed {'refuses' if section in STRICT else 'silently ignores'} the unknown key {dotted}"
    homes = [name for name in ("", "zero_optimization", "checkpoint", "data_types") if key in sections[name]]
    if homes:
        advice = f"It belongs in {homes[0]}." if homes[0] else "It belongs at the top level."
        fix = setting(homes[0], {key: value}) if homes[0] else setting(key, value)
        return at_key(file, dotted, "error", "unknown-key", cause, fix, advice)
    if meant := nearest(key, sections[section]):
        return at_key(file, dotted, "error", "unknown-key", cause, setting(meant, value))
    if section in STRICT:
        return at_key(file, dotted, "error", "unknown-key", cause, None, "Remove it.")
    return at_key(file, dotted, "warning", "unknown-key", cause, None, "Remove it, unless your own code reads it.")


def check_accelerate_keys(file: ConfigFile) -> Iterator[LaunchFinding]:
    values, settings = file.values, accelerate_settings(file.values)
    section = values.get("deepspeed_config")
    section = section if isinstance(section, Mapping) else {}
    flags = LAUNCHERS["accelerate"].valued
    if values.get("compute_environment") == "AMAZON_SAGEMAKER":
        return
    for key in [key for key in values if key not in ACCELERATE]:
        meant = None if key in flags else nearest(str(key), ACCELERATE)
        advice = "" if meant else "It belongs under deepspeed_config." if key in flags else "Remove it."
        fix = f"{meant}: {json.dumps(values[key], default=str, skipkeys=True)}" if meant else None
        yield at_key(file, str(key), "error", "unknown-key", f"Accelerate refuses the unknown key {key}", fix, advice)
    for key in [key for key in section if key not in flags]:
        meant = nearest(str(key), flags)
        cause = f"Accelerate silently ignores the unknown key deepspeed_config.{key}"
        fix = f"{meant}: {json.dumps(section[key], default=str, skipkeys=True)}" if meant else None
        advice = "" if meant else "DeepSpeed's own settings go in the file that deepspeed_config_file names."
        yield at_key(
            file, f"deepspeed_config.{key}", "error" if meant else "warning", "unknown-key", cause, fix, advice
        )
    if wrong := unknown_precision(values):
        yield at_key(file, "mixed_precision", "error", "config-value", wrong, None)
    kind = values.get("distributed_type")
    if kind is not False and not re.fullmatch(r"NO|MULTI_[A-Z]+|DEEPSPEED|FSDP|XLA|TPU|MEGATRON_LM", str(kind)):
        cause = f"Accelerate refuses the distributed_type {kind!r}" if kind else "Accelerate needs a distributed_type"
        yield at_key(file, "distributed_type", "error", "config-value", cause, "distributed_type: DEEPSPEED")
    elif section and kind != "DEEPSPEED":
        cause = "deepspeed_config is ignored unless distributed_type is DEEPSPEED, or --use_deepspeed is given"
        yield at_key(file, "distributed_type", "warning", "config-value", cause, "distributed_type: DEEPSPEED")
    elif pointer_of(settings):
        for key in sorted(BESIDE_A_FILE):
            if key in section or (key == "mixed_precision" and values.get(key) is not None):
                advice = "Remove it, and set it in the DeepSpeed config or as a flag of accelerate launch."
                cause = f"Accelerate refuses {key} beside deepspeed_config_file"
                yield at_key(file, key, "error", "config-clash", cause, None, advice)
