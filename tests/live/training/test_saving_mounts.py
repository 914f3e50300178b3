"""Mounted buckets: they rename files but no folder that has entries, and each node numbers their inodes itself."""

import contextlib
import errno
import os
from pathlib import Path
from unittest import mock

import pytest

from tests.live.recipe import Recipe
from tests.live.runs import build, train
from tests.live.saving import attached, check_manifest, scratch, visible


@contextlib.contextmanager
def bucket(code=errno.EMFILE, before_file=lambda: None):
    from shardwright.storage import disk

    def rename(old, new, real=os.replace, **options):
        if os.path.isdir(old) and os.listdir(old):
            raise OSError(code, os.strerror(code))
        before_file()
        real(old, new, **options)

    with (
        mock.patch.multiple(os, rename=rename, replace=rename),
        mock.patch.object(disk, "exchange", return_value=False),
    ):
        yield


@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_a_framework_saves_rotates_and_resumes(jobs, framework):
    recipe = Recipe(framework, 2, steps=2, save_at=(1, 2), keep=1, automatic_names=framework == "accelerate")

    def run():
        with bucket():
            return train(recipe, before=attached(background=True))

    saved = jobs.run(run, 1)[0]
    assert visible((jobs.folder / recipe.checkpoint(2)).parent) == [Path(recipe.checkpoint(2)).name]
    assert scratch(jobs.folder) == []
    assert jobs.run(train, 1, recipe.but(resume=True, steps=3))[0].start.differences(saved.end) == []


@pytest.mark.parametrize("same_tag", [True, False])
def test_a_publish_that_stops_at_any_file_leaves_a_whole_save(jobs, same_tag):
    def run():
        import shardwright

        run = build(Recipe("engine", 2))
        shardwright.attach(run.engine)
        for allowed in range(20):
            folder, tag, left = f"run{allowed}", "old" if same_tag else "new", iter(range(allowed))

            def count(left=left):
                if next(left, None) is None:
                    raise OSError(errno.EIO, "the link is down")

            run.engine.save_checkpoint(folder, "old")
            Path(folder, "old/mine").touch()
            old = run.truth()
            run.train_step()
            whole = [run.truth(), old]
            with contextlib.suppress(shardwright.ShardwrightError), bucket(before_file=count):
                run.engine.save_checkpoint(folder, tag)
                whole.pop()
            run.train_step()
            with bucket() if allowed % 2 else contextlib.nullcontext():  # the next job may be able to rename folders
                run.engine.load_checkpoint(folder)
            assert any(run.truth().differences(each) == [] for each in whole), allowed
            Path(folder, "old/mine").unlink()
            check_manifest(Path(folder, Path(folder, "latest").read_text()))
            if len(whole) == 1:
                return allowed

    assert jobs.run(run, 1)[0] > 5


def test_a_save_that_cannot_be_published_blocks_no_load(jobs):
    def run():
        import shardwright

        run = build(Recipe("engine", 2))
        shardwright.attach(run.engine)
        run.train_step()
        run.save()
        truth = run.truth()
        run.train_step()
        with bucket(errno.EIO):
            with pytest.raises(shardwright.ShardwrightError):
                run.save()
            run.load("run")
        assert run.truth().differences(truth) == []

    jobs.run(run, 2)


def test_the_final_model_is_written(jobs):
    def run():
        import shardwright

        with bucket():
            shardwright.save_model(build(Recipe("engine", 3, model="gpt2")).engine, "model")

    jobs.run(run, 1)
    assert {"config.json", "model.safetensors"} <= set(visible(jobs.folder / "model"))
    assert scratch(jobs.folder) == []


def test_one_mount_counts_once_and_copies_count_each(tmp_path):
    import shutil

    from shardwright.cluster.assembly import _mark
    from shardwright.storage.paths import LocalPath

    def renumbered(*args, real=os.stat, **options):
        _, (fields, others) = real(*args, **options).__reduce__()
        return os.stat_result((fields[0], fields[1] + 1, *fields[2:]), others)

    file, copy = tmp_path / "shard", tmp_path / "copy"
    file.write_bytes(b"data")
    mark = _mark({"shard": LocalPath(file)})
    with mock.patch.object(os, "stat", renumbered):
        assert _mark({"shard": LocalPath(file)}) == mark
    while not copy.exists() or copy.stat().st_ctime_ns == file.stat().st_ctime_ns:  # within one tick of the clock
        shutil.copy2(file, copy)
    assert _mark({"shard": LocalPath(copy)}) != mark


def test_a_name_that_is_staged_shows_no_part_of_itself():
    from shardwright.runs.commit import name_of_staged, staged_whole

    staging = staged_whole(Path("run/hpc_ckpt_1.ckpt"))
    assert "ckpt" not in staging.name
    assert name_of_staged(staging) == "hpc_ckpt_1.ckpt"
