"""What each framework knows of the run's length and output. Only plain attributes are read: any thread may ask."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.checkpoint.conventions import ACCELERATE, LIGHTNING, TRAINER
from shardwright.distributed.attachment import Attachment


class OutputFolder(NamedTuple):
    """Where saves go, and how many more of them must fit there at once."""

    folder: Path
    saves: int
    weights_only: bool = False


def total_steps(engine: Any, attachment: Attachment) -> int | None:
    target, found = attachment.target, [attachment.options.total_steps]
    if attachment.framework is TRAINER:
        found += [target.state.max_steps, target.args.max_steps]
    elif attachment.framework is LIGHTNING:
        by_epochs = (target.max_epochs or 0) * _ceiling(target.num_training_batches / target.accumulate_grad_batches)
        found.append(min(filter(_is_count, (target.max_steps, by_epochs)), default=None))
    if engine is not None:
        found.append((engine.scheduler_params() or {}).get("total_num_steps"))
    return next((int(count) for count in found if _is_count(count)), None)  # type: ignore[arg-type]


def asked_ranks(attachment: Attachment) -> tuple[int, str] | None:
    """Lightning runs one rank for each SLURM task, whatever `devices` says."""
    if attachment.framework is not LIGHTNING:
        return None
    devices, nodes = attachment.target.num_devices, attachment.target.num_nodes
    return devices * nodes, f"the Trainer has devices={devices} and num_nodes={nodes}"


def output(attachment: Attachment) -> OutputFolder | None:
    target = attachment.target
    if attachment.framework is TRAINER:
        args, total = target.args, total_steps(attachment.engine, attachment)
        if args.save_strategy == "no":
            return _local(args.output_dir, 1, "", weights_only=True)
        planned = None
        if args.save_strategy == "epoch":
            planned = _ceiling(args.num_train_epochs) if args.max_steps <= 0 else None
        elif args.save_strategy == "steps" and total:
            planned = _ceiling(total / args.save_steps if args.save_steps >= 1 else 1 / args.save_steps)
        count = min(filter(None, (planned, args.save_total_limit and args.save_total_limit + 1)), default=1)
        return _local(args.output_dir, count, "checkpoint-*", weights_only=args.save_only_model)
    if attachment.framework is ACCELERATE:
        limit = target.project_configuration.total_limit
        return _local(target.project_dir, limit + 1 if limit else 1, "checkpoints/checkpoint_*")
    if attachment.framework is LIGHTNING and (saver := target.checkpoint_callback):
        count = max(getattr(saver, "save_top_k", 0), 0) + 1 + bool(getattr(saver, "save_last", False))
        weights_only = getattr(saver, "save_weights_only", False)
        return _local(getattr(saver, "dirpath", None), count, "*.ckpt", weights_only=weights_only)
    return None


def _local(folder: Any, count: int, pattern: str, *, weights_only: bool = False) -> OutputFolder | None:
    if not folder or "://" in str(folder):
        return None
    present = len(list(Path(folder).glob(pattern))) if pattern else 0
    return OutputFolder(Path(folder), max(1, count - present), weights_only)


def _ceiling(number: float) -> int:
    return math.ceil(number) if math.isfinite(number) else 0


def _is_count(number: Any) -> bool:
    return isinstance(number, int | float) and 1 <= number < 1e15
