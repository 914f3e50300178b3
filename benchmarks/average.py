"""``shardwright average`` of a run's five checkpoints, beside reading them, and beside mergekit on their exports."""

import json
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import replace
from pathlib import Path

import shardwright
from benchmarks.support.checkpoints import WORLD_SIZE
from benchmarks.support.measure import Contender, Settings, cat, compare, files, measure, remove
from benchmarks.support.report import Target, print_figures
from tests.live.harness import Jobs

SAVES, MERGEKIT_VERSION = 5, "0.1.5"
READ, SHARDS = "`cat` of the checkpoints", "`average` of the checkpoints"
READ_MODELS, MODELS, MERGEKIT = "`cat` of their exports", "`average` of their exports", "mergekit on their exports"
COLD = ", cold cache"

_JOB = """
import json, sys
import torch.distributed as dist
from benchmarks.support import job
from tests.live import cpu

cpu.start(frameworks=False, timeout=1200)
job.CONFIG.update(json.loads(sys.argv[2]))
engine = job.make_engine(3)
for _ in range(int(sys.argv[1])):
    job.step(engine)
    engine.save_checkpoint(".")
if dist.get_rank() == 0:
    job.CONFIG.save_pretrained(".")
dist.destroy_process_group()
"""


def run(settings: Settings, **sizes: int) -> list[Target]:
    """``sizes`` replace those in the model's config. Without any, this takes 30 GB of disk while it runs."""
    mergekit = _install_mergekit(settings.work / f"mergekit-{MERGEKIT_VERSION}")
    with tempfile.TemporaryDirectory(dir=settings.work) as name:
        work = Path(name)
        saves, models, out, recipe = work / "run", work / "models", work / "out", work / "linear.yaml"
        (work / "job.py").write_text(_JOB)
        with Jobs(None, saves, work) as jobs:
            jobs.torchrun([work / "job.py", SAVES, json.dumps(sizes)], WORLD_SIZE, timeout=1800).results()
        folders = [models / str(step) for step in range(1, SAVES + 1)]
        for folder in folders:
            parameters = shardwright.export(saves / f"global_step{folder.name}", folder).parameters
        sources = [{"model": str(folder), "parameters": {"weight": 1}} for folder in folders]
        recipe.write_text(json.dumps({"merge_method": "linear", "dtype": "float32", "models": sources}))
        average = [sys.executable, "-m", "shardwright", "average"]
        warm = {
            READ: Contender(cat(saves), saves),
            SHARDS: Contender([*average, saves, out, "--last", str(SAVES)], saves, out),
            READ_MODELS: Contender(cat(models), models),
            MODELS: Contender([*average, *folders, out], models, out),
            MERGEKIT: Contender([mergekit, recipe, out, "--no-copy-tokenizer", "--quiet"], models, out),
        }
        _check_outputs(warm, out, work / "kept")
        figures = compare(
            warm | {name + COLD: replace(each, cold=True) for name, each in warm.items()}, settings.repeats
        )
        size = sum(file.stat().st_size for file in files(saves))
    print_figures(f"{SAVES} ZeRO-3 checkpoints of {parameters / 1e6:.0f}M parameters, {size / 2**30:.1f} GiB", figures)
    time = {name: figure.seconds for name, figure in figures.items()}
    peak = max(figures[name + cache].peak_mib for name in (SHARDS, MODELS) for cache in ("", COLD))
    targets = [Target("peak memory", peak, " MiB", at_most=256)]
    for cache in ("", COLD):
        ours = time[SHARDS + cache]
        targets += [
            Target(f"time against reading the checkpoints{cache}", ours / time[READ + cache], "x", at_most=1.3),
            Target(f"time against reading their weights alone{cache}", ours / time[READ_MODELS + cache], "x"),
            Target(f"speed-up over mergekit, from exports{cache}", time[MERGEKIT + cache] / time[MODELS + cache], "x"),
        ]
    return targets


def _install_mergekit(folder: Path) -> Path:
    """Once, into an environment of its own that takes torch and transformers from this one."""
    program = folder / "bin/mergekit-yaml"
    if not program.exists():
        print(f"Installing mergekit in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
        (next(folder.glob("lib/python*/site-packages")) / "development.pth").write_text(sysconfig.get_path("purelib"))
        pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", f"mergekit=={MERGEKIT_VERSION}"]
        subprocess.run(pip, check=True, stdout=sys.stderr)
    return program


def _check_outputs(contenders: dict[str, Contender], out: Path, kept: Path) -> None:
    """Both averages must be mergekit's, but for the rounding of its sums in fp32."""
    import torch
    from safetensors.torch import load_file

    def load(folder: Path) -> dict[str, torch.Tensor]:
        return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}

    measure(contenders[MERGEKIT])
    expected = load(out.rename(kept))
    for name in (SHARDS, MODELS):
        measure(contenders[name])
        torch.testing.assert_close(load(out), expected, rtol=1e-6, atol=1e-8)
    remove(kept)
