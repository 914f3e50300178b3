"""Loads a save straight into a job's buffers. Whatever can fail does so on all ranks, before any collective."""

from __future__ import annotations

import logging
from collections.abc import Callable
from itertools import chain
from typing import Any

from shardwright.backends.deepspeed.by_name import ByNamePlanner
from shardwright.backends.deepspeed.engine import EngineAdapter
from shardwright.backends.deepspeed.module_state import ModuleLoad
from shardwright.backends.deepspeed.own_file import OwnFilePlanner, own_file
from shardwright.backends.deepspeed.planner import Loaded, LoadOptions, LoadPlanner
from shardwright.backends.load_plan import LoadPlan
from shardwright.checkpoint.schedules import regrouped
from shardwright.cluster.union import DistributedSave, verify_checksums
from shardwright.distributed import phases
from shardwright.errors import DamagedError
from shardwright.formats.deepspeed.files import TagFolder, mixed
from shardwright.formats.deepspeed.header import header_of
from shardwright.formats.deepspeed.model_file import FRAGMENTS
from shardwright.formats.deepspeed.shares import as_reader
from shardwright.text import abbreviate, pluralize
from shardwright.transfer.communicator import Communicator, reduce_checksums
from shardwright.transfer.verifier import ChecksumVerifier

#: Up to this many ranks add up their partial checksums. What they exchange grows with the square of their number.
_MAX_TO_SETTLE = 64
_SPARSE = "sparse_tensor_module_names"  # older releases keep it for themselves
_CONSUMED = ("skipped_steps", "global_steps", "dp_world_size", "mp_world_size", "data_sampler", "random_ltd")


def load_directly(engine: Any, union: DistributedSave, wanted: LoadOptions, fresh_state: bool) -> Loaded:
    channel, what = union.channel, f"loading {union.folder}"
    adapter = channel.together(lambda: EngineAdapter(engine), what)
    planner = _planner(adapter, union, fresh_state, what)
    only = f"{union.tag}/{planner.path.name}" if isinstance(planner, OwnFilePlanner) else None
    alone, plan = only is not None, LoadPlan()
    module, apply = channel.together(lambda: _prepare(adapter, planner, plan, wanted), what)
    proven = not alone and union.job.world_size > _MAX_TO_SETTLE
    checksummed = planner.model.file.checksummed and not proven
    adapter.begin()
    try:
        with phases.phase(what, loading=True) as phase:
            verifier = channel.together(
                lambda: union.run(plan.items, phase.progress, checksummed=checksummed, only=only), what
            )
        plan.items.clear()
        if not proven:
            _finish_checks(verifier, union, alone, what)
    except DamagedError as error:
        error.advice += " The engine is partly overwritten: do not train it without loading another save."
        raise
    if module.has_weights:
        adapter.share_weights()
    client_state = channel.together(apply, what)
    adapter.end(from_masters=not module.has_weights)
    for note in planner.notes:
        union.job.say(note, logging.WARNING)
    path = str(union.root / union.tag / planner.model.path.name)
    return Loaded((path, client_state), None if alone else planner.origins)


def _planner(adapter: EngineAdapter, union: DistributedSave, fresh_state: bool, what: str) -> LoadPlanner:
    channel = union.channel
    own = channel.together(lambda: own_file(adapter, TagFolder.scan(union.folder)), what)

    def unchanged(reports: list[Any]) -> bool:
        if not all(reports):
            return False
        for name, facts in reports:
            for fact, value in facts.items():
                if value != reports[0][1].get(fact):
                    raise mixed(union.folder / name, fact, value, reports[0][1].get(fact), union.folder / reports[0][0])
        return True

    if channel.decide(lambda: own and (own.path.name, own.facts), unchanged, what) and own:
        return own
    # If ranks may read different copies, their partial checksums prove nothing.
    if union.job.world_size > _MAX_TO_SETTLE or any(len(copies) > 1 for copies in union.copies.values()):
        verify_checksums(union)
    with as_reader(union.job.rank, union.job.world_size):
        planner = channel.together(lambda: ByNamePlanner(adapter, union.folder, fresh_state), what)
    saved, stage = planner.state.partitioning, int(adapter.engine.zero_optimization_stage())
    ranks = (saved.world_size or 1) * saved.parallel.model_ranks
    union.job.say(
        f"{union.folder} was saved by {pluralize(ranks, 'rank')} at stage {saved.stage}. "
        f"Matching its tensors by name for {pluralize(union.job.world_size, 'rank')} at stage {stage}."
    )
    return planner


def _prepare(
    adapter: EngineAdapter, planner: LoadPlanner, plan: LoadPlan, wanted: LoadOptions
) -> tuple[ModuleLoad, Callable[[], dict[str, Any]]]:
    """Plan all reads and compare all names. The function hands what has been read to the engine."""
    module = ModuleLoad(adapter, planner, plan, wanted.load_module_strict)
    planner.fill_masters(plan)
    inner = planner.fill_optimizer(plan) if wanted.optimizer and adapter.shapes else lambda: None
    unread = {"module", *["optimizer"] * wanted.load_optimizer_states}
    if planner.model.fragments:  # they go straight into place
        unread.add(FRAGMENTS)
    rest = plan.revive({key: value for key, value in planner.model.state.items() if key not in unread})

    def apply() -> dict[str, Any]:
        state: dict[str, Any] = rest()
        empty = {FRAGMENTS: state.pop(FRAGMENTS)} if FRAGMENTS in state else {}  # the engine would look in it
        module.finish(state)
        state |= empty
        adapter.make_masters(module.unmastered)
        keep_masters = not module.has_weights or adapter.loads_masters(wanted.optimizer)
        adapter.adopt(inner(), planner.wrapper, keep_masters=keep_masters)
        scheduler = adapter.engine.lr_scheduler
        adapter.set_counters(state, header_of(planner.model).samples, module_only=wanted.load_module_only)
        if wanted.load_lr_scheduler_states and scheduler is not None and not wanted.load_module_only:
            if state.get("lr_scheduler") is None:
                planner.notes.append("The save has no scheduler state, so the schedule starts from its beginning.")
            else:
                scheduler.load_state_dict(regrouped(state["lr_scheduler"], scheduler.state_dict(), planner.origins))
        consumed = [
            *(() if wanted.load_module_only else _CONSUMED),
            *["lr_scheduler"] * wanted.load_lr_scheduler_states,
            *[_SPARSE] * (hasattr(adapter.engine, _SPARSE) and not wanted.load_module_only),
        ]
        return {key: value for key, value in state.items() if key not in consumed}

    return module, apply


def _finish_checks(verifier: ChecksumVerifier, union: DistributedSave, alone: bool, what: str) -> None:
    channel, job = union.channel, union.job
    unchecked: list[str]
    if alone:
        unchecked = channel.decide(verifier.unchecked_files, lambda each: sorted({*chain(*each)}), what)
    else:
        comm = Communicator(job.rank, job.world_size, lambda value: channel.gather(value, what))
        with comm.together():
            unchecked = reduce_checksums(verifier, comm, partial=False)
    if unchecked and union.manifest:  # saved in torch's legacy container, so only the manifest has checksums
        if verify_checksums(union):
            raise DamagedError("had a bad copy among its files", file=union.folder, code="copy-dropped")
    elif unchecked:
        job.say(f"Unchecked, because they were saved without checksums: {abbreviate(unchecked)}.", logging.WARNING)
