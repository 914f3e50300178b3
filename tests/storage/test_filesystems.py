"""What NFS, Lustre and FUSE mounts do and a local disk does not, staged one system call at a time."""

import ctypes
import errno
import fcntl
import json
import os
import shutil
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

import shardwright
from shardwright.errors import OutputError
from shardwright.storage import disk, space
from shardwright.storage.paths import LocalPath
from shardwright.storage.renames import staged_locally
from tests import damage
from tests.cases import assert_identical, case, snapshot

ZERO2, TRAINER = case("ds0.20-z2-bf16-w3-frozen"), "ds0.20-z3-bf16-w2-trainer"


@pytest.fixture
def fail(monkeypatch):
    """Makes a call fail, for the paths that end in `on`, so many times. With `after`, its work is done first."""

    def stage(name, code, *, on="", times=float("inf"), after=False, module=os):
        real, left = getattr(module, name), [times]

        def call(first, *args, **options):
            if not str(first).endswith(on) or left[0] <= 0:
                return real(first, *args, **options)
            left[0] -= 1
            if after:
                real(first, *args, **options)
            raise OSError(code, os.strerror(code), str(first))

        monkeypatch.setattr(module, name, call)
        return left

    return stage


def assert_exports(out):
    shardwright.export(ZERO2.checkpoint, out, force=True)
    assert_identical(load_file(out / "model.safetensors"), ZERO2.weights())
    assert list(out.parent.iterdir()) == [out]


def write(staging, name):
    sink = staging.sink(name)
    sink.open(0)
    sink.close()


@pytest.mark.parametrize("code", [errno.EOPNOTSUPP, errno.EINVAL, 524, errno.EPERM])
def test_a_mount_with_nothing_but_write_and_rename(tmp_path, monkeypatch, fail, code):
    def declined(*args):
        ctypes.set_errno(code)
        return -1

    calls = dict.fromkeys(["fallocate", "sync_file_range", "renameat2"], declined)
    monkeypatch.setattr(disk, "_LIBC", SimpleNamespace(**calls))
    for name in ("chmod", "chown", "link", "statvfs"):
        fail(name, code)
    fail("fsync", errno.EINVAL)
    fail("flock", code, module=fcntl)
    assert_exports(tmp_path / "out")
    assert_exports(tmp_path / "out")
    shardwright.gather(ZERO2.checkpoint, tmp_path / "whole")
    assert shardwright.verify(tmp_path / "whole").ok


def test_a_rename_whose_reply_was_lost(tmp_path, fail):
    left = fail("replace", errno.ENOENT, after=True, times=1)
    assert_exports(tmp_path / "out")
    assert left == [0]


def test_a_mounted_bucket_is_refused_before_any_data_moves(cli, tmp_path, monkeypatch, fail):
    fail("rename", errno.ENOSYS)
    monkeypatch.delattr(disk, "create")
    assert "its URL" in cli("export", ZERO2.checkpoint, tmp_path / "out", status=1).stderr
    assert not list(tmp_path.iterdir())


def test_a_quota_that_shows_only_at_close(cli, tmp_path, monkeypatch):
    create, close, written = disk.create, os.close, set()

    def closing(descriptor):
        close(descriptor)
        if descriptor in written:
            written.remove(descriptor)
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(disk, "create", lambda path, mode: written.add(descriptor := create(path, mode)) or descriptor)
    monkeypatch.setattr(os, "close", closing)
    error = json.loads(cli("export", ZERO2.checkpoint, tmp_path / "out", "--json", status=1).stdout)["error"]
    assert (error["code"], list(tmp_path.iterdir())) == ("disk-full", [])


@pytest.mark.parametrize(("kind", "free"), [("nfs4", 0), ("fuse.gcsfuse", 1000)])
def test_free_space_that_cannot_be_believed(tmp_path, monkeypatch, kind, free):
    device, usage = tmp_path.stat().st_dev, shutil.disk_usage(tmp_path)._replace(free=free)
    (tmp_path / "mounts").write_text(f"36 35 {os.major(device)}:{os.minor(device)} / /mnt rw - {kind} store rw\n")
    monkeypatch.setattr(space, "MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert_exports(tmp_path / "new/out")


def test_a_folder_made_for_the_output_keeps_its_mode(tmp_path):
    (tmp_path / "out").mkdir(0o700)
    assert_exports(tmp_path / "out")
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("removed", ["", "first"], ids=["the folder", "a file"])
def test_an_output_that_is_tidied_away_midway_is_not_published(tmp_path, removed):
    def attempt():
        with staged_locally(tmp_path / "out", folder=True) as staging:
            write(staging, "first")
            disk.remove(staging.path / removed)
            write(staging, "more/second")

    with pytest.raises(OutputError, match="another process removed"):
        attempt()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("locks", [True, False], ids=["one node", "two nodes"])
def test_of_two_attempts_at_one_output_only_one_publishes(tmp_path, fail, locks):
    if not locks:
        fail("flock", errno.ENOLCK, module=fcntl)
    first, second = (staged_locally(tmp_path / "out", folder=True, resumable=True) for _ in range(2))
    write(first.__enter__(), "begun")
    if locks:
        with pytest.raises(OutputError, match="being written"):
            second.__enter__()
    else:
        second.__enter__()
        with pytest.raises(OutputError, match="another process removed"):
            first.__exit__(None, None, None)
    (first if locks else second).__exit__(None, None, None)
    assert list(snapshot(tmp_path)) == [tmp_path / "out", tmp_path / "out/begun"]


@pytest.mark.parametrize("call", ["open", "preadv", "stat", "listdir"])
def test_a_stale_handle_is_looked_up_again(tmp_path, fail, call):
    left = fail(call, errno.ESTALE, times=1, on="global_step3" if call == "stat" else "")
    assert_exports(tmp_path / "out")
    assert left == [0]


def test_a_size_does_not_come_from_the_attribute_cache(tmp_path, monkeypatch):
    file = tmp_path / "file"
    file.write_bytes(b"half")
    cached = file.stat()
    file.write_bytes(b"half, then all")
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda path: cached)
        assert LocalPath(file).read_bytes() == b"half, then all"


@pytest.mark.parametrize("name", ["latest", "global_step1"])
def test_what_cannot_be_looked_at_is_not_taken_for_absent(cli, tmp_path, fail, name):
    damage.make_run(tmp_path, damage.STAGES[2], [1, 2])
    (tmp_path / "latest").write_text("global_step1")
    fail("stat", errno.EIO, on=f"/{name}")
    assert f"{name}: cannot be read" in cli("export", tmp_path, tmp_path / "out", status=1).stderr


def test_a_folder_that_cannot_be_listed_may_be_the_newest(cli, tmp_path, fail):
    for name in ("step_3", "step_4", "lost+found"):
        case("ds0.20-z2-bf16-w2-accelerate").copy_to(tmp_path / name)
    fail("listdir", errno.EACCES, on="lost+found")
    assert cli("latest", tmp_path).stdout == f"{tmp_path}/step_4\n"
    fail("listdir", errno.EIO, on="step_4")
    assert "step_4: cannot be read" in cli("latest", tmp_path, status=1).stderr


def test_prune_removes_nothing_that_it_could_not_look_into(cli, tmp_path, monkeypatch, fail):
    made = damage.make_run(tmp_path, TRAINER, [1, 2])
    (made[1] / "notes.txt").write_text("mine")
    (tmp_path / "trainer_state.json").write_text(json.dumps({"best_global_step": 1}))
    before = snapshot(tmp_path)
    fail("open", errno.EIO, on=f"{tmp_path}/trainer_state.json")
    cli("prune", tmp_path, "--keep", 1, "--yes", status=1)
    monkeypatch.undo()
    assert snapshot(tmp_path) == before

    (tmp_path / "trainer_state.json").unlink()
    with pytest.raises(shardwright.ShardwrightError, match="checkpoint-1: cannot be read"):
        shardwright.prune(
            tmp_path, keep=1, confirm=lambda plan: fail("iterdir", errno.EIO, on="-1", module=type(tmp_path))
        )
    assert (made[1] / "notes.txt").exists()


def test_prune_goes_past_a_file_that_is_open_on_another_node(tmp_path, monkeypatch, fail):
    damage.make_run(tmp_path, TRAINER, [1, 2, 4])
    fail("unlink", errno.EBUSY, on="config.json")
    assert len(shardwright.prune(tmp_path, keep=1).changes) == 2
    assert {file.name for file in tmp_path.glob(".*/**/*")} == {"config.json", "generation_config.json"}
    monkeypatch.undo()
    shardwright.prune(tmp_path, keep=1)
    assert os.listdir(tmp_path) == ["checkpoint-4"]
