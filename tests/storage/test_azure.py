"""The real adlfs against Azurite, on loopback. It needs `pip install adlfs` and `npm install --global azurite`."""

import base64
import os
import shutil
import socket
import subprocess
import uuid
from importlib.util import find_spec
from pathlib import Path

import fsspec
import pytest

import shardwright
from shardwright.storage import leases
from shardwright.storage.addresses import target
from shardwright.storage.commit import write_file
from tests.storage.test_uploads import NEW, OLD, winners_of_a_race, write, write_while_another_tries

pytestmark = [
    pytest.mark.wide,
    pytest.mark.skipif(not (find_spec("adlfs") and shutil.which("azurite-blob")), reason="needs adlfs and Azurite"),
]

HOST = "127.0.0.1"
CHECKPOINT = Path(__file__).parents[2] / "examples/tiny-run"
#: Several blocks and a part of one, just one block, and none.
LARGE = NEW | {"a.safetensors": os.urandom(20 << 20), "b.safetensors": os.urandom(8 << 20), "empty": b""}


@pytest.fixture(scope="module")
def account(tmp_path_factory):
    """Its connection string."""
    key = base64.b64encode(os.urandom(32)).decode()
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    flags = ["--silent", "--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry"]
    with subprocess.Popen(
        ["azurite-blob", "--blobHost", HOST, "--blobPort", str(port), *flags],
        cwd=tmp_path_factory.mktemp("azurite"),
        env=os.environ | {"AZURITE_ACCOUNTS": f"tests:{key}"},
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            assert any("listens" in line for line in server.stdout)
            yield f"AccountName=tests;AccountKey={key};BlobEndpoint=http://{HOST}:{port}/tests;"
        finally:
            server.kill()


@pytest.fixture
def url(account, monkeypatch):
    """Of a prefix in a new container."""
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", account)
    monkeypatch.setattr(leases, "RENEW_EVERY", 0.1)
    container = uuid.uuid4().hex
    fsspec.filesystem("az").mkdir(container)
    return f"az://{container}/model"


def contents(url):
    """All that the container holds, by its path from the prefix."""
    fs, prefix = fsspec.url_to_fs(url, skip_instance_cache=True)
    return {path.removeprefix(f"{prefix}/"): fs.cat_file(path) for path in fs.find(prefix.partition("/")[0])}


@pytest.mark.parametrize("new", [NEW, LARGE], ids=["small", "large"])
def test_force_replaces_all_or_nothing(url, new):
    with pytest.raises(ZeroDivisionError):
        write(url, new, lambda: 1 / 0)
    assert contents(url) == {}
    write(url, OLD)
    with pytest.raises(ZeroDivisionError):
        write(url, new, lambda: 1 / 0, force=True)
    assert contents(url) == OLD
    write(url, new, force=True)
    assert contents(url) == new
    write(url, OLD, force=True)
    assert contents(url) == OLD


@pytest.mark.parametrize("call", ["stage_block", "commit_block_list"])
def test_a_link_that_is_lost_during_force_leaves_no_index_over_a_mixture(url, monkeypatch, call):
    from azure.storage.blob.aio import BlobClient

    real = getattr(BlobClient, call)

    async def lossy(blob, *args, **kwargs):
        if blob.blob_name.endswith("b.safetensors"):
            raise ConnectionError("lost")
        return await real(blob, *args, **kwargs)

    write(url, OLD)
    monkeypatch.setattr(BlobClient, call, lossy)
    with pytest.raises(shardwright.ShardwrightError, match="store cannot be used"):
        write(url, NEW, force=True)
    assert contents(url) == (OLD if call == "stage_block" else {})


def test_a_second_writer_is_refused_and_changes_nothing(url):
    write_while_another_tries(url)
    assert contents(url) == OLD


@pytest.mark.parametrize("force", [False, True])
def test_of_writers_that_start_together_one_succeeds(url, force):
    assert winners_of_a_race(url, 1, force=force) == [contents(url)]


def test_a_name_that_begins_another_is_not_replaced_with_it(url):
    write(f"{url}/v10", OLD)
    write(f"{url}/v1", OLD)
    write(f"{url}/v1", NEW, force=True)
    for data in (b"old", b"new"):
        write_file(target(f"{url}/v"), data)
    both = {f"{folder}/{name}": data for folder, files in (("v10", OLD), ("v1", NEW)) for name, data in files.items()}
    assert contents(url) == both | {"v": b"new"}


def test_a_checkpoint_is_written_read_and_exported_there(url, tmp_path):
    shardwright.reshard(CHECKPOINT, f"{url}/save", world_size=1)
    shardwright.export(f"{url}/save", f"{url}/exported")
    shardwright.export(CHECKPOINT, tmp_path / "exported")
    expected = (tmp_path / "exported/model.safetensors").read_bytes()
    assert contents(url)["exported/model.safetensors"] == expected
