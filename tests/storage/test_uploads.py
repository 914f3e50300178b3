"""Replacing an output through a driver that publishes on closing, and two writers to one prefix."""

import threading
import time

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

from shardwright.errors import OutputError
from shardwright.storage import leases
from shardwright.storage.addresses import target
from shardwright.storage.commit import staged

OLD = {"a.safetensors": b"old a", "b.safetensors": b"old b", "model.safetensors.index.json": b"old index"}
NEW = {name: data.replace(b"old", b"new") for name, data in OLD.items()}


class Blob(AbstractBufferedFile):
    """As adlfs: blocks are staged, and the last one publishes them whatever `autocommit` says."""

    def _initiate_upload(self):
        self.blocks = []

    def _upload_chunk(self, final=False):
        self.blocks.append(self.buffer.getvalue())
        if final:
            with MemoryFileSystem._open(self.fs, self.path, "wb") as file:
                file.write(b"".join(self.blocks))


@pytest.fixture
def blobs():
    class Blobs(MemoryFileSystem):
        protocol, store, pseudo_dirs = "blobs", {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("blobs://"))

        def _open(self, path, mode="rb", block_size=None, **options):
            return Blob(self, path, mode, block_size) if block_size else super()._open(path, mode, **options)

    fsspec.register_implementation("blobs", Blobs, clobber=True)
    return lambda: {path.rpartition("/")[2]: file.getvalue() for path, file in Blobs.store.items()}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(leases, "RENEW_EVERY", 0.05)


def send(staging, files):
    for name, data in files.items():
        sink = staging.sink(name)
        sink.open(len(data))
        sink.write(0, memoryview(data))
        sink.close()


def write(url, files, then=lambda: None, **options):
    with staged(target(url), folder=True, **options) as staging:
        send(staging, files)
        then()


def test_a_driver_that_publishes_on_closing_replaces_all_or_nothing(blobs):
    seen = []
    write("blobs://bucket/model", OLD, lambda: seen.extend(blobs()))
    assert "model.safetensors.index.json" not in seen
    with pytest.raises(ZeroDivisionError):
        write("blobs://bucket/model", NEW, lambda: 1 / 0, force=True)
    assert blobs() == OLD
    write("blobs://bucket/model", NEW, force=True)
    assert blobs() == NEW


def write_while_another_tries(url):
    def second():
        with pytest.raises(OutputError, match="another process"):
            write(url, NEW, force=True)

    write(url, OLD, second)


def winners_of_a_race(url, seconds, **options):
    won, start = [], threading.Barrier(2)

    def race(files):
        start.wait()
        try:
            write(url, files, lambda: time.sleep(seconds), **options)
        except OutputError:
            return
        won.append(files)

    threads = [threading.Thread(target=race, args=(files,)) for files in (OLD, NEW)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    return won


def test_a_second_writer_is_refused_and_changes_nothing(bucket):
    write_while_another_tries(f"{bucket.url}/model")
    assert bucket.contents("model") == OLD


def test_of_writers_that_start_together_one_succeeds(bucket):
    assert winners_of_a_race(f"{bucket.url}/model", 0.2) == [bucket.contents("model")]


def test_a_stalled_writer_loses_its_lease_and_leaves_the_next_ones_output_alone(bucket, monkeypatch):
    monkeypatch.setattr(leases, "DEAD_AFTER", 0.1)
    monkeypatch.setattr(leases.Lease, "_renew", lambda self: None)
    with pytest.raises(OutputError, match="another process"):
        write(f"{bucket.url}/model", OLD, lambda: write(f"{bucket.url}/model", NEW, force=True))
    assert bucket.contents("model") == NEW
