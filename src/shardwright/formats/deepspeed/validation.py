"""Whether a tag folder has the files of every rank, and only those, and whether they are of one save."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from shardwright.checkpoint.findings import Finding, GoodFor, finding, from_error
from shardwright.errors import ShardwrightError
from shardwright.formats.deepspeed.files import TagFolder, missing_shards, mixed
from shardwright.formats.deepspeed.optimizer_files import OptimizerFile
from shardwright.runs.saves import Save
from shardwright.runs.validation.frameworks import gather_command, siblings
from shardwright.storage.paths import StoragePath
from shardwright.text import abbreviate, command, format_ranks, pluralize


def missing_ranks(save: Save, tag: TagFolder, ranks: int, bf16: bool, sharded: bool) -> Iterator[tuple[str, Finding]]:
    """Each gap, with the kind of file that it is in. `sharded` says that there should be optimizer files."""
    for shards in tag.groups.values():
        optimizers = shards.optimizers.get(bf16) or next(iter(shards.optimizers.values()), {})
        kinds = {"optimizer": optimizers} if sharded or optimizers else {}
        for kind, files in (kinds | ({"model": shards.rank_models} if shards.rank_models else {})).items():
            if absent := [rank for rank in range(ranks) if rank not in files]:
                error = missing_shards(save.folder, kind, absent, ranks, files.values())
                names = [re.sub(r"(?<=pp_rank_)\d+", str(absent[0]), file.name) for file in files.values()][:1]
                found = from_error(error, save.folder, command("latest", save.run), "nothing")
                yield kind, _explained(found, save, names, set(range(ranks)) - set(absent), ranks)


def interleaved(tag: TagFolder) -> bool:
    """Under sequence parallelism, some releases deal one group's ranks out among the "mp" ranks."""
    ranks = [(rank, mp) for mp, shards in tag.groups.items() for files in shards.optimizers.values() for rank in files]
    return any(mp for _, mp in ranks) and all(rank % len(tag.groups) == mp for rank, mp in ranks)


def _explained(found: Finding, save: Save, names: list[str], present: set[int], ranks: int) -> Finding:
    for folder in _nearby(save) if names else ():
        if (folder / names[0]).is_file():
            advice = f"{names[0]} is in {folder}, which seems to be another part of this save. Join the two."
            return replace(found, advice=advice, command=command("gather", save.folder, folder, "OUT"))
    if node := _node_size(present, ranks):
        advice = (
            f"The gap looks like other nodes' disks: ranks {format_ranks(present)} are what "
            f"{pluralize(len(present) // node, 'node')} of {ranks // node} would write with no shared filesystem. "
            "Gather the rest, or name where it is with --also."
        )
        return replace(found, advice=advice, command=gather_command(save))
    advice = "The save was cut short, or files were deleted or never copied. Restore them, or use an earlier save."
    return replace(found, advice=advice)


def _node_size(present: set[int], ranks: int) -> int | None:
    """The most ranks to a node for which every node is either all here or all absent."""
    if len(present) == 1 or (present and present == set(range(len(present))) and ranks == 2 * len(present)):
        return len(present)
    for size in range(min(len(present), 16), 1, -1):
        if ranks % size == 0 and len(present) == size * len({rank // size for rank in present}):
            return size
    return None


def _nearby(save: Save) -> list[StoragePath]:
    """Where else ranks have been known to put this save: a staging folder, or a run folder of their own."""
    inside = save.tag if save.path is save.folder else f"{save.root.name}/{save.tag}"
    found = [save.root.parent / f"tmp-{save.root.name}" / save.tag]
    if save.tag.startswith("global_step"):  # a fixed tag would find the run's other saves
        found += [other / save.tag for other in siblings(save.root)]
    found += [other / inside for other in siblings(save.run)]
    return [folder for folder in found if str(folder) != str(save.folder) and _complements(folder, save.folder)]


def _complements(other: StoragePath, folder: StoragePath) -> bool:
    """A sibling that has all of our optimizer files too is another run, or a copy."""
    if not other.is_dir():
        return False
    try:
        ours = [entry.name for entry in folder.iterdir() if "optim_states" in entry.name]
        return not ours or not all((other / name).is_file() for name in ours)
    except ShardwrightError:
        return False


def missing_steps(universal: StoragePath) -> list[str]:
    """A universal save has a step count for every trained parameter, or for none. DeepSpeed skips what is absent."""
    trained = [folder for folder in universal.iterdir() if (folder / "exp_avg.pt").is_file()]
    absent = [f"{folder.name}/step.pt" for folder in trained if not (folder / "step.pt").is_file()]
    return absent if len(absent) < len(trained) else []


def stale_files(tag: TagFolder, ranks: int, bf16: bool) -> list[StoragePath]:
    """What an earlier job left under the same tag: higher ranks, and optimizer files in the other precision."""
    stale: list[StoragePath] = []
    for shards in tag.groups.values():
        stale += [file for rank, file in shards.rank_models.items() if rank >= ranks]
        for spelling, files in shards.optimizers.items():
            other = len(shards.optimizers) == 2 and spelling != bf16
            stale += [file for rank, file in files.items() if other or rank >= ranks]
    return stale


def stale_finding(stale: list[StoragePath], ranks: int) -> Finding:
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


def fingerprints(files: Iterable[StoragePath]) -> dict[StoragePath, Mapping[str, object]]:
    found: dict[StoragePath, Mapping[str, object]] = {}
    for path in files:
        with contextlib.suppress(ShardwrightError, LookupError, TypeError, ValueError, ArithmeticError):
            found[path] = OptimizerFile(path).fingerprint()
    return found


def strangers(
    facts: Mapping[StoragePath, Mapping[str, object]], step: int | None, fix: str, leaves: GoodFor
) -> Iterator[Finding]:
    """The files that differ from most of the others. In a tie, those at the model's step are taken to be right."""
    votes = Counter(map(repr, facts.values()))
    if len(votes) < 2:
        return
    usual = max(facts, key=lambda path: (votes[repr(facts[path])], step in facts[path].values()))
    for path, here in facts.items():
        if what := next((key for key in facts[usual] if here.get(key) != facts[usual][key]), None):
            yield from_error(mixed(path, what, here.get(what), facts[usual][what], usual), path, fix, leaves)
