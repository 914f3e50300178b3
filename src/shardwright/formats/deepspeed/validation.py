"""Whether a tag folder has every rank's files, whole and of one save. The reader stops at a fault; this lists all."""

from __future__ import annotations

import contextlib
import hashlib
import re
import shlex
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace

from shardwright.checkpoint.findings import Finding, GoodFor, finding, from_error
from shardwright.checkpoint.format import Depth, FileRole, MissingRanks, ShardReport
from shardwright.checkpoint.manifest import read_tail
from shardwright.checkpoint.state import CheckpointState, Header, Partitioning
from shardwright.checksums import crc32
from shardwright.errors import ShardwrightError
from shardwright.formats.deepspeed.files import (
    MAX_RANKS,
    Shards,
    TagFolder,
    check_name,
    is_shard_name,
    missing_files,
    missing_shards,
    mixed,
    require_ranks,
    role_of,
)
from shardwright.formats.deepspeed.group import optimizer_files
from shardwright.formats.deepspeed.header import any_model_file, header_of
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.optimizer_files import OptimizerFile
from shardwright.formats.deepspeed.reader import read_contents, read_state
from shardwright.formats.deepspeed.shares import is_mine
from shardwright.serialization.inert import as_int, dig
from shardwright.serialization.pickled_tensors import as_number
from shardwright.serialization.torch_reader import Outliner, interpreting
from shardwright.storage.parallel import opening_ahead, prefetch_ends
from shardwright.storage.paths import StoragePath
from shardwright.tensors import BF16
from shardwright.text import abbreviate, pluralize

_OPTIMIZER_FILE = FileRole(shard=True, optimizer=True)


def validate(folder: StoragePath, depth: Depth, match_by_value: bool) -> ShardReport:
    tag, report = TagFolder.scan(folder), ShardReport()
    if depth >= Depth.TENSORS and tag.plain and tag.groups:
        prefetch_ends(_in_order_of_use(tag.groups[0]))
    model = any_model_file(tag)
    report.header = header_of(model) if model else None
    report.weights_apart = model is not None and not tag.stage_3
    try:
        if depth >= Depth.TENSORS:
            report.state = read_state(folder, match_by_value=match_by_value, opened=model)
            report.faults += report.state.defects
        elif depth == Depth.LISTING or model is None:
            _require_listing(tag, model)
    except ShardwrightError as error:
        report.faults.append(error)
    ranks = min(max(model.world_size, 0), MAX_RANKS) if model else _partition_count(tag)
    stage = 3 if tag.stage_3 else model.configured_stage if model else None
    known = report.state.partitioning if report.state else Partitioning(stage=stage)
    report.partitioning = replace(known, world_size=ranks or None)
    report.processes = ranks * (1 if _interleaved(tag) else max(len(tag.groups), 1))
    if depth == Depth.FILES:
        _check_files(tag, model, ranks, report)
    return report


def _in_order_of_use(shards: Shards) -> Iterator[StoragePath]:
    """The files that reading a group will open."""
    yield from filter(None, [shards.model])
    by_rank = (shards.rank_models, *shards.optimizers.values())
    ranks = sorted(set().union(*by_rank))
    yield from (files[rank] for rank in ranks if is_mine(rank, ranks[-1] + 1) for files in by_rank if rank in files)


def identify(shard: StoragePath) -> Hashable:
    """Each node may write a model file of its own, and those agree only in their step."""
    role = role_of(shard.name)
    if role and role.rank is None and shard.name.startswith("mp_rank"):
        return ModelFile(shard).step
    outline, _ = Outliner(_step).read(shard)
    if sums := tuple(record[1:4] for record in outline.records if record.crc is not None):
        return hashlib.sha256(repr(sums).encode()).digest()
    return shard.size(), crc32(read_tail(shard))


def _require_listing(tag: TagFolder, model: ModelFile | None) -> None:
    """Plain ZeRO's files follow from its world size. Any other layout has to be read."""
    if model is None or not tag.plain or model.state.get("mp_world_size", 1) != 1:
        for defect in read_contents(tag.folder, match_by_value=False, opened=model).defects:
            raise defect
    elif not (model.config("zero_optimization", "mics_shard_size") or 0) > 0:
        shards = tag.groups[0]
        with interpreting(model.path):
            if shards.rank_models:
                require_ranks(shards.rank_models, model.world_size, tag.folder, "model")
            if shards.optimizers or model.state.get("param_shapes"):
                require_ranks(optimizer_files(shards, model), model.world_size, tag.folder, "optimizer")


def _partition_count(tag: TagFolder) -> int:
    """Below stage 3, a node other than the first has optimizer files alone."""
    files = [f for shards in tag.groups.values() for each in shards.optimizers.values() for f in each.values()]
    counts = [facts["world size"] for facts in _fingerprints(files[:4]).values()]
    return next((count for count in counts if isinstance(count, int) and 0 < count <= MAX_RANKS), 0)


def _check_files(tag: TagFolder, model: ModelFile | None, ranks: int, report: ShardReport) -> None:
    bf16 = model is not None and model.precision == BF16
    if stale := _stale_files(tag, ranks, bf16) if ranks else []:
        report.findings.append(_stale_finding(stale, ranks))
    report.reported |= {file.name for file in stale}
    unknown = [entry for entry in tag.folder.iterdir() if is_shard_name(entry.name)]
    files = [file for file in dict.fromkeys([*unknown, *tag.files()]) if file.name not in report.reported]
    step = _optimizer_step(report.state) if report.state else None
    _open_each(files, model, step, report)
    if tag.universal and (absent := _missing_steps(tag.universal)):
        report.faults.append(missing_files(tag.folder, "step file", absent))
    if report.faults and not tag.universal:
        if ranks and not _interleaved(tag):
            report.gaps += _missing_ranks(tag, model, ranks, report)
        for shards in tag.groups.values():
            files = [file for each in shards.optimizers.values() for _, file in sorted(each.items())]
            facts = _fingerprints(file for file in files if file in report.records)
            report.findings += _strangers(facts, model.step if model else None, report.left_without(_OPTIMIZER_FILE))
    if report.state:
        report.doubts += _step_doubts(report.state.header, step)
    report.files_by_rank = _files_by_rank(tag, ranks, set(stale), gaps=bool(report.faults))


def _step(saved: object) -> int | None:
    step = dig(saved, "global_steps")
    return None if step is None else as_int(step)


def _open_each(files: list[StoragePath], model: ModelFile | None, step: int | None, report: ShardReport) -> None:
    steps: dict[StoragePath, dict[str, object]] = {}
    outline_of = opening_ahead(Outliner(_step, model.file if model else None).read, files)
    for path in files:
        try:
            outline, found = outline_of(path)
            check_name(path, outline.saved_as)
            report.records[path] = outline.records
            if found is not None:
                steps[path] = {"step": found}
        except ShardwrightError as error:
            report.reported.add(path.name)
            report.findings.append(from_error(error, path, "", report.left_without(role_of(path.name))))
    report.findings += _strangers(steps, step, "nothing")


def _missing_ranks(tag: TagFolder, model: ModelFile | None, ranks: int, report: ShardReport) -> Iterator[MissingRanks]:
    bf16 = model is not None and model.precision == BF16
    sharded = model is not None and model.state.get("param_shapes") is not None
    for shards in tag.groups.values():
        optimizers = shards.optimizers.get(bf16) or next(iter(shards.optimizers.values()), {})
        kinds = {"optimizer": optimizers} if sharded or optimizers else {}
        for kind, files in (kinds | ({"model": shards.rank_models} if shards.rank_models else {})).items():
            if absent := [rank for rank in range(ranks) if rank not in files]:
                error = missing_shards(tag.folder, kind, absent, ranks, files.values())
                usable = report.state is not None if kind == "model" else report.weights_apart
                example = next((re.sub(r"(?<=pp_rank_)\d+", str(absent[0]), f.name) for f in files.values()), None)
                found = from_error(error, tag.folder, "", "weights" if usable else "nothing")
                yield MissingRanks(found, set(range(ranks)) - set(absent), example)


def _files_by_rank(tag: TagFolder, ranks: int, stale: set[StoragePath], *, gaps: bool) -> dict[str, list[str | None]]:
    """Below stage 3 there is one model file, whatever the number of ranks."""
    found: dict[str, list[str | None]] = {}
    for number, shards in sorted(tag.groups.items()):
        suffix = f", mp rank {number}" if len(tag.groups) > 1 else ""
        optimizers = {r: file for files in shards.optimizers.values() for r, file in files.items() if file not in stale}
        every = range(ranks or max((*optimizers, *shards.rank_models), default=0) + 1)
        if optimizers or gaps:
            found[f"optimizer{suffix}"] = [optimizers[rank].name if rank in optimizers else None for rank in every]
        if shards.rank_models and not tag.universal:
            models = shards.rank_models
            found[f"model{suffix}"] = [models[rank].name if rank in models else None for rank in every]
        elif shards.model or not shards.rank_models:
            found[f"model{suffix}"] = [shards.model.name if shards.model else None]
    return found


def _optimizer_step(state: CheckpointState) -> int | None:
    with contextlib.suppress(ShardwrightError), interpreting(state.folder):  # the pass over the data names the damage
        holders = [each for group in state.optimizer.groups for each in (group.scalars, group.settings)]
        return max((int(step) for each in holders if (step := as_number(each.get("step")))), default=None)
    return None


def _step_doubts(header: Header, taken: int | None) -> Iterator[Finding]:
    step = header.step or 0
    if taken is not None and not step - header.skipped_steps <= taken <= step + 1:  # start-up may take a step
        cause = f"is at step {step}, and the optimizer has taken {pluralize(taken, 'step')}"
        advice = "The files are from different saves, unless the run once resumed without its optimizer state."
        yield finding("step-mismatch", header.file, cause, advice)


def _interleaved(tag: TagFolder) -> bool:
    """Under sequence parallelism, some releases deal one group's ranks out among the "mp" ranks."""
    ranks = [(rank, mp) for mp, shards in tag.groups.items() for files in shards.optimizers.values() for rank in files]
    return any(mp for _, mp in ranks) and all(rank % len(tag.groups) == mp for rank, mp in ranks)


def _missing_steps(universal: StoragePath) -> list[str]:
    """A universal save has a step count for every trained parameter, or for none. DeepSpeed skips what is absent."""
    trained = [folder for folder in universal.iterdir() if (folder / "exp_avg.pt").is_file()]
    absent = [f"{folder.name}/step.pt" for folder in trained if not (folder / "step.pt").is_file()]
    return absent if len(absent) < len(trained) else []


def _stale_files(tag: TagFolder, ranks: int, bf16: bool) -> list[StoragePath]:
    """What an earlier job left under the same tag: higher ranks, and optimizer files in the other precision."""
    stale: list[StoragePath] = []
    for shards in tag.groups.values():
        stale += [file for rank, file in shards.rank_models.items() if rank >= ranks]
        for spelling, files in shards.optimizers.items():
            other = len(shards.optimizers) == 2 and spelling != bf16
            stale += [file for rank, file in files.items() if other or rank >= ranks]
    return stale


def _stale_finding(stale: list[StoragePath], ranks: int) -> Finding:
    cause = (
        "is left over from an earlier job with more ranks or another precision; this save has "
        f"{pluralize(ranks, 'rank')}"
    )
    if stale[1:]:
        cause += f". The same goes for {abbreviate([file.name for file in stale[1:]])}"
    advice = "Shardwright ignores such files, but zero_to_fp32.py fails on them. Move them away."
    words = [str(file) for file in stale]
    fix = f"{shlex.join(['mkdir', '-p', 'stale'])} && {shlex.join(['mv', '--', *words, 'stale'])}"
    return finding("shards-stale", stale[0], cause, advice, fix)


def _fingerprints(files: Iterable[StoragePath]) -> dict[StoragePath, Mapping[str, object]]:
    found: dict[StoragePath, Mapping[str, object]] = {}
    files = list(files)
    opened = opening_ahead(OptimizerFile, files)
    for path in files:
        with contextlib.suppress(ShardwrightError, LookupError, TypeError, ValueError, ArithmeticError):
            found[path] = opened(path).fingerprint()
    return found


def _strangers(
    facts: Mapping[StoragePath, Mapping[str, object]], step: int | None, leaves: GoodFor
) -> Iterator[Finding]:
    """The files that differ from most of the others. In a tie, those at the model's step are taken to be right."""
    votes = Counter(map(repr, facts.values()))
    if len(votes) < 2:
        return
    usual = max(facts, key=lambda path: (votes[repr(facts[path])], step in facts[path].values()))
    for path, here in facts.items():
        if what := next((key for key in facts[usual] if here.get(key) != facts[usual][key]), None):
            yield from_error(mixed(path, what, here.get(what), facts[usual][what], usual), path, "", leaves)
