"""What the tests of saving share: hooks to run inside a job, and checks of what it left."""

import json
import threading
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHUNK = 8 << 20


def attached(**options):
    """A ``before`` hook for ``train``."""

    def before(target):
        import shardwright

        shardwright.attach(target, **options)

    return before


def hold_writes():
    """Stop the background writer ahead of its first file, until the returned event is set."""
    from shardwright.storage import disk

    release, create = threading.Event(), disk.create

    def held(path, *mode):
        if threading.current_thread() is not threading.main_thread():
            assert release.wait(60)
        return create(path, *mode)

    disk.create = held
    return release


def peek(look, *args):
    """What another process would see now. The script's own look would wait for the pending save."""
    with ThreadPoolExecutor(1, thread_name_prefix="shardwright-test") as pool:
        return pool.submit(look, *args).result()


def scratch(folder):
    return sorted(str(path) for path in Path(folder).rglob("*shardwright-tmp*"))


def visible(folder):
    return sorted(path.name for path in Path(folder).iterdir() if not path.name.startswith("."))


def check_manifest(folder, *, complete=True):
    """Hold a tag folder to its manifest, with nothing but the standard library. Returns the manifest."""
    folder = Path(folder)
    manifest = json.loads((folder / "shardwright.json").read_text())
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert present - {"shardwright.json"} <= manifest["files"].keys()
    listed = {folder / name: entry for name, entry in manifest["files"].items()}
    listed |= {folder.parent / name: entry for name, entry in manifest["beside"].items()}
    for path, entry in listed.items():
        if complete or path.exists():
            data = path.read_bytes()
            crcs = "".join(f"{zlib.crc32(data[at : at + CHUNK]):08x}" for at in range(0, len(data), CHUNK))
            assert (entry["size"], entry["crcs"], entry["tail"]) == (len(data), crcs, zlib.crc32(data[-65536:])), path
            if path.name.endswith("_states.pt"):
                with zipfile.ZipFile(path) as archive:
                    assert archive.testzip() is None
    return manifest
