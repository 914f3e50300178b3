"""The manifest's format, and each way in which one is refused."""

import json
import zlib
from dataclasses import asdict, replace

import pytest

from shardwright.checkpoint import manifest
from shardwright.checkpoint.manifest import FileEntry, Manifest
from shardwright.errors import DamagedError, UnsupportedError
from shardwright.storage.paths import LocalPath

NAME = "mp_rank_00_model_states.pt"
ENTRY = FileEntry(3, 0, f"{zlib.crc32(b'abc'):08x}", zlib.crc32(b"abc"))
MANIFEST = Manifest("a" * 32, 7, 2, 1.5, {NAME: ENTRY}, {"é/state.json": ENTRY}, "trainer")


def changed(**changes):
    return json.dumps(json.loads(MANIFEST.encode()) | changes).encode()


def test_it_reads_back_and_ignores_unknown_keys():
    assert manifest.decode(changed(later=1), "m") == MANIFEST


def test_a_newer_version_is_not_called_damaged():
    with pytest.raises(UnsupportedError, match="format version 2"):
        manifest.decode(changed(version=2), "m")


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[]",
        b"\xff",
        b"[" * 100_000,
        MANIFEST.encode()[:-20],
        changed(id="x"),
        changed(step=-1),
        changed(step=True),
        changed(chunk=0),
        changed(created=float("nan")),
        changed(files=[]),
        changed(files={"../x": asdict(ENTRY)}),
        changed(beside={"/x": asdict(ENTRY)}),
        changed(files={"x": asdict(replace(ENTRY, rank=2))}),
        changed(files={"x": asdict(replace(ENTRY, size=1 << 40))}),
        changed(files={"x": asdict(replace(ENTRY, crcs="+1234567"))}),
    ],
    ids=lambda data: f"{zlib.crc32(data):x}",
)
def test_a_bad_one_is_refused_by_name(data):
    with pytest.raises(DamagedError, match=r"^m: is not a manifest"):
        manifest.decode(data, "m")


@pytest.mark.parametrize(
    ("data", "code"), [(b"abc", None), (b"ab", "file-cut"), (b"abd", "file-replaced"), (None, "file-missing")]
)
def test_the_quick_check(tmp_path, data, code):
    if data:
        (tmp_path / NAME).write_bytes(data)
    found = manifest.mismatches(MANIFEST, "tag", {f"tag/{NAME}": LocalPath(tmp_path / NAME)}, ())
    assert [error.code for error in found.values()] == [code] * bool(code)
