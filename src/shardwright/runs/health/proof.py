"""Holds a save against its manifest, by sizes and last bytes."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection

from shardwright.errors import DamagedError, ShardwrightError
from shardwright.layouts.files import is_shard_name
from shardwright.runs import manifest as manifests
from shardwright.runs.health.findings import Finding, finding, from_error
from shardwright.runs.manifest import Manifest
from shardwright.runs.saves import Save
from shardwright.storage.places import UnreachableError
from shardwright.text import command

_LOADED_ON_RESUME = re.compile(r"(custom_checkpoint|scheduler|sampler|scaler|dl_state_dict)\w*\.(pkl|bin|pt)")


def check_manifest(save: Save, reported: Collection[str]) -> tuple[Manifest | None, list[Finding]]:
    """The manifest, if there is one that describes this save, and where the files depart from it.

    `reported` names the files that are already known to be damaged or left over.
    """
    file, earlier = save.folder / manifests.NAME, command("latest", save.run)
    drop = shlex.join(["rm", "--", str(file)])
    try:
        manifest = manifests.read(save.folder)
    except UnreachableError:
        raise
    except ShardwrightError as error:
        return None, [finding("manifest-damaged", file, error.cause, error.advice, drop)]
    if manifest is None:
        return None, []
    wrong = manifests.mismatches(manifest, save.folder)
    here = [name for name in manifest.files if is_shard_name(name) and (save.folder / name).is_file()]
    unlisted = [name for name in wrong if name not in manifest.files]
    replaced = all(isinstance(wrong.get(name), DamagedError) for name in here)
    if replaced and any(name not in reported for name in [*here, *unlisted]):
        cause = "describes none of these shards: a save made without Shardwright has replaced them"
        return None, [finding("manifest-stale", file, cause, "It proves nothing now, and can be deleted.", drop)]

    findings = []
    for name, problem in wrong.items():
        if name in reported or (problem.code == "file-missing" and "zero_pp_rank_" in name):
            continue  # missing ranks are reported as ranges
        if problem.code == "file-missing" or not is_shard_name(name) or not isinstance(problem, DamagedError):
            findings.append(from_error(problem, save.folder / name, earlier, "nothing"))
        else:
            cause = "is not the file that the manifest lists: it is from another save, or was altered"
            advice = "Bring together the files of one save, or use an earlier checkpoint."
            findings.append(finding("shards-mixed", save.folder / name, cause, advice, earlier, "nothing"))
    for name, entry in manifest.beside.items():
        place = save.root / name
        if not place.is_file() and _LOADED_ON_RESUME.fullmatch(name):
            cause, advice = "is missing, and a resume loads it", "Copy it from the first node, or use an earlier save."
            findings.append(finding("file-missing", place, cause, advice, earlier, "weights"))
        elif place.is_file() and manifests.mismatch(entry, place):
            findings.append(changed_beside(place, earlier))
    return manifest, findings


def changed_beside(file: object, fix: str) -> Finding:
    advice = "If nobody edited it, copy it again, or use an earlier checkpoint."
    return finding("beside-changed", file, "has changed since it was saved", advice, fix)
