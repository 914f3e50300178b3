"""``shardwright export`` beside DeepSpeed's ``zero_to_fp32.py``, and beside ``cp`` of the output."""

import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from safetensors import safe_open

from benchmarks.support.checkpoints import checkpoint
from benchmarks.support.measure import Contender, Figure, Settings, compare, cp, files, measure, remove
from benchmarks.support.report import Pair, Target, print_figures

STOCK, IMPORTS, COPY = "`zero_to_fp32.py`", "`zero_to_fp32.py --help` (its imports)", "`cp` of the fp32 output"
FP32, BF16, FP16 = "`export`", "`export --dtype bf16`", "`export --dtype fp16`"
COLD = ", cold cache"


def run(settings: Settings) -> list[Target]:
    targets = []
    for stage in settings.stages:
        source = checkpoint(settings.work, stage)
        with tempfile.TemporaryDirectory(dir=settings.work) as name:
            out, kept = Path(name, "out"), Path(name, "kept")
            contenders = _contenders(source, out, kept)
            parameters = _check_outputs(contenders, out, kept)
            figures = compare(contenders, settings.repeats)
        size = sum(file.stat().st_size for file in files(source))
        print_figures(f"ZeRO-{stage}, {parameters / 1e6:.0f}M parameters, {size / 2**30:.1f} GiB", figures)
        targets += [replace(target, name=f"ZeRO-{stage}: {target.name}") for target in _targets(figures)]
    return targets


def _contenders(source: Path, out: Path, kept: Path) -> dict[str, Contender]:
    script = [sys.executable, source / "zero_to_fp32.py"]
    export = [sys.executable, "-m", "shardwright", "export", source, out]
    warm = {
        STOCK: Contender([*script, source, out, "--safe_serialization"], source, out),
        IMPORTS: Contender([*script, "--help"]),
        COPY: Contender(cp(kept, out), kept, out),
        FP32: Contender(export, source, out),
        BF16: Contender([*export, "--dtype", "bf16"], source, out),
        FP16: Contender([*export, "--dtype", "fp16"], source, out),
    }
    return warm | {name + COLD: replace(warm[name], cold=True) for name in (STOCK, COPY, FP32)}


def _check_outputs(contenders: Mapping[str, Contender], out: Path, kept: Path) -> int:
    """Each export must equal the stock output as torch casts it. Leaves the fp32 export in ``kept``, for ``cp``."""
    import torch

    measure(contenders[STOCK])
    expected = _load(out.rename(kept))
    for name, dtype in ((BF16, torch.bfloat16), (FP16, torch.float16), (FP32, torch.float32)):
        measure(contenders[name])
        found = _load(out)
        if found.keys() != expected.keys():
            raise RuntimeError(f"{name} and {STOCK} differ in these names: {sorted(found.keys() ^ expected.keys())}")
        for key, tensor in expected.items():
            if not torch.equal(found[key].view(torch.uint8), tensor.to(dtype).view(torch.uint8)):
                raise RuntimeError(f"{name} and {STOCK} differ in {key}")
    remove(kept)
    out.rename(kept)
    return sum(tensor.numel() for tensor in expected.values())


def _load(folder: Path) -> dict:
    tensors = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
    return tensors


def _targets(figures: Mapping[str, Figure]) -> list[Target]:
    time = {name: figure.seconds for name, figure in figures.items()}
    peak = max(figures[name].peak_mib for name in (FP32, BF16, FP16, FP32 + COLD))
    pair = Pair("export", STOCK, time[STOCK], time[FP32])
    return [
        Target(f"speed-up over {STOCK}", time[STOCK] / time[FP32], "x", at_least=8, pair=pair),
        Target("time against `cp`", time[FP32] / time[COPY], "x", at_most=1.25),
        Target("peak memory", peak, " MiB", at_most=128),
        Target("bf16 time against fp32", time[BF16] / time[FP32], "x", at_most=1),
        Target("fp16 time against fp32", time[FP16] / time[FP32], "x", at_most=1),
        Target("imports' share of the stock time", 100 * time[IMPORTS] / time[STOCK], "%"),
        Target("speed-up without the stock imports", (time[STOCK] - time[IMPORTS]) / time[FP32], "x"),
        Target("speed-up, cold cache", time[STOCK + COLD] / time[FP32 + COLD], "x"),
        Target("time against `cp`, cold cache", time[FP32 + COLD] / time[COPY + COLD], "x"),
    ]
