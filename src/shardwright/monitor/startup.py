"""The line that says what the job is, and warnings where that is not what was meant."""

from __future__ import annotations

import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardwright.backends.deepspeed.facts import whole_numel
from shardwright.distributed.attachment import Attachment, Committed
from shardwright.distributed.job import Disks, Job
from shardwright.errors import OutputError
from shardwright.monitor import targets
from shardwright.monitor.heartbeat_writer import say
from shardwright.text import format_size, pluralize

_COUNT_FLAG = re.compile(
    r"--(num[_-](?:gpus|accelerators|processes|nodes|machines)|nproc[_-]per[_-]node|nnodes)=(\d{1,9})"
)


def announce(engine: Any, attachment: Attachment, job: Job) -> None:
    """Every rank calls this."""
    import torch

    channel = job.channel()
    nodes = job.nodes(channel)
    output = channel.decide(lambda: targets.output(attachment), lambda outputs: outputs[0], "starting")
    disks, about = Disks((tuple(range(job.world_size)),), job.rank), "the output folder is not known until a save"
    if output:
        try:
            disks = job.disks(output.folder, channel) if len(nodes) > 1 else disks
            about = _sharing(output.folder, disks, len(nodes))
        except OutputError as error:
            output, about = None, error.summary
    if job.rank == 0:
        micro, accumulation = engine.train_micro_batch_size_per_gpu(), engine.gradient_accumulation_steps()
        total = engine.train_batch_size()
        batch = f"{total} ({micro} per rank x {total // (micro * accumulation)} x {accumulation} accumulated)"
        stage = f"ZeRO stage {int(engine.zero_optimization_stage())}"
        say(f"World size {job.world_size} on {pluralize(len(nodes), 'node')}, {stage}, global batch {batch}; {about}")
        visible = torch.cuda.device_count() if job.world_size == 1 or "CUDA_VISIBLE_DEVICES" in os.environ else 0
        reasons = list(shortfalls(nodes, sys.argv[1:], os.environ, visible))
        if (asked := targets.asked_ranks(attachment)) and asked[0] > job.world_size:
            reasons.insert(0, f"{asked[1]}. Under SLURM, set --ntasks-per-node to devices and start with srun")
        if reasons:
            runs = f"only {pluralize(job.world_size, 'rank')} on {pluralize(len(nodes), 'node')} started"
            _shout(f"{runs}, but {reasons[0]}.", "`shardwright doctor -- YOUR LAUNCH COMMAND` checks the launch.")
    if output and disks.is_leader:
        size = _save_size(engine, output.weights_only) * len(disks.mine) // job.world_size
        _check_space(output.folder, size, output.saves)
    if not output:
        attachment.on_commit.append(_FirstSave(len(nodes)))


def shortfalls(
    nodes: Sequence[Sequence[int]], arguments: Sequence[str], environ: Mapping[str, str], visible_gpus: int
) -> Iterator[str]:
    """Signs that more ranks were meant. `nodes` holds the ranks of each node."""
    ranks, here = sum(map(len, nodes)), len(nodes[0])
    joined = (
        f"{word}={after}" if "=" not in word else word
        for word, after in zip(arguments, [*arguments[1:], ""], strict=False)
    )
    for flag in filter(None, map(_COUNT_FLAG.fullmatch, joined)):
        if int(flag[2]) > (len(nodes) if flag[1].endswith(("nodes", "machines")) else ranks):
            yield f"the script was given {flag[0]}. A launcher's flags count only before the script's name"

    def number(name: str) -> int:
        found = re.fullmatch(r"(?:[\w.-]+:)?(\d{1,9})", environ.get(name, ""))  # SLURM_GPUS may be "a100:8"
        return int(found[1]) if found else 0

    for name, noun, used in (
        ("SLURM_JOB_NUM_NODES", "node", len(nodes)),
        ("SLURM_GPUS", "GPU", ranks),
        ("SLURM_GPUS_ON_NODE", "GPU", here),
        ("SLURM_NTASKS", "task", ranks),
    ):
        if number(name) > used:
            yield f"SLURM allocated {pluralize(number(name), noun)} ({name})"
    if visible_gpus > here:
        yield f"this node shows {visible_gpus} GPUs"


class _FirstSave:
    """A bare engine names its folder only when it saves."""

    def __init__(self, nodes: int) -> None:
        self._nodes, self._done = nodes, False

    def __call__(self, save: Committed) -> None:
        if self._done:
            return
        self._done = True
        if save.disks.rank == 0 and self._nodes > 1:
            say(_sharing(save.root, save.disks, self._nodes))
        if save.disks.is_leader:
            mine = set(save.disks.mine)
            _check_space(save.root, sum(file.size for file in save.manifest.files.values() if file.rank in mine), 1)


def _sharing(folder: Path, disks: Disks, nodes: int) -> str:
    if disks.shared:
        return f"output folder {folder} is shared by all {'nodes' if nodes > 1 else 'ranks'}"
    return f"output folder {folder} is NOT shared: the nodes see {len(disks.groups)} separate disks"


def _save_size(engine: Any, weights_only: bool) -> int:
    """Supposes Adam: an fp32 master and two moments for each trained element."""
    size = 0
    for parameter in engine.module.parameters():
        trained = parameter.requires_grad and not weights_only
        copied = not (trained and engine.zero_optimization_stage() == 3)
        size += whole_numel(parameter) * (12 * trained + parameter.element_size() * copied)
    return size


def _check_space(folder: Path, size: int, saves: int) -> None:
    try:
        usage = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists()))
    except OSError:
        return
    if usage.total and usage.free < size * saves:
        need = f"{pluralize(saves, 'more save')} of about {format_size(size)}"
        _shout(
            f"the disk of {folder} has {format_size(usage.free)} free, which cannot hold {need}.",
            "Free some space, keep fewer checkpoints, or save to another disk.",
        )


def _shout(warning: str, advice: str) -> None:
    say(f"{'!' * 80}\nWARNING: {warning}\n{advice}\n{'!' * 80}", logging.WARNING)
