"""`shardwright reshard`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import click

from shardwright.cli import options
from shardwright.cli.output import Output, distributed, job_line, with_output
from shardwright.cli.progress import showing_progress
from shardwright.commands.reshard import ReshardResult, reshard
from shardwright.text import format_size, pluralize

_MAX_LISTED = 24


def _boundaries(_context: click.Context, _option: click.Parameter, value: str | None) -> list[int] | None:
    try:
        return None if value is None else [int(part) for part in value.split(",")]
    except ValueError:
        raise click.BadParameter(f"{value!r} is not a list of layer numbers, such as 0,3,5.") from None


@click.command("reshard")
@options.checkpoint
@click.argument("out", type=options.PATH)
@click.option("--world-size", metavar="N", type=int, help="The new job's number of GPUs, on all nodes together.")
@click.option("--stage", metavar="1|2|3", type=int, help="The new ZeRO stage. Default: the config's, else the old one.")
@click.option(
    "--config",
    metavar="DS_CONFIG",
    type=options.PATH,
    help="The new job's DeepSpeed config: its stage, precision, degrees, sub_group_size, round robin and alignment.",
)
@click.option(
    "--expert-parallel", metavar="N", type=int, help="The ranks that share a layer's experts. Default: as before."
)
@click.option("--pipeline-parallel", metavar="N", type=int, help="The number of pipeline stages. Default: as before.")
@click.option(
    "--pipeline-parts",
    metavar="0,3,5",
    callback=_boundaries,
    help="The first layer of each new stage, and then the number of layers, as in PipelineModule.parts.",
)
@click.option("--tensor-parallel", metavar="N", type=int, help="AutoTP's degree. Default: 1, which is plain ZeRO.")
@click.option(
    "--model-config",
    metavar="CONFIG_JSON",
    type=options.PATH,
    help="The model's config.json or its folder, which says how DeepSpeed splits it. Default: the checkpoint's own.",
)
@click.option(
    "--model-parameters",
    type=click.Choice(["list", "generator"]),
    help="What the new script gives deepspeed.initialize. Needed to gain AutoEP, if the files do not say.",
)
@click.option(
    "--global-batch",
    metavar="N",
    type=int,
    help="The new job's samples in one step. Default: the old number, or else the nearest that works.",
)
@click.option(
    "--schedule",
    type=click.Choice(["steps", "epochs"]),
    help="What the learning-rate schedule is measured in. Needed for another global batch, if the files do not say.",
)
@click.option(
    "--to",
    type=click.Choice(["native", "fsdp", "dcp"]),
    help="DeepSpeed's own files, the framework's folder for FSDP, or a bare PyTorch Distributed Checkpoint. "
    "Default: the source's format, for DeepSpeed's and per-rank files.",
)
@options.tag
@options.also
@click.option("--dry-run", is_flag=True, help="Print the plan and the space that it needs, and write nothing.")
@options.force
@with_output
@distributed
def command(output: Output, **arguments: Any) -> None:
    """Cut a checkpoint for another number of GPUs or another ZeRO stage, with its optimizer state.

    CKPT is a run folder, a checkpoint folder or a shard. OUT becomes a folder that DeepSpeed, Trainer, Accelerate or
    Lightning resumes from as it is.
    """
    start = time.monotonic()
    with showing_progress("Resharding") as progress:
        result = reshard(**arguments, progress=progress)
    output.result(result, _lines(result, time.monotonic() - start))
    for note in result.notes:
        output.note(note)


def _degrees(expert: int, pipeline: int, tensor: int) -> str:
    degrees = {"expert": expert, "pipeline": pipeline, "tensor": tensor}
    return "".join(f", {name} parallel {degree}" for name, degree in degrees.items() if degree > 1)


def _lines(result: ReshardResult, seconds: float) -> Iterator[str]:
    gpus = (result.source_world_size or 0) * result.source_pipeline_parallel * result.source_tensor_parallel
    old = job_line(result.source_stage, gpus, result.step)
    old += _degrees(result.source_expert_parallel, result.source_pipeline_parallel, result.source_tensor_parallel)
    yield f"Read  {result.source} ({result.chosen}): {old}"
    new = "PyTorch Distributed Checkpoint"
    if result.format != "dcp" and result.world_size:
        new = f"FSDP, {pluralize(result.world_size, 'rank')}"
    if result.stage and result.world_size:
        new = f"ZeRO stage {result.stage}, {pluralize(result.world_size, 'rank')}, {result.dtype}"
    new += _degrees(result.expert_parallel, result.pipeline_parallel, result.tensor_parallel)
    size = f"{pluralize(len(result.files), 'file')}, {format_size(result.bytes)}"
    if result.dry_run:
        yield f"Would write {result.output}: {new}, {size} of disk space"
        yield from (f"  {format_size(size):>9}  {name}" for name, size in list(result.files.items())[:_MAX_LISTED])
        yield from [f"  and {len(result.files) - _MAX_LISTED:,} more"] * (len(result.files) > _MAX_LISTED)
    else:
        yield f"Wrote {result.output}: {new}, {size} in {seconds:.1f} s"
    if result.samples is not None:
        yield f"Samples consumed: {result.samples:,}"
    if result.global_batch:
        aim = "To keep the" if result.global_batch == result.source_batch else "For the new"
        batch = f"micro-batch {result.micro_batch} per GPU, gradient accumulation {result.gradient_accumulation}"
        yield f"{aim} global batch of {result.global_batch:,}: {batch}"
    yield "The new job must have:"
    yield from (f"  {setting}" for setting in result.keep)
