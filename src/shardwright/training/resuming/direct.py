"""Loads a save straight into a job's buffers. Whatever can fail does so on all ranks, before any collective."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from shardwright.errors import DamagedError
from shardwright.layouts.files import TagFolder, mixed
from shardwright.text import counted, some
from shardwright.training import phases
from shardwright.training.cluster.pool import Pool
from shardwright.training.cluster.proof import prove
from shardwright.training.resuming.by_name import ByName
from shardwright.training.resuming.filling import Filling
from shardwright.training.resuming.live import Live
from shardwright.training.resuming.loaded import Loaded, Wanted
from shardwright.training.resuming.module_state import fill_module
from shardwright.training.resuming.own_file import OwnFile, own_file
from shardwright.training.resuming.schedule import regrouped
from shardwright.training.resuming.share import Share
from shardwright.transfer.ledger import Ledger
from shardwright.transfer.shared_checks import settle
from shardwright.transfer.team import Team

#: Up to this many ranks add up their partial checksums. What they exchange grows with the square of their number.
_MOST_TO_SETTLE = 64
_BULK = ("module", "frozen_param_fragments", "optimizer")
_CONSUMED = ("skipped_steps", "global_steps", "dp_world_size", "mp_world_size", "data_sampler", "random_ltd")


def load_directly(engine: Any, pool: Pool, wanted: Wanted, fresh_state: bool) -> Loaded:
    channel, what = pool.channel, f"loading {pool.folder}"
    live = channel.together(lambda: Live(engine), what)
    share = _share(live, pool, fresh_state, what)
    only = f"{pool.tag}/{share.place.name}" if isinstance(share, OwnFile) else None
    alone, filling = only is not None, Filling()
    apply = channel.together(lambda: _prepare(live, share, filling, wanted), what)
    proven = not alone and pool.job.world_size > _MOST_TO_SETTLE
    checksummed = share.model.file.checksummed and not proven
    live.begin()
    try:
        with phases.phase(what) as phase:
            ledger = channel.together(
                lambda: pool.run(filling.plan, phase.progress, checksummed=checksummed, only=only), what
            )
        filling.plan.clear()
        if not proven:
            _finish_checks(ledger, pool, alone, what)
    except DamagedError as error:
        error.advice += " The engine is partly overwritten: do not train it without loading another save."
        raise
    client_state = channel.together(apply, what)
    live.end()
    for note in share.notes:
        pool.job.say(note, logging.WARNING)
    path = str(pool.root / pool.tag / share.model.place.name)
    return Loaded((path, client_state), share.model, None if alone else share.origins)


def _share(live: Live, pool: Pool, fresh_state: bool, what: str) -> Share:
    channel = pool.channel
    own = channel.together(lambda: own_file(live, TagFolder.scan(pool.folder)), what)

    def unchanged(reports: list[Any]) -> bool:
        if not all(reports):
            return False
        for name, facts in reports:
            for fact, value in facts.items():
                if value != reports[0][1].get(fact):
                    raise mixed(pool.folder / name, fact, value, reports[0][1].get(fact), pool.folder / reports[0][0])
        return True

    if channel.decide(lambda: own and (own.place.name, own.facts), unchanged, what) and own:
        return own
    # If ranks may read different copies, their partial checksums prove nothing.
    if pool.job.world_size > _MOST_TO_SETTLE or any(len(copies) > 1 for copies in pool.copies.values()):
        prove(pool)
    share = channel.together(lambda: ByName(live, pool.folder, fresh_state), what)
    saved, stage = share.contents, int(live.engine.zero_optimization_stage())
    pool.job.say(
        f"{pool.folder} was saved by {counted(saved.world_size, 'rank')} at stage {saved.stage}. "
        f"Matching its tensors by name for {counted(live.world_size, 'rank')} at stage {stage}."
    )
    return share


def _prepare(live: Live, share: Share, filling: Filling, wanted: Wanted) -> Callable[[], dict[str, Any]]:
    """Plan all reads and compare all names. The result hands what has been read to the engine."""
    load_module = fill_module(live, share, filling, wanted.load_module_strict)
    share.fill_masters(filling)
    inner = share.fill_optimizer(filling) if wanted.optimizer and live.shapes else lambda: None
    rest = filling.revive({key: value for key, value in share.model.state.items() if key not in _BULK})

    def apply() -> dict[str, Any]:
        load_module()
        live.adopt(inner(), share.wrapper)
        state: dict[str, Any] = rest()
        scheduler = live.engine.lr_scheduler
        if not wanted.load_module_only:
            live.set_counters(state)
            if wanted.load_lr_scheduler_states and scheduler is not None:
                if state.get("lr_scheduler") is None:
                    share.notes.append("The save has no scheduler state, so the schedule starts from its beginning.")
                else:
                    scheduler.load_state_dict(regrouped(state["lr_scheduler"], scheduler.state_dict(), share.origins))
        consumed = [
            *(() if wanted.load_module_only else _CONSUMED),
            *["lr_scheduler"] * wanted.load_lr_scheduler_states,
        ]
        return {key: value for key, value in state.items() if key not in consumed}

    return apply


def _finish_checks(ledger: Ledger, pool: Pool, alone: bool, what: str) -> None:
    channel, job = pool.channel, pool.job
    if alone:
        unchecked = sorted({file for files in channel.run(ledger.unproven_files, what) for file in files})
    else:
        team = Team(job.rank, job.world_size, lambda value: channel.gather(value, what))
        with team.together():
            unchecked = settle(ledger, team, partial=False)
    if unchecked and pool.manifest:  # saved in torch's legacy container, so only the manifest has checksums
        if prove(pool):
            raise DamagedError("had a bad copy among its files", file=pool.folder, code="copy-dropped")
    elif unchecked:
        job.say(f"Unchecked, because they were saved without checksums: {some(unchecked)}.", logging.WARNING)
