"""One save from the files of several disks: which copies are good, and whether they are all of one save.

`gather`, `--also` and a job differ only in how they reach a disk. Names here are paths from the folder with `latest`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardwright import formats
from shardwright.checkpoint import conventions
from shardwright.checkpoint import manifest as manifests
from shardwright.checkpoint.auxiliary import own_records
from shardwright.checkpoint.format import Format
from shardwright.checkpoint.manifest import Manifest, ManifestCheck, is_stale
from shardwright.errors import DamagedError, ShardwrightError
from shardwright.runs.saves import Save
from shardwright.storage.paths import StoragePath, UnreachableError
from shardwright.storage.union import UnionPath, in_parallel
from shardwright.storage.walking import walk

_MAX_DEPTH = 4  # a link that leads back up must end somewhere


class DiskReport(NamedTuple):
    """What one disk holds of a save. It is plain data, so that a rank can send it to the others.

    Attributes:
        mismatches: The files that are not as the manifest has them.
        faults: Those that do not open, of the ones that were opened.
        identities: For shards that no manifest vouches for, what tells them from another save's.
    """

    sizes: dict[str, int]
    mismatches: dict[str, ShardwrightError]
    faults: dict[str, ShardwrightError]
    identities: dict[str, Hashable]


class Union(NamedTuple):
    """The best copies of each file.

    Attributes:
        copies: The disks that have one. A file with no good copy is there all the same, for validation to describe.
        passed_over: What is wrong with each copy that gave way to a better one.
    """

    copies: dict[str, list[int]]
    check: ManifestCheck
    passed_over: list[ShardwrightError]


def files_below(folder: StoragePath, prefix: str = "", depth: int = _MAX_DEPTH) -> dict[str, StoragePath]:
    """The files in `folder` and `depth` levels below it, by `prefix` and their path. Of hidden ones, only shards."""

    def inside(entry: StoragePath) -> Iterator[StoragePath] | None:
        if entry.name.startswith(".") and not any(each.role_of(entry.name) for each in formats.FORMATS.values()):
            return iter(())
        return None if entry.is_file() else _listed_on_demand(entry)

    return dict(walk(folder.iterdir(), inside, prefix, depth))


def _listed_on_demand(entry: StoragePath) -> Iterator[StoragePath]:
    """A folder that lies too deep is never listed, and so may be closed to us."""
    if entry.is_dir():
        yield from entry.iterdir()


def read_manifest(folders: Sequence[StoragePath]) -> ManifestCheck:
    """The manifest that any of a save's tag folders has, not yet compared with a file. Raises if two differ."""

    def read(folder: StoragePath) -> ManifestCheck:
        try:
            return ManifestCheck(manifests.read(folder))
        except UnreachableError:
            raise
        except ShardwrightError as error:
            return ManifestCheck(damage=error)

    checks = in_parallel(read, folders)
    found = [(folder, check.manifest) for folder, check in zip(folders, checks, strict=True) if check.manifest]
    for folder, each in found:
        if each.id != (first := found[0][1]).id:
            cause = f"is another save than {found[0][0]}: {each.id[:8]} at step {each.step}, not {first.id[:8]}"
            advice = "Name the folders of one save, or choose one that all nodes have with --tag."
            raise DamagedError(f"{cause} at step {first.step}", file=folder, advice=advice, code="shards-mixed")
    return ManifestCheck(found[0][1]) if found else next((check for check in checks if check.damage), ManifestCheck())


def check_disk(
    files: Mapping[str, StoragePath], tag: str, manifest: Manifest | None, repeated: Collection[str]
) -> DiskReport:
    """Compare one disk's files with the manifest. `repeated` may be on other disks too, and so may need opening."""
    shards = [name for name in files if _is_shard(name, tag)]
    format = formats.detect([name[len(tag) + 1 :] for name in shards])
    wrong = manifests.mismatches(manifest, tag, files, shards) if manifest else {}
    vouched = manifest.entries(tag).keys() - wrong.keys() if manifest else set()
    report = DiskReport({name: file.size() for name, file in files.items()}, wrong, {}, {})

    def examine(name: str) -> None:
        try:
            if format and _is_shard(name, tag):
                report.identities[name] = format.identify(files[name])
            elif conventions.is_loaded(name):
                own_records(files[name])
        except DamagedError as error:
            report.faults[name] = error

    in_parallel(examine, [name for name in files if name in repeated and name not in vouched])
    return report


def unite(tag: str, check: ManifestCheck, disks: Sequence[DiskReport], shown: Callable[[int, str], str]) -> Union:
    """Choose among the copies. `check` is from `read_manifest`, and `shown(disk, name)` names a copy for people."""
    if check.manifest and is_stale(d.mismatches.get(name) for d in disks for name in d.sizes if _is_shard(name, tag)):
        check, disks = ManifestCheck(stale=True), [disk._replace(mismatches={}) for disk in disks]
    holders: dict[str, list[int]] = {}
    for number, disk in enumerate(disks):
        for name in disk.sizes:
            holders.setdefault(name, []).append(number)
    copies, mismatches, passed_over = {}, {}, []
    for name, numbers in holders.items():
        if check.manifest and _is_shard(name, tag) and name[len(tag) + 1 :] not in check.manifest.files:
            continue  # another save's
        # Nothing but its size tells a cut swap file from a whole one.
        by_size = not check.manifest and name.startswith(f"{tag}/") and not _is_shard(name, tag)
        grades = {
            n: (name in disks[n].faults, name in disks[n].mismatches, -disks[n].sizes[name] * by_size) for n in numbers
        }
        top = min(grades.values())
        first, *_ = copies[name] = [n for n in numbers if grades[n] == top]
        for n in (n for n in numbers if grades[n] != top):
            shorter = DamagedError(f"is shorter than {shown(first, name)}", file=shown(n, name), code="file-cut")
            passed_over.append(disks[n].mismatches.get(name) or disks[n].faults.get(name) or shorter)
        if name in disks[first].mismatches:
            mismatches[name] = disks[first].mismatches[name]
        for other in copies[name] if not check.manifest else ():
            if disks[other].identities.get(name) != disks[first].identities.get(name):
                raise _mixed(shown(other, name), shown(first, name))
    return Union(copies, check._replace(mismatches=mismatches), passed_over)


def _is_shard(name: str, tag: str) -> bool:
    return name.startswith(f"{tag}/") and formats.is_shard(name[len(tag) + 1 :])


class UnitedSave(NamedTuple):
    """A union of folders that this process can read: as one save, and as each file's best copies.

    Attributes:
        prefix: What the names of the files in the save's own folder start with.
        alike: The copies of a shard have the same bytes. Without a manifest, each node's model file may not.
    """

    save: Save
    copies: dict[str, list[StoragePath]]
    passed_over: list[ShardwrightError]
    prefix: str = ""
    alike: bool = True


def unite_folders(
    folders: Sequence[StoragePath],
    roots: Sequence[StoragePath],
    list_root: Callable[[StoragePath], dict[str, StoragePath]],
) -> UnitedSave:
    """`folders` are the save's tag folders. `roots` have its auxiliary files, which `list_root` finds."""
    tag, check = folders[0].name, read_manifest(folders)
    listings = in_parallel(lambda folder: files_below(folder, f"{tag}/"), folders) + in_parallel(list_root, roots)
    counts = Counter(name for files in listings for name in files)
    repeated = {name for name, count in counts.items() if count > 1}
    reports = in_parallel(lambda files: check_disk(files, tag, check.manifest, repeated), listings)
    union = unite(tag, check, reports, lambda disk, name: str(listings[disk][name]))
    copies = {name: [listings[disk][name] for disk in disks] for name, disks in union.copies.items()}
    chosen = {name: copies[name][0] if name in copies else None for name in counts}
    inside = {name[len(tag) + 1 :]: file for name, file in chosen.items() if name.startswith(f"{tag}/")}
    root = UnionPath(roots or [folder.parent for folder in folders], chosen)
    save = Save(root, UnionPath(folders, inside), manifest_check=union.check)
    return UnitedSave(save, copies, union.passed_over, f"{tag}/", alike=union.check.manifest is not None)


def unite_whole_folders(folders: Sequence[StoragePath], format: Format) -> UnitedSave:
    """For a format without tags or manifests. Copies of a shard must be alike, but for one that is cut short."""
    copies: dict[str, list[StoragePath]] = {}
    for files in in_parallel(files_below, folders):
        for name, file in files.items():
            copies.setdefault(name, []).append(file)
    passed_over: list[ShardwrightError] = []
    for name, found in copies.items():
        if found[1:] and (((role := format.role_of(name)) and role.shard) or conventions.is_loaded(name)):
            longest = max(found, key=lambda file: file.size())
            copies[name] = [file for file in found if file.size() == longest.size()]
            for file in found:
                if file is not longest and not _starts_with(longest, file):
                    raise _mixed(file, longest)
                if file not in copies[name]:
                    passed_over.append(DamagedError(f"is shorter than {longest}", file=file, code="file-cut"))
    folder = UnionPath(folders, {name: files[0] for name, files in copies.items()})
    return UnitedSave(Save(folder, folder, format, ManifestCheck()), copies, passed_over)


def _starts_with(whole: StoragePath, part: StoragePath) -> bool:
    """By the two ends of `part`. Those of a zip have the checksums of the rest."""
    size = min(part.size(), manifests.TAIL)
    return all(whole.read(at, size) == part.read(at, size) for at in {0, part.size() - size})


def _mixed(file: object, other: object) -> DamagedError:
    advice = "Leave out the disk that has the older one, or delete that save's files from it."
    cause = f"differs from {other}, so two saves are mixed: they are from different saves"
    return DamagedError(cause, file=file, advice=advice, code="shards-mixed")


def united(save: Save) -> Save:
    """A save whose files lie in several folders, with the best copy of each in sight. Any other is unchanged."""
    folders = [layer for layer in save.folder.layers if layer.is_dir()] if save.folder.layers[1:] else []
    if not folders or save.manifest_check or save.unstarted:
        return save
    if not save.format.tagged:
        return unite_whole_folders(folders, save.format).save
    roots = [layer for layer in save.root.layers if layer.is_dir()]
    return unite_folders(folders, roots, lambda root: files_below(root, depth=0)).save
