"""The job that a checkpoint is written for: its settings, from the flags, its config or the old job, and its scaler."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from shardwright.checkpoint.batches import Batch
from shardwright.errors import ShardwrightError, UnsupportedError, UsageError
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.writing.groups import (
    may_ignore_round_robin,
    offloads_optimizer,
    plain_dict,
    precision_of,
)
from shardwright.formats.deepspeed.zero3 import sub_groups
from shardwright.launch.ds_config import AUTO, Auto, DeepSpeedConfig
from shardwright.serialization.inert import Call, Global, as_dict, is_dict
from shardwright.tensors import BF16, FP16, FP32, PRECISIONS, DType

DEFAULT_SUB_GROUP_SIZE = 1_000_000_000


@dataclass(frozen=True)
class TargetJob:
    """The settings that decide where each element lies.

    Attributes:
        world_size: The number of data-parallel ranks.
        bf16_optimizer: Stage 1 in bf16 with fp32 gradient accumulation, which has neither round robin nor alignment.
        aligned: `parameter_alignment`.
        offloads: Whether the optimizer is offloaded, which changes how Muon keeps its momentum.
        config: What the files record as `ds_config`.
    """

    world_size: int
    stage: int
    precision: DType
    bf16_optimizer: bool = False
    round_robin: bool = False
    aligned: bool = False
    sub_group_size: int = DEFAULT_SUB_GROUP_SIZE
    offloads: bool = False
    config: dict[str, Any] = field(default_factory=dict)


T = TypeVar("T")


def new_job(
    contents: ZeroContents,
    saved: DeepSpeedConfig | None,
    round_robin: bool,
    world_size: int,
    stage: int | None,
    config: DeepSpeedConfig | None,
) -> TargetJob:
    """`saved` is the old job's config, and `round_robin` whether that job used it."""
    old = saved or DeepSpeedConfig({})
    stage, precision = _stage(contents, stage, config), _precision(contents, config)
    if config:
        if unloadable := special_settings(config, stage):
            raise UnsupportedError(
                f"has {unloadable[0]}, and such a job cannot load a plain ZeRO checkpoint",
                file=config.path,
                advice="Resume without that setting.",
                code="config",
            )
        round_robin, aligned = config.round_robin_gradients is True, config.parameter_alignment is True
    else:
        gaps = contents.optimizer.wrapper.get("param_alignment_paddings") or ()
        aligned = any(map(any, gaps)) or old.parameter_alignment is True
        round_robin = round_robin or (contents.stage == 3 and old.round_robin_gradients is True)
    settings = config or old
    wide = settings.grad_accum_dtype == "fp32" or (not config and contents.layout == "bf16")
    offloads = offloads_optimizer(settings)
    bf16_optimizer = stage == 1 and precision == BF16 and (wide or bool(config and config.stage == 0)) and not offloads
    flat = stage < 3 and not bf16_optimizer
    if flat and round_robin and may_ignore_round_robin(contents, stage):
        raise UnsupportedError(
            f"is from DeepSpeed {contents.model.version}, and releases of that time ignore round_robin_gradients at "
            "stage 1, so they would load the result scrambled",
            file=contents.model.path,
            advice="Set round_robin_gradients to false in the new job's config, and name that with --config.",
        )
    size = _given(settings.sub_group_size, DEFAULT_SUB_GROUP_SIZE)
    if size < 1 and stage == 3:
        advice = "Set it to 1e9, the default."
        raise ShardwrightError(f"has a sub_group_size of {size}", file=settings.path, advice=advice, code="config")
    if stage == contents.stage == 3 and not saved and not config:
        _require_default_sub_groups(contents)
    return TargetJob(
        world_size, stage, precision, bf16_optimizer, flat and round_robin, flat and aligned, size, offloads
    )


def _stage(contents: ZeroContents, stage: int | None, config: DeepSpeedConfig | None) -> int:
    if config is None or config.stage == AUTO:
        return stage or max(contents.stage, 1)
    if stage and config.stage and stage != config.stage:
        cause = f"sets ZeRO stage {config.stage}, and stage {stage} was asked for"
        raise UsageError(cause, file=config.path, advice="Leave out --stage, or change the config.")
    if not stage and not config.stage and not (contents.layout == "bf16" and config.bf16 is True):
        advice = "Set zero_optimization.stage to 1, 2 or 3. For the weights alone, use `shardwright export`."
        raise UnsupportedError("does not use ZeRO", file=config.path, advice=advice, code="config")
    return stage or config.stage or 1


def filled_in(config: DeepSpeedConfig) -> DeepSpeedConfig:
    """The config of a job whose framework supplies the precision if the config has no word on it."""
    absent = {name: {"enabled": AUTO} for name in ("fp16", "bf16") if config.get(name) is None}
    return config if "bfloat16" in config.values else replace(config, values={**config.values, **absent})


def _precision(contents: ZeroContents, config: DeepSpeedConfig | None) -> DType:
    """With "auto" it stays as it was, if the config allows that."""
    old = precision_of(contents)
    if config is None:
        return old
    if config.precision != AUTO:
        return PRECISIONS[config.precision or "fp32"]
    return old if {BF16: config.bf16, FP16: config.fp16}.get(old, AUTO) == AUTO else FP32


def special_settings(config: DeepSpeedConfig, stage: int) -> list[str]:
    """Settings under which DeepSpeed looks for other files, or another layout, than plain ZeRO's."""
    found = {
        "checkpoint.load_universal": config.flag("checkpoint.load_universal") is True,
        "the optimizer offloaded to NVMe": config.get("zero_optimization.offload_optimizer.device") == "nvme",
        "zenflow": config.get("zero_optimization.zenflow") is not None,
        "mics_shard_size": stage == 3 and _given(config.integer("zero_optimization.mics_shard_size"), 0) > 0,
        "elastic_checkpoint at stage 3": stage == 3 and config.flag("zero_optimization.elastic_checkpoint") is True,
    }
    return [name for name, present in found.items() if present]


def _require_default_sub_groups(contents: ZeroContents) -> None:
    groups = [group for group in contents.optimizer.groups if group.shapes]
    expected = sum(len(sub_groups(group.shapes, contents.world_size, DEFAULT_SUB_GROUP_SIZE)) for group in groups)
    if len(contents.model.state.get("param_shapes") or range(expected)) != expected:
        cause = "has a sub_group_size of its own, and holds only the path of its config"
        raise UsageError(cause, file=contents.model.path, advice="Name the new job's config with --config.")


def with_config(job: TargetJob, base: DeepSpeedConfig | None, batch: Batch | None) -> TargetJob:
    """Give the files a `ds_config` that is true of them, since later readers go by it."""
    values: dict[str, Any] = plain_dict(dict(base.values)) if base else {}
    zero = values["zero_optimization"] if isinstance(values.get("zero_optimization"), dict) else {}
    for section, keys in ((values, ("tensor_parallel", "bfloat16")), (zero, ("mics_shard_size", "elastic_checkpoint"))):
        for key in keys:
            section.pop(key, None)
    if isinstance(values.get("checkpoint"), dict):
        values["checkpoint"].pop("load_universal", None)
    if base and base.get("zero_optimization.offload_optimizer.device") == "nvme":
        zero["offload_optimizer"] = {"device": "cpu"}
    for key, value, default in (
        ("round_robin_gradients", job.round_robin, False),
        ("parameter_alignment", job.aligned, False),
        ("sub_group_size", job.sub_group_size, DEFAULT_SUB_GROUP_SIZE),
    ):
        if key in zero or value != default:
            zero[key] = value
    values["zero_optimization"] = zero | {"stage": job.stage}
    for key, dtype in (("fp16", FP16), ("bf16", BF16)):
        values[key] = (values[key] if isinstance(values.get(key), dict) else {}) | {"enabled": job.precision == dtype}
    if job.bf16_optimizer:
        values["data_types"] = {"grad_accum_dtype": "fp32"}
    if batch:
        values["train_batch_size"], values["train_micro_batch_size_per_gpu"] = batch.total, batch.micro
        values["gradient_accumulation_steps"] = batch.accumulation
    return replace(job, config=values)


def loss_scaler(contents: ZeroContents, job: TargetJob, config: DeepSpeedConfig | None) -> tuple[Call, str | None]:
    """The saved one while the precision stays, or else as `config` would start it; and a note if it is new."""
    if job.precision != FP16:
        return static_scaler(), None
    if precision_of(contents) == FP16 and (saved := carried(contents.optimizer.wrapper.get("loss_scaler"))):
        return saved, None
    config = config or DeepSpeedConfig({})

    def number(key: str, default: float) -> float:
        value = config.get(f"fp16.{key}")
        return value if isinstance(value, float) else _given(config.integer(f"fp16.{key}"), default)

    if scale := number("loss_scale", 0):
        return static_scaler(scale), f"The checkpoint has no fp16 loss scale, so it is the config's {scale:g}."
    scale = 2.0 ** min(number("initial_scale_power", 16), 127)
    window, hysteresis = int(number("loss_scale_window", 1000)), int(number("hysteresis", 2))
    consecutive = config.flag("fp16.consecutive_hysteresis") is True
    new = dynamic_scaler(scale, window, number("min_loss_scale", 1), hysteresis, consecutive)
    return new, f"The checkpoint has no fp16 loss scale, so it starts at {scale:g}."


def must_keep(job: TargetJob, saved: DeepSpeedConfig | None, elastic: bool) -> list[str]:
    """What the new job has to have. DeepSpeed loads several of these without a word if they differ."""
    precision = next(name for name, dtype in PRECISIONS.items() if dtype == job.precision)
    keep = ["the same optimizer groups, with their parameters in the same order", f"{precision} training"]
    if job.stage == 3:
        keep.append(f"sub_group_size: {job.sub_group_size}")
    elif not job.bf16_optimizer:
        keep.append(f"round_robin_gradients: {str(job.round_robin).lower()}")
    keep += ["parameter_alignment: true"] * job.aligned + ["elastic_checkpoint: false"] * elastic
    keep += ["data_types.grad_accum_dtype: fp32, for BF16_Optimizer"] * job.bf16_optimizer
    return keep + [f"no longer {name}" for name in (special_settings(saved, job.stage) if saved else ())]


def kept_for_muon(job: TargetJob) -> list[str]:
    """With another of these, DeepSpeed loads the momentum and then starts it afresh, or misreads it."""
    keep = [f"zero_optimization.offload_optimizer: {'on' if job.offloads else 'off'}, for Muon"]
    return keep + ["save_muon_momentum_buffer_in_memory: false"] * (job.stage == 3)


def _given(value: T | Auto | None, default: T) -> T:
    """DeepSpeed itself reads "auto" as the default."""
    return default if value is None or isinstance(value, str) else value


# DeepSpeed pickles the loss scaler whole, and on loading it replaces the job's own.
_MODULE = "deepspeed.runtime.fp16.loss_scaler"
_DYNAMIC = Global(_MODULE, "DynamicLossScaler")
#: What later releases read, and earlier ones did not save.
_ADDED = {"dynamic": True, "raise_error_at_min_scale": True, "dtype": Global("torch", "float16")}


def static_scaler(scale: float = 1.0) -> Call:
    return Call(Global(_MODULE, "LossScaler"), new=True, state={"cur_scale": scale, "dynamic": False})


def dynamic_scaler(scale: float, window: int, least: float, hysteresis: int, consecutive: bool) -> Call:
    """As DeepSpeed makes one before the first step."""
    state = {"cur_scale": scale, "cur_iter": 0, "last_overflow_iter": -1, "scale_factor": 2.0, "scale_window": window}
    state |= {"min_scale": least, "delayed_shift": hysteresis, "cur_hysteresis": hysteresis}
    return Call(_DYNAMIC, new=True, state={**state, "consecutive_hysteresis": consecutive, **_ADDED})


def carried(saved: Any) -> Call | None:
    """A saved scaler in a form that its own release and every later one can step."""
    if not isinstance(saved, Call) or not isinstance(saved.state, dict):
        return None
    return replace(saved, state=(_ADDED if is_dynamic(saved) else {"dynamic": False}) | saved.state)


def is_dynamic(scaler: Call) -> bool:
    return bool(scaler.state.get("dynamic", scaler.target == _DYNAMIC))


def saved_config(model: ModelFile) -> DeepSpeedConfig | None:
    """The job's config. None if the job was given a path, since DeepSpeed then saves only the path."""
    saved = model.state.get("ds_config")
    return DeepSpeedConfig(as_dict(saved), str(model.path)) if is_dict(saved) else None
