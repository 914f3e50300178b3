"""Code that knows nothing of background saves finds them whole, and pays nothing once they are over."""

import builtins
import copy
import glob
import logging.handlers
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from os import listdir
from pathlib import Path

import pytest

from tests.live.recipe import Recipe
from tests.live.runs import build, train
from tests.live.saving import attached, check_manifest, hold_writes, peek, visible

MODEL = "mp_rank_00_model_states.pt"


def in_a_thread(look, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(look, *args).result()


def in_a_fork(look, *args):
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not look(*args)))
    child.start()
    child.join()
    return child.exitcode == 0


def in_a_new_python(code):
    child = multiprocessing.get_context("spawn").Process(target=exec, args=(code,))
    child.start()
    published = peek(lambda: Path("run/latest").read_text())  # the child itself is slower than the save
    child.join()
    return child.exitcode == 0 and published


def archived(tag):
    with tarfile.open("archive.tar", "w") as archive:
        archive.add("run")
        return f"run/{tag}/{MODEL}" in archive.getnames()


def test_each_way_to_look_finds_the_save_whole(jobs):
    def run():
        import torch
        from safetensors.numpy import save_file

        import shardwright

        looks = {
            "listdir": lambda tag: tag in os.listdir("run"),
            "imported by name": lambda tag: in_module["listed"](tag),
            "walk": lambda tag: any(folder.endswith(tag) and MODEL in names for folder, _, names in os.walk(".")),
            "fwalk": lambda tag: any(folder.endswith(tag) and MODEL in names for folder, _, names, _ in os.fwalk(".")),
            "exists": lambda tag: os.path.exists(f"run/{tag}/{MODEL}".encode()),
            "through a link": lambda tag: os.path.isdir(f"link/{tag}"),
            "latest": lambda tag: Path("run/latest").read_text() == tag,
            "glob": lambda tag: f"run/{tag}/{MODEL}" in glob.glob("run/*/*.pt"),
            "rglob": lambda tag: Path("run", tag, MODEL) in Path().rglob("*.pt"),
            "copy": lambda tag: shutil.copy(f"run/{tag}/{MODEL}", "copy.pt"),
            "tarfile": archived,
            "zipfile": lambda tag: zipfile.ZipFile(f"run/{tag}/{MODEL}").testzip() is None,
            "torch.load": lambda tag: torch.load(f"run/{tag}/{MODEL}", weights_only=False)["note"] == tag,
            "torch.save": lambda tag: torch.save(1, f"run/{tag}/mine.pt") is None,
            "write": lambda tag: Path("run", tag, "metric.json").write_text("1"),
            "command": lambda tag: subprocess.run(["test", "-f", f"run/{tag}/{MODEL}"]).returncode == 0,
            "shell": lambda tag: os.system(f"ls run | grep -q {tag}") == 0,
            "in a folder": lambda tag: tag in subprocess.check_output(["ls"], cwd="run", text=True),
            "pattern": lambda tag: tag in subprocess.getoutput("ls -d run/tag*"),
            "folder above": lambda tag: tag in subprocess.getoutput("find ."),
            "redirection": lambda tag: subprocess.getoutput("cat<run/latest") == tag,
            "variable": lambda tag: tag in subprocess.check_output("ls $AT", shell=True, env={"AT": "run"}, text=True),
            "spawn": lambda tag: os.spawnlp(os.P_WAIT, "test", "test", "-d", f"run/{tag}") == 0,
            "disk usage": lambda tag: shutil.disk_usage(f"run/{tag}"),
            "safetensors": lambda tag: save_file({"a": torch.ones(1).numpy()}, f"run/{tag}/a.safetensors") is None,
            "thread": lambda tag: in_a_thread(os.path.isdir, f"run/{tag}"),
            "fork": lambda tag: in_a_fork(os.path.isdir, f"run/{tag}"),
            "older pool": lambda tag: pool.submit(os.path.isdir, f"run/{tag}").result(),
            "a Path for a pool": lambda tag: pool.submit(os.path.isdir, Path("run", tag).absolute()).result(),
            "new Python": lambda tag: in_a_new_python(f"open('run/{tag}/{MODEL}')") == tag,
        }
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        pool.submit(int).result()
        in_module = vars(sys.modules[archived.__module__])
        run, release = build(Recipe("engine", 1)), hold_writes()
        shardwright.attach(run.engine, background=True, after_save=lambda path: in_a_thread(listdir, path))
        os.symlink("run", "link")
        for number, (name, look) in enumerate(looks.items()):
            release.clear()
            run.engine.save_checkpoint("run", f"tag{number}", {"note": f"tag{number}"})
            threading.Timer(0.05, release.set).start()
            assert look(f"tag{number}"), name
            shardwright.wait()

    jobs.run(run, 1)


def listed(tag):
    return tag in listdir("run")


def test_other_files_do_not_wait_and_nothing_is_left_behind(jobs):
    def run():
        from torch.utils.data import DataLoader

        import shardwright

        def functions():
            return [builtins.open, os.stat, os.listdir, shutil.rmtree, subprocess.Popen.__init__, listdir]

        run, release, before, hooks = build(Recipe("engine", 1)), hold_writes(), functions(), []
        sys.addaudithook = hooks.append
        shardwright.attach(run.engine, background=True)
        run.engine.save_checkpoint("run")
        os.makedirs("run/logs", exist_ok=True)
        Path("run/log.txt").write_text("loss")
        os.replace("run/log.txt", "run/logs/log.txt")
        shutil.copytree("run/logs", "elsewhere")
        shutil.rmtree("elsewhere")
        subprocess.run(["true"], check=True)
        assert list(DataLoader(["run", "."], batch_size=2, num_workers=1)) == [["run", "."]]
        assert os.stat in os.supports_dir_fd
        assert copy.deepcopy(pickle.loads(pickle.dumps(os.stat)))("run").st_nlink
        assert type("Holder", (), {"stat": os.stat})().stat("run")
        with pytest.raises(ValueError, match="null"):
            os.stat("run/\0")
        assert peek(visible, "run") == ["logs"]
        release.set()
        shardwright.wait()
        assert list(map(id, functions())) == list(map(id, before))
        assert hooks == []

    jobs.run(run, 1)


def test_a_checkpoint_that_the_save_will_rotate_away_is_not_offered(jobs):
    recipe = Recipe("accelerate", steps=1, save_at=(1,), keep=1, automatic_names=True)

    def run():
        import shardwright

        run = build(recipe)
        shardwright.attach(run.target, background=True)
        run.train()
        shardwright.wait()
        threading.Timer(0.3, hold_writes().set).start()
        run.target.save_state()
        return os.path.exists(f"{recipe.checkpoint(1)}/latest")

    assert jobs.run(run, 1) == [False]


def test_a_failed_save_reaches_the_scripts_handlers_and_its_readers(jobs):
    def run():
        import shardwright
        from shardwright.storage import disk

        run, handler = build(Recipe("engine", 1)), logging.handlers.BufferingHandler(100)
        logging.basicConfig(format="mine: %(message)s", force=True)
        logging.root.addHandler(handler)
        shardwright.attach(run.engine, background=True)
        run.engine.save_checkpoint("run", "old")
        shardwright.wait()
        disk.sync = lambda descriptor: os.fsync(-1 % 2**20)
        run.engine.save_checkpoint("run", "new")
        for stale in (Path("run/latest").read_text, lambda: os.remove(f"run/old/{MODEL}"), shardwright.wait):
            with pytest.raises(shardwright.ShardwrightError, match="cannot be written"):
                stale()
        assert any(record.levelno == logging.ERROR for record in handler.buffer)
        check_manifest("run/old")

    (outcome,) = jobs.attempt(run, 1)
    assert outcome.status == 0, outcome.describe()
    assert [line[:5] for line in outcome.stderr.splitlines() if "The background save" in line] == ["mine:"]


@pytest.mark.parametrize("ending", ["handler", "_exit"])
def test_a_script_that_saves_and_ends_itself_keeps_the_save(jobs, ending):
    def run():
        import shardwright

        def save(*_):
            run.engine.save_checkpoint("run", "last")
            os._exit(7) if ending == "_exit" else os.kill(os.getpid(), signal.SIGKILL)

        run = build(Recipe("engine", 1))
        shardwright.attach(run.engine, background=True)
        threading.Timer(0.5, hold_writes().set).start()
        signal.signal(signal.SIGUSR1, save)
        save() if ending == "_exit" else signal.raise_signal(signal.SIGUSR1)

    assert jobs.attempt(run, 1)[0].status in (7, -signal.SIGKILL)
    check_manifest(jobs.folder / "run/last")


@pytest.mark.parametrize(("torn", "asks"), [(1, "last"), (1, True), (2, "last")])
@pytest.mark.sample(1)
def test_trainer_restarts_after_a_kill_in_a_save(jobs, torn, asks):
    recipe = Recipe("trainer", 2, model="gpt2", steps=3, save_at=(1, 2))

    def killed():
        import shardwright

        def on_step(run):
            if run.step == torn:
                shardwright.wait()
                hold_writes()
            if run.step == torn + 1:
                os.kill(os.getpid(), signal.SIGKILL)

        train(recipe, before=attached(background=True), on_step=on_step)

    def again():
        from transformers.trainer_utils import get_last_checkpoint

        import shardwright

        run, steps, last = build(recipe), [], get_last_checkpoint("run")
        assert last == f"run/checkpoint-{torn}"
        run.on_step = lambda run: steps.append(run.step)
        shardwright.attach(run.target, background=True)
        run.target.train(resume_from_checkpoint=last if asks == "last" else asks)
        return steps

    assert jobs.attempt(killed, 1)[0].status == -signal.SIGKILL
    assert jobs.run(again, 1) == [list(range(torn, 4))]
    check_manifest(jobs.folder / f"run/checkpoint-{torn}/global_step{torn}")
