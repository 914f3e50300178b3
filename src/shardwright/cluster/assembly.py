"""Takes stock of a save's files on every disk, and makes a pool of them if they add up to all of it."""

from __future__ import annotations

import hashlib
import logging
import os
import pickle
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardwright.checkpoint import manifest as manifests
from shardwright.checkpoint.manifest import Manifest
from shardwright.checksums import crc32
from shardwright.cluster.stores import base_of
from shardwright.cluster.union import DiskFiles, DistributedSave
from shardwright.distributed.channel import Channel
from shardwright.distributed.job import Job
from shardwright.errors import DamagedError, ShardwrightError, UnsupportedError
from shardwright.formats.deepspeed.files import TagFolder, is_shard_name, require_ranks
from shardwright.formats.deepspeed.group import optimizer_files
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.reader import read_contents
from shardwright.runs.candidates import Candidate, Location, ResumeRequest
from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.storage.union import in_parallel
from shardwright.text import abbreviate, format_ranks

#: Files beside the shards that no resume reads.
UNUSED = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)|zero_to_\w+\.py|latest")
#: Those that a framework cannot resume without, if it saved them.
NEEDED = re.compile(
    r"trainer_state\.json|(scheduler|sampler|scaler|dl_state_dict|custom_checkpoint)(_\d+)?\.(pt|bin|pkl)"
)

_ADVICE = (
    "Start the job on nodes that hold the rest, or bring the files together with `shardwright gather`. "
    "attach(..., replicas=2) guards against a lost node."
)


class _Stock(NamedTuple):
    """One piece's listing.

    Attributes:
        wrong: The files that its manifest does not describe.
        tails: For each shard that no manifest vouches for, a checksum that tells it from another save's.
        manifest: From the first piece only. It is the same in all, and every rank is sent every listing.
    """

    files: dict[str, int]
    wrong: dict[str, ShardwrightError]
    tails: dict[str, int]
    manifest: Manifest | None


def assemble(
    job: Job, channel: Channel, request: ResumeRequest, candidate: Candidate, mirror: str | None
) -> DistributedSave:
    """Collective. Raises the same DamagedError on every rank if files are missing, cut or from another save."""
    root, tag = request.run / candidate.root, candidate.tag
    what = f"listing {candidate.name}"
    if candidate.empty:
        cause, advice = "holds no DeepSpeed shards: the save never finished", "Use an earlier checkpoint."
        raise DamagedError(cause, file=root / tag, advice=advice, code="shards-missing")
    on_disk = {seen.ranks for seen in candidate.locations if seen.store == "disk"}
    locations = [seen for seen in candidate.locations if seen.store != "kept" or seen.ranks not in on_disk]
    folders = {i: _folders(seen, request, mirror) for i, seen in enumerate(locations) if job.rank in seen.ranks}
    led = [index for index in folders if locations[index].ranks[0] == job.rank]
    listings = channel.together(lambda: {i: _list(*folders[i], tag, bool(candidate.root)) for i in led}, what)

    # Nodes that mount one filesystem list the very same files. Only one of them need check and report those.
    marks = channel.run(lambda: {index: _mark(listings[index]) for index in led}, what)
    same: dict[bytes, list[int]] = {}
    for index, mark in sorted(pair for each in marks for pair in each.items()):
        same.setdefault(mark, []).append(index)
    groups = list(same.values())
    mine = {n: group[0] for n, group in enumerate(groups) if group[0] in led}

    def check() -> dict[int, _Stock]:
        found = {n: _check(folders[i][1], listings[i], tag, alone=len(groups) == 1) for n, i in mine.items()}
        return {n: stock._replace(manifest=None) if n else stock for n, stock in found.items()}

    reports = channel.run(check, what)
    stocks = [stock for _, stock in sorted((pair for each in reports for pair in each.items()), key=lambda x: x[0])]

    manifest = stocks[0].manifest
    shards = [(name, stock) for stock in stocks for name in stock.files if is_shard_name(os.path.basename(name))]
    if manifest and shards and all(name in stock.wrong for name, stock in shards):
        job.say(f"{root / tag} was saved again without Shardwright, so its manifest is out of date and is ignored.")
        manifest, stocks = None, [stock._replace(wrong={}) for stock in stocks]
    pieces, own = [], {}
    for number, (group, stock) in enumerate(zip(groups, stocks, strict=True)):
        ranks = tuple(sorted(rank for index in group for rank in locations[index].ranks))
        bad = {name for name in stock.wrong if name.startswith(f"{tag}/")}
        files = {name: size for name, size in stock.files.items() if name not in bad}
        pieces.append(DiskFiles(ranks, locations[group[0]].store == "mirror", files, stock.wrong.keys() - bad))
        if readable := [index for index in group if index in folders]:
            own[number] = folders[readable[0]]
    union = DistributedSave(job, channel, root, tag, manifest, pieces, own)
    wrong = {name: error for stock in stocks for name, error in stock.wrong.items()}
    if manifest:
        _require_listed(union, manifest, request, wrong)
    else:
        _require_one_save(union, stocks)
        with union.serving():
            channel.together(lambda: _require_ranks(union, request) if job.rank == 0 else None, what)
    _require(union, request.needs)
    return union


def _folders(seen: Location, request: ResumeRequest, mirror: str | None) -> tuple[StoragePath, StoragePath]:
    base = base_of(seen.store, request, mirror)
    root = base / seen.stored[0] if seen.root else base
    return root, root / seen.stored[1]


def _list(root: StoragePath, folder: StoragePath, tag: str, with_root: bool) -> dict[str, StoragePath]:
    def below(place: StoragePath, path: str) -> Iterator[tuple[str, StoragePath]]:
        for entry in place.iterdir():
            if entry.is_dir() and path and not entry.name.startswith("."):
                yield from below(entry, f"{path}{entry.name}/")
            elif entry.is_file() and not entry.name.startswith("."):
                yield path + entry.name, entry

    beside = {name: file for name, file in below(root, "") if not UNUSED.fullmatch(name)} if with_root else {}
    return beside | dict(below(folder, f"{tag}/"))


def _mark(listing: dict[str, StoragePath]) -> bytes:
    def identity(file: StoragePath) -> object:
        if not isinstance(file, LocalPath):
            return str(file)
        status = file.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    return hashlib.sha256(pickle.dumps([(name, identity(file)) for name, file in listing.items()])).digest()


def _check(folder: StoragePath, listing: dict[str, StoragePath], tag: str, *, alone: bool) -> _Stock:
    manifest = manifests.read(folder)
    wrong: dict[str, ShardwrightError] = {}
    if manifest:
        entries = {**manifest.beside, **{f"{tag}/{name}": entry for name, entry in manifest.files.items()}}
        listed = [name for name in listing if name in entries]
        errors = in_parallel(lambda name: manifests.mismatch(entries[name], listing[name]), listed)
        wrong = {name: error for name, error in zip(listed, errors, strict=True) if error}
        for name in listing.keys() - entries.keys():
            if is_shard_name(os.path.basename(name)):
                wrong[name] = DamagedError("is not in the manifest", file=listing[name], code="file-unlisted")
    sizes = {name: file.size() for name, file in listing.items()}
    doubtful = [name for name in (wrong if manifest else listing) if "zero_pp_rank" in name and not alone]
    starts = {name: max(sizes[name] - manifests.TAIL, 0) for name in doubtful}
    tails = {name: crc32(listing[name].read(start, sizes[name] - start)) for name, start in starts.items()}
    return _Stock(sizes, wrong, tails, manifest)


def _require_listed(
    union: DistributedSave, manifest: Manifest, request: ResumeRequest, wrong: dict[str, ShardwrightError]
) -> None:
    absent = {name: entry for name, entry in manifest.files.items() if f"{union.tag}/{name}" not in union.copies}
    if request.weights_only:
        absent = {name: entry for name, entry in absent.items() if "optim_states" not in name}
    for name in absent:
        if error := wrong.get(f"{union.tag}/{name}"):
            raise error
    if absent:
        ranks = {entry.rank for entry in absent.values()}
        whose = f"rank{'s' * (len(ranks) > 1)} {format_ranks(ranks)}"
        cause = f"no node has the files that {whose} saved ({abbreviate(absent, 2)})"
        raise DamagedError(cause, file=union.folder, advice=_ADVICE, code="shards-missing")
    if request.root is not None and not request.weights_only:
        _require(union, filter(NEEDED.fullmatch, manifest.beside))
    for name, error in wrong.items():
        if name not in union.copies or not (name.startswith(f"{union.tag}/") or NEEDED.fullmatch(name)):
            continue
        if name in union.pieces[union.copies[name][0]].edited:
            union.job.say(f"{union.shown(name)} changed after the save.", logging.WARNING)
        else:
            union.job.say(f"Using another copy, which is as it was saved: {error.summary}", logging.WARNING)


def _require_one_save(union: DistributedSave, stocks: list[_Stock]) -> None:
    """Nodes that changed places between two saves under one name have a shard of each, perhaps of the same step."""
    first: dict[str, tuple[int, int]] = {}
    for piece, stock in zip(union.pieces, stocks, strict=True):
        for name, tail in stock.tails.items():
            rank, other = first.setdefault(name, (piece.ranks[0], tail))
            if other != tail:
                raise DamagedError(
                    f"is one file on rank {rank}'s disk and another on rank {piece.ranks[0]}'s, so two saves are mixed",
                    file=union.shown(name),
                    advice="Delete the files of the older save from each node, or use another checkpoint.",
                    code="shards-mixed",
                )


def _require_ranks(union: DistributedSave, request: ResumeRequest) -> None:
    """With no manifest, the model file says how many ranks there were."""
    tag = TagFolder.scan(union.folder)
    firsts = (shards.model or next(iter(shards.rank_models.values()), None) for shards in tag.groups.values())
    if (first := next(filter(None, firsts), None)) is None:
        raise DamagedError("no node has its model file", file=union.folder, advice=_ADVICE, code="shards-missing")
    model = ModelFile(first)
    if not tag.plain or model.state.get("mp_world_size", 1) != 1:
        try:
            defects = read_contents(union.folder, match_by_value=False).defects
        except UnsupportedError:  # DeepSpeed's own loader may still know it
            return
        except DamagedError as error:
            defects = [error]
        for defect in defects if not request.weights_only else ():
            if defect.code == "shards-missing":
                raise defect
    elif not (model.config("zero_optimization", "mics_shard_size") or 0) > 0:
        shards = tag.groups[0]
        if shards.rank_models:
            require_ranks(shards.rank_models, model.world_size, union.folder, "model")
        if not request.weights_only and (shards.optimizers or model.state.get("param_shapes")):
            require_ranks(optimizer_files(shards, model), model.world_size, union.folder, "optimizer")


def _require(union: DistributedSave, names: Iterable[str]) -> None:
    if absent := [name for name in names if name not in union.copies]:
        cause = f"no node has its {abbreviate(absent)}: the save never finished, or files were deleted"
        raise DamagedError(cause, file=union.shown(""), advice="Use an earlier checkpoint.", code="shards-missing")
