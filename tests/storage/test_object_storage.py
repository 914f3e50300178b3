"""`s3://`, against a real S3 server process."""

import gc
import json
import random
import signal
import subprocess
import sys
import threading

import pytest
import torch
from safetensors.torch import load, load_file, save

import shardwright
from shardwright.storage import objects, uploads
from shardwright.storage.addresses import locate, target
from shardwright.storage.commit import staged, write_file
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.sources import Raw
from tests import servers
from tests.cases import assert_identical, case
from tests.commands.test_export_failures import flip_a_master
from tests.commands.test_gather import RANK_1, files, scatter

ZERO3 = case("ds0.20-z3-bf16-w3-frozen")


@pytest.fixture
def relay(bucket, monkeypatch):
    relay = servers.Relay(bucket.port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{servers.LOOPBACK}:{relay.port}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(objects, "PAUSES", (0.0,))
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 2)
    yield relay
    relay.close()


@pytest.fixture
def large(tmp_path):
    """A checkpoint whose export takes several parts, and the weights that it holds."""
    root = ZERO3.copy_to(tmp_path / "large")
    model = root / "global_step3/zero_pp_rank_0_mp_rank_00_model_states.pt"
    state = torch.load(model, weights_only=False)
    state["module"]["positions"] = positions = torch.randn(5_000_000)
    torch.save(state, model)
    return root, ZERO3.weights() | {"positions": positions}


def test_export_fetches_little_more_than_the_weights(cli, bucket, relay, large, tmp_path):
    root, weights = large
    shard = torch.load(root / RANK_1, weights_only=False)
    torch.save(shard | {"not wanted": torch.randn(5_000_000)}, root / RANK_1)
    cli("export", bucket.put(root, "a run [1]"), tmp_path / "w.safetensors")
    assert_identical(load_file(tmp_path / "w.safetensors"), weights)
    assert relay.downloaded < 1.1 * sum(tensor.nbytes for tensor in weights.values())


def test_a_command_lists_each_folder_once_and_the_next_one_looks_again(cli, bucket, tmp_path, monkeypatch):
    url, asked = bucket.put(ZERO3.checkpoint, "run"), []
    for name in ("_stat", "_list"):
        ask = getattr(objects.ObjectPath, name)
        monkeypatch.setattr(objects.ObjectPath, name, lambda self, ask=ask: asked.append(self.name) or ask(self))
    cli("export", url, tmp_path / "out")
    assert sorted(asked) == ["global_step3", "run", "run"]
    bucket.fs.rm_file(f"{url}/{RANK_1}")
    assert "rank 1" in cli("export", url, tmp_path / "again", status=1).stderr


def test_outputs_are_the_same_as_on_a_disk(cli, bucket, large, tmp_path):
    for out in ("folder", "one.bin"):
        cli("export", large[0], f"{bucket.url}/x/{out}")
        cli("export", large[0], tmp_path / "x" / out)
    assert bucket.contents("x") == files(tmp_path / "x")
    assert "--force" in cli("export", large[0], f"{bucket.url}/x/folder", status=1).stderr


def test_the_parts_of_one_object_are_sent_at_once(bucket, monkeypatch):
    three_at_once, send = threading.Barrier(3, timeout=30), uploads._Multipart.send
    monkeypatch.setattr(uploads._Multipart, "send", lambda *args: (three_at_once.wait(), send(*args)))
    data = random.Random(0).randbytes(2 * uploads.part_size(0) + 1)
    with staged(target(f"{bucket.url}/a/file"), folder=False) as staging:
        run([CopyItem(Raw(data), staging.sink())])
    gc.collect()  # a driver's file that was dropped would begin an upload of its own
    assert bucket.contents() == {"a/file": data}
    assert not bucket.unfinished_uploads()


def test_force_replaces_all_or_nothing(cli, bucket, tmp_path):
    out = f"{bucket.url}/model"
    cli("export", ZERO3.checkpoint, out, "--max-shard-size", "5KB")
    before = bucket.contents()
    flip_a_master(ZERO3.copy_to(tmp_path / "bad") / RANK_1)
    cli("export", tmp_path / "bad", out, "--force", "--max-shard-size", "5KB", "--dtype", "bf16", status=1)
    cli("export", tmp_path / "bad", f"{bucket.url}/new", "--max-shard-size", "5KB", status=1)
    assert bucket.contents() == before
    cli("export", ZERO3.checkpoint, out, "--force")
    assert sorted(bucket.contents("model")) == ["model.safetensors", "model.safetensors.index.json"]
    assert_identical(load(bucket.contents("model")["model.safetensors"]), ZERO3.weights())
    assert not bucket.unfinished_uploads()


def test_gather_writes_latest_last_and_reads_back(cli, bucket, tmp_path, monkeypatch):
    order, commit = [], uploads._Upload.commit
    monkeypatch.setattr(
        uploads._Upload, "commit", lambda self: (self.committed or order.append(self.path.name), commit(self))
    )
    cli("gather", *scatter(ZERO3.checkpoint, tmp_path, 3), f"{bucket.url}/run")
    assert (order[-1], len(order)) == ("latest", 7)
    cli("gather", f"{bucket.url}/run", tmp_path / "back")
    assert files(tmp_path / "back") == files(ZERO3.checkpoint)
    assert "is a source" in cli("export", f"{bucket.url}/run", f"{bucket.url}/run", "--force", status=1).stderr


@pytest.mark.parametrize("direction", ["down", pytest.param("up", marks=pytest.mark.slow)])
def test_a_link_that_drops_once_is_retried_and_one_that_stays_down_leaves_nothing(
    cli, bucket, relay, large, tmp_path, direction
):
    root, weights = large
    ends = (bucket.put(root, "run"), tmp_path / "out") if direction == "down" else (root, f"{bucket.url}/out")
    relay.cut_after = 12_000_000
    assert json.loads(cli("export", *ends, "--json", status=1).stdout)["error"]["code"] == "store-failed"
    assert not bucket.contents("out")
    assert not list(tmp_path.glob("*out*"))

    relay.cut_after, relay.cuts = relay.downloaded + relay.uploaded + 12_000_000, 1
    cli("export", *ends)
    assert relay.cuts == 0
    written = files(tmp_path / "out") if direction == "down" else bucket.contents("out")
    assert_identical(load(written["model.safetensors"]), weights)


def test_a_small_file_outlives_a_failure_to_replace_it(bucket, monkeypatch):
    write_file(target(f"{bucket.url}/a/latest"), b"tag")
    monkeypatch.setattr("s3fs.S3File.commit", lambda self: 1 / 0)
    with pytest.raises(shardwright.ShardwrightError):
        write_file(target(f"{bucket.url}/a/latest"), b"next")
    assert bucket.contents() == {"a/latest": b"tag"}


def test_a_folder_made_in_the_console_is_empty(cli, bucket):
    bucket.fs.call_s3("put_object", Bucket=bucket.url.removeprefix("s3://"), Key="out/")
    cli("export", ZERO3.checkpoint, f"{bucket.url}/out")
    assert_identical(load(bucket.fs.cat_file(f"{bucket.url}/out/model.safetensors")), ZERO3.weights())


def test_a_listing_of_several_pages(bucket):
    bucket.fs.pipe({f"{bucket.url}/many/{number}": b"" for number in range(7)})
    place, pages = locate(f"{bucket.url}/many"), []

    def three_at_a_time(params, **_):
        pages.append(params.setdefault("MaxKeys", 3))

    place.fs.s3.meta.events.register("before-parameter-build.s3.ListObjectsV2", three_at_a_time)
    assert (len(place.iterdir()), len(pages)) == (7, 3)


@pytest.mark.parametrize("size", [0, 10**9, 80 * 10**9, 5 * 2**40])
def test_parts_stay_within_the_limits_of_s3(size):
    assert 5 << 20 <= uploads.part_size(size) <= 5 << 30
    assert size / uploads.part_size(size) < 10_000


@pytest.mark.parametrize(
    "url", ["s3://id:hun/ter2222@bucket/run", "s3://bucket/run?secret=ter2222", "nosuch://me:ter2222@x/y"]
)
def test_credentials_are_never_printed(cli, bucket, tmp_path, url):
    with pytest.raises(shardwright.ShardwrightError) as caught:
        shardwright.export(url, tmp_path / "out")
    assert "ter2222" not in str(caught.value)
    assert "made-up-secret" not in locate(bucket.url)._describe(OSError("signed with made-up-secret"))


def test_the_other_commands(cli, bucket):
    run, four = bucket.put(ZERO3.checkpoint, "run"), f"{bucket.url}/four"
    cli("reshard", run, four, "--world-size", "4")
    assert "proven by its manifest" in cli("verify", four).stdout
    assert "world size 4" in cli("inspect", four).stdout
    assert cli("latest", four).stdout.startswith(four)
    cli("diff", run, four, "--optimizer")


@pytest.mark.parametrize("checksummed", [False, True])
def test_an_object_that_is_replaced_while_it_is_read(cli, bucket, tmp_path, monkeypatch, checksummed):
    def model(value):
        weights = {"weight": torch.full((3_000_000,), value)}
        torch.save(weights, tmp_path / "model.bin")
        return (tmp_path / "model.bin").read_bytes() if checksummed else save(weights)

    url = f"{bucket.url}/model/{'pytorch_model.bin' if checksummed else 'model.safetensors'}"
    old, new, get = model(1.0), model(2.0), objects.ObjectPath._get
    bucket.fs.pipe_file(url, old)

    def replacing(path, offset, size):
        data = get(path, offset, size)
        if size > 100_000 and offset < 100_000:
            bucket.fs.pipe_file(url, new)
        return data

    monkeypatch.setattr(objects.ObjectPath, "_get", replacing)
    monkeypatch.setenv("SHARDWRIGHT_MEMORY", "1MiB")
    failed = cli("export", f"{bucket.url}/model", tmp_path / "out.safetensors", status=1)
    assert "changed while it was being read" in failed.stderr
    assert not (tmp_path / "out.safetensors").exists()


SILENT_STORE = """
import time
import fsspec
from fsspec.implementations.local import LocalFileSystem
from shardwright.cli import main

def cat_file(self, path, start=None, end=None, answer=LocalFileSystem.cat_file):
    if path.endswith(".pt") and "pp_rank_0" not in path:  # the others are opened in threads
        print("asked", flush=True)
        time.sleep(600)
    return answer(self, path, start, end)

class Silent(LocalFileSystem):
    protocol, cat_file = "silent", cat_file
    _strip_protocol = classmethod(lambda cls, path: path.removeprefix("silent://"))

fsspec.register_implementation("silent", Silent)
main._CLEANING_SECONDS = 1
main.main()
"""


def test_a_signal_ends_a_command_whose_store_has_fallen_silent(tmp_path):
    words = [sys.executable, "-c", SILENT_STORE, "export", f"silent://{ZERO3.checkpoint}", tmp_path / "out"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("asked")
            process.terminate()
            assert process.wait(30) == 128 + signal.SIGTERM
        finally:
            process.kill()
        assert "does not answer" in process.stderr.read()
