"""A file that a later release wrote is left alone, and not taken for damage."""

import json

import pytest

from shardwright import UnsupportedError
from shardwright.checkpoint import manifest
from shardwright.storage.paths import LocalPath

pytest.importorskip("torch")

from shardwright.cluster import stores
from shardwright.runs import commit as publishing


def from_a_later_release(file):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 2}))


def test_the_origin_of_a_mirrored_save(tmp_path):
    (tmp_path / manifest.ORIGIN_NAME).write_bytes(stores.encode_origin(tmp_path / "run"))
    assert stores.read_origin(LocalPath(tmp_path)) == "run"
    from_a_later_release(tmp_path / manifest.ORIGIN_NAME)
    with pytest.raises(UnsupportedError, match="format version 2"):
        stores.read_origin(LocalPath(tmp_path))


def test_the_marker_of_an_interrupted_save(tmp_path):
    staging = tmp_path / "staging"
    staging.mkdir()
    publishing.mark_ready(staging, [], tmp_path)
    [marker] = staging.iterdir()
    from_a_later_release(marker)
    with pytest.raises(UnsupportedError, match="format version 2"):
        publishing.publish_staged(staging, tmp_path / "run", "a" * 32)
    assert sorted(tmp_path.rglob("*")) == [staging, marker]
