"""The new job's batch, and what must change in a save for an unmodified job with that batch to go on."""

from __future__ import annotations

from dataclasses import replace

from shardwright.checkpoint.batches import Batch, advise, saved_batch
from shardwright.checkpoint.conventions import ENGINE, LIGHTNING_KEY, TRAINER_STATE
from shardwright.checkpoint.position import Measure, recorded_position
from shardwright.checkpoint.write_plan import WriteRequest
from shardwright.commands.reshard.continuing.lightning import LightningRun
from shardwright.commands.reshard.continuing.script import Continuation, ScriptRun
from shardwright.commands.reshard.continuing.trainer import TrainerRun
from shardwright.errors import UnsupportedError, UsageError
from shardwright.launch.ds_config import DeepSpeedConfig
from shardwright.runs.opening import Opened
from shardwright.text import pluralize

__all__ = ["Continuation", "plan_continuation"]

_MAX_TRIED = 4096


def plan_continuation(
    opened: Opened, request: WriteRequest, global_batch: int | None, schedule: Measure | None
) -> Continuation:
    """Without a `global_batch`: the old one if the ranks can make it, else the nearest with which the job is right."""
    save, header, ranks = opened.save, opened.state.header, request.data_ranks(opened.state)
    position = recorded_position(save.manifest, save.folder)
    lightning = LIGHTNING_KEY in header.client_state
    old = saved_batch(header, request.micro_batch)
    if position and (lightning or old is None):  # Lightning's config need not have its loader's batch size
        old = position.batch
    if old is None:
        if global_batch:
            advice = "Leave out --global-batch, and keep ranks x micro-batch x accumulation as it was."
            raise UnsupportedError("does not record its batch size", file=save.folder, advice=advice)
        note = "The checkpoint does not record its batch size. Keep ranks x micro-batch x accumulation as it was."
        return Continuation(notes=[note])
    kind = LightningRun if lightning else TrainerRun if (save.root / TRAINER_STATE).is_file() else ScriptRun
    if request.framework is ENGINE and kind is ScriptRun:  # its config gives a scheduler steps
        schedule = schedule or "steps"
    run = kind(save.root, header, old, position, schedule)
    parallel = request.degrees.after(opened.state.partitioning.parallel)
    run.model_ranks = parallel.model_ranks

    def split(total: int) -> Batch:
        return _split(total, ranks, replace(old, accumulation=run.accumulation), request.config, lightning)

    if global_batch and global_batch % ranks:
        below = max(global_batch // ranks, 1) * ranks
        cause = f"{pluralize(ranks, 'rank')} cannot make a global batch of {global_batch:,}"
        raise UsageError(cause, advice=f"Give a multiple of {ranks}, such as {below:,} or {below + ranks:,}.")
    each = range(max(old.total // ranks - _MAX_TRIED, 1), old.total // ranks + _MAX_TRIED)
    near = [n * ranks for n in each if old.total <= 2 * n * ranks <= 4 * old.total] or [ranks]
    near.sort(key=lambda total: (abs(total - (global_batch or old.total)), -total))
    wanted = [global_batch] if global_batch else [old.total] if old.total % ranks == 0 else near
    if new := next((batch for batch in map(split, wanted) if not run.obstacle(batch)), None):
        continuation = run.continued(new)
        continuation.notes += _config_notes(new, request.config, parallel.tensor)
        return continuation
    raise UnsupportedError(
        f"cannot go on with a global batch of {wanted[0]:,} on {pluralize(ranks, 'rank')} in an unmodified job, "
        f"because {run.obstacle(split(wanted[0]))}",
        file=save.root,
        advice=_what_works(run, [total for total in near if not run.obstacle(split(total))][:3]),
        code="place-lost",
    )


def _split(total: int, ranks: int, old: Batch, config: DeepSpeedConfig | None, lightning: bool) -> Batch:
    given = (config.micro_batch_size, config.gradient_accumulation_steps) if config else (None, None)
    micro, accumulation = (value if isinstance(value, int) and value > 0 else None for value in given)
    if accumulation and not micro and total % (accumulation * ranks) == 0:
        micro = total // (accumulation * ranks)
    return advise(old, ranks, micro, total=total, lightning=lightning)


def _config_notes(new: Batch, config: DeepSpeedConfig | None, sharing: int) -> list[str]:
    """`train_batch_size` counts a sample for each of the tensor-parallel ranks that are `sharing` it."""
    given = (config.train_batch_size, config.micro_batch_size, config.gradient_accumulation_steps) if config else ()
    total, micro, accumulation = [each if isinstance(each, int) and each > 0 else None for each in given] or [None] * 3
    theirs = (total or 0) // sharing or (micro or new.micro) * (accumulation or new.accumulation) * new.ranks
    if theirs == new.total:
        return []
    return [
        f"The config has a global batch of {theirs:,}, and the result is for {new.total:,}. Change the config, or "
        f"reshard with --global-batch {theirs}."
    ]


def _what_works(run: ScriptRun, totals: list[int]) -> str:
    old = run.old
    ways = [f"--global-batch {' or '.join(map(str, sorted(totals)))}"] if totals else []
    if not totals and not run.obstacle(Batch(1, old.total, 1)):
        ways.append(f"a number of ranks that divides the global batch of {old.total:,}")
    ways += run.other_ways
    listed = f"Use {', or '.join(ways)}. Or resume" if ways else "Resume"
    return f"{listed} the save as it is with shardwright.attach, which takes any batch."
