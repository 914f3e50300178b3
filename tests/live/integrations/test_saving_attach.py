"""The ways in: `attach` at any time, `shardwright.run`, and what each refuses."""

import subprocess
import sys

import pytest

from tests.live.harness import reserve_port
from tests.live.rank import as_main
from tests.live.recipe import FRAMEWORKS, Recipe
from tests.live.runs import build
from tests.live.saving import check_manifest, scratch
from tests.live.server import environment
from tests.live.training.test_saving import tag_folder

SCRIPT = """
import os, sys
from tests.live.recipe import Recipe
from tests.live.runs import train

assert __name__ == "__main__" and os.path.isabs(__file__)
print(sys.argv)
train(Recipe(sys.argv[2], steps=1, save_at=(1,)))
"""


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_run_attaches_to_an_unchanged_script(jobs, framework):
    (jobs.folder / "train.py").write_text(SCRIPT)
    (jobs.folder / "hooks.py").write_text("def tell(path):\n    print('told of', path.name)\n")
    ours = ["--local_rank=0", "--background", "--after-save", "hooks:tell"]
    outcome = jobs.attempt(as_main, 1, "-m", "shardwright.run", *ours, "train.py", framework, "--timeout", "x")[0]
    assert outcome.status == 0, outcome.describe()
    assert str(["train.py", "--local_rank=0", framework, "--timeout", "x"]) in outcome.stdout
    assert outcome.stdout.count("told of") == 1
    assert "training waited" in outcome.stderr
    assert check_manifest(jobs.folder / tag_folder(Recipe(framework), 1))["framework"] == framework


@pytest.mark.slow
def test_run_under_torchrun_lets_the_script_import_torch_first(jobs):
    script = """
import sys
assert not {"deepspeed", "torch", "numpy"} & sys.modules.keys()
from tests.live import devices
devices.start(frameworks=False)
from tests.live.recipe import Recipe
from tests.live.runs import train
train(Recipe(steps=1, save_at=(1,)))
"""
    (jobs.folder / "train.py").write_text(script)
    jobs.torchrun(["-m", "shardwright.run", "--background", "train.py"], 1).results()
    check_manifest(jobs.folder / "run/global_step1")


def test_the_ranks_that_lightning_starts_are_attached_too(jobs):
    script = (
        "from lightning.pytorch.strategies.launchers import subprocess_script as s; print(s._basic_subprocess_cmd())"
    )
    (jobs.folder / "train.py").write_text(script)
    outcome = jobs.attempt(as_main, 1, "-m", "shardwright.run", "--timeout", "9", "train.py", "--lr", "1")[0]
    command = [sys.executable, "-m", "shardwright.run", "--timeout", "9", str(jobs.folder / "train.py"), "--lr", "1"]
    assert outcome.stdout.strip() == str(command)
    assert "Nothing was attached" in outcome.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "name the script"), (["absent.py"], "no script named absent.py"), (["--backgrond", "x.py"], "--backgrond")],
)
def test_run_refuses_a_wrong_command_line(words, message):
    done = subprocess.run([sys.executable, "-m", "shardwright.run", *words], capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_attach_after_the_engine_is_built_and_twice(jobs, framework):
    def run():
        import shardwright

        run = build(Recipe(framework, 3, steps=1))
        run.train()
        attachment = shardwright.attach(run.target, background=True)
        assert shardwright.attach(run.target) is attachment
        assert shardwright.attach(run.engine) is attachment
        assert attachment.options.background
        run.save("saved")

    jobs.run(run, 1)
    check_manifest(jobs.folder / "saved" / ("checkpoint" if framework == "lightning" else "pytorch_model"))


def test_refusals_say_why_on_every_rank(jobs):
    def run():
        from deepspeed import DeepSpeedEngine
        from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

        import shardwright

        def refusal(call, *args, **kwargs):
            with pytest.raises(shardwright.ShardwrightError) as raised:
                call(*args, **kwargs)
            return str(raised.value)

        run = build(Recipe())
        engine, stock = run.engine, run.engine.checkpoint_engine
        assert "cannot attach to a TinyLM" in refusal(shardwright.attach, run.model)
        assert "replicas is 0" in refusal(shardwright.attach, engine, replicas=0)
        engine.checkpoint_engine = type("OtherWriter", (TorchCheckpointEngine,), {})()
        assert "with OtherWriter" in refusal(shardwright.attach, engine)
        engine.checkpoint_engine, method = stock, DeepSpeedEngine._save_zero_checkpoint
        del DeepSpeedEngine._save_zero_checkpoint
        assert "has no DeepSpeedEngine._save_zero_checkpoint" in refusal(shardwright.attach, engine)
        DeepSpeedEngine._save_zero_checkpoint = method

        shardwright.attach(engine)
        save = engine.save_checkpoint
        assert "rank 1 with 'tag1'" in refusal(save, "run", f"tag{run.rank}")
        assert "on rank 0" in refusal(save, "run", client_state={"call": lambda: 0})
        (jobs_folder / "file").touch()
        assert "cannot be written" in refusal(save, "file/run")
        save("run", "nested/tag é")
        engine.load_checkpoint("run", "nested/tag é")

    jobs_folder = jobs.folder
    jobs.run(run, 2)
    assert scratch(jobs.folder) == []
    check_manifest(jobs.folder / "run/nested/tag é")


def test_a_stock_save_over_ours_does_not_pass_for_ours(jobs):
    from shardwright.checkpoint import manifest
    from shardwright.storage.paths import LocalPath

    def mismatches():
        folder = LocalPath("run/same")
        errors = {name: manifest.mismatch(entry, folder / name) for name, entry in manifest.read(folder).files.items()}
        return {name: error.code for name, error in errors.items() if error}

    def run():
        import shardwright

        run = build(Recipe())
        stock = run.engine.save_checkpoint
        shardwright.attach(run.engine)
        run.train_step()
        run.engine.save_checkpoint("run", "same")
        assert mismatches() == {}
        run.train_step()
        stock("run", "same")
        return mismatches()

    assert len(jobs.run(run, 1)[0]) == 2


def test_an_engine_with_no_optimizer_runs_beside_the_one_that_trains(jobs):
    def run():
        import deepspeed
        import torch

        import shardwright

        run = build(Recipe("engine", 3))
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
        teacher = deepspeed.initialize(model=torch.nn.Linear(2, 2), config=config)[0]
        before = teacher(torch.ones(2)).tolist()
        for engine in (run.engine, teacher):
            shardwright.attach(engine, background=True, save_on_signal=True)
        run.train_step()
        run.save()
        assert teacher(torch.ones(2)).tolist() == before

    jobs.run(run, 2)
    check_manifest(jobs.folder / "run/global_step1")


@pytest.mark.parametrize(
    ("group", "given", "seconds"), [(60, {}, 1800), (7200, {}, 7200), (7200, {"timeout": 1800}, 1800)]
)
def test_the_default_timeout_is_no_shorter_than_the_process_groups(jobs, group, given, seconds):
    def run():
        import shardwright
        from shardwright.distributed import job

        run = build(Recipe())
        shardwright.attach(run.engine)
        shardwright.attach(run.engine, **given)
        run.save()
        return {job.current().channel(name).timeout for name in ("main", "save")}

    assert jobs.run(run, 1, group_timeout=group) == [{seconds}]


LAUNCHER = """
import subprocess, sys
torchrun = f"{sys.executable} -m torch.distributed.run --master-addr 127.0.0.1 --master-port {sys.argv[1]} ../train.py"
sys.exit(subprocess.run(torchrun, shell=True, cwd="work").returncode)
"""
RANK = """
import os, sitecustomize, sys
assert sitecustomize.THEIRS and "shardwright" not in sys.modules
from tests.live import devices
devices.start(frameworks=False)
from tests.live.recipe import Recipe
from tests.live.runs import train
train(Recipe(steps=1, save_at=(1,)))
assert "startup" not in os.environ["PYTHONPATH"]
"""


def test_the_ranks_that_a_launcher_starts_are_attached_with_its_options(jobs):
    files = {"launch.py": LAUNCHER, "train.py": RANK, "site/sitecustomize.py": "THEIRS = True", "work/x": ""}
    for name, text in (files | {"hooks.py": "def tell(path):\n    print('told of', path.name)\n"}).items():
        (jobs.folder / name).parent.mkdir(exist_ok=True)
        (jobs.folder / name).write_text(text)
    variables = environment()
    variables["PYTHONPATH"] += f":{jobs.folder / 'site'}"
    with reserve_port() as port:
        words = ["--background", "--after-save", "hooks:tell", "--log-dir", "logs", "launch.py", port.getsockname()[1]]
        command = [sys.executable, "-m", "shardwright.run", *map(str, words)]
        done = subprocess.run(command, cwd=jobs.folder, env=variables, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "told of global_step1" in done.stdout
    assert "training waited" in done.stderr
    assert "Nothing was attached" not in done.stderr
    assert list((jobs.folder / "logs").glob("*.log"))
    check_manifest(jobs.folder / "work/run/global_step1")


@pytest.mark.parametrize(
    "ending",
    [
        "pass",
        "sys.exit(0)",
        "os.system(sys.executable + ' -c pass')",
        "os.execl(sys.executable, sys.executable, '-c', '1')",
    ],
)
def test_a_run_that_attached_nothing_says_so_once(tmp_path, ending):
    (tmp_path / "script.py").write_text(f"import os, sys; {ending}")
    command = [sys.executable, "-m", "shardwright.run", tmp_path / "script.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("Nothing was attached")) == (0, 1)


@pytest.mark.parametrize(
    "launch",
    [
        "subprocess.run(rank, env={**os.environ, 'PYTHONPATH': path})",
        "os.environ['PYTHONPATH'] = path; os.system(shlex.join(rank))",
        "os.execve(rank[0], rank, {'PYTHONPATH': path})",
    ],
)
def test_a_launcher_may_replace_the_environment(tmp_path, launch):
    (tmp_path / "launch.py").write_text(f"""
import os, shlex, subprocess, sys
rank = [sys.executable, "-c", "import sys, sitecustomize as s; print(s._handover > '', 'mine' in str(sys.path))"]
path = os.pathsep.join(["mine", os.path.dirname(sys.modules["shardwright"].__path__[0])])
{launch}
""")
    command = [sys.executable, "-m", "shardwright.run", "launch.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.stdout == "True True\n", done.stderr


@pytest.mark.parametrize("mode", ["Ignore", "Warn", "Fail"])
def test_a_config_says_what_different_tags_mean(jobs, mode):
    def run():
        import deepspeed
        import torch

        import shardwright

        config = {"train_micro_batch_size_per_gpu": 1, "checkpoint": {"tag_validation": mode}}
        engine = deepspeed.initialize(model=torch.nn.Linear(2, 2), config=config)[0]
        shardwright.attach(engine, background=True)
        engine.save_checkpoint("run", "same")
        try:
            return engine.save_checkpoint("run", f"rank{engine.global_rank}")
        except AssertionError:
            return False

    assert jobs.run(run, 2) == [mode != "Fail"] * 2
    assert (jobs.folder / "run/latest").read_text() == ("same" if mode == "Fail" else "rank0")
    check_manifest(jobs.folder / "run/same")
