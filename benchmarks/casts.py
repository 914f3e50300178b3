"""An export in 16 bits beside one in fp32, with and without the `fast` extra, and beside release 0.1."""

import tempfile
from pathlib import Path

from benchmarks.support import shape
from benchmarks.support.baseline import RELEASE, command, released
from benchmarks.support.checkpoints import checkpoint
from benchmarks.support.measure import Contender, Settings, compare, identical, measure
from benchmarks.support.report import Target, print_figures

FAST, CORE = "with `fast`", "core alone"
NARROW = ("bf16", "fp16")


def run(settings: Settings) -> list[Target]:
    source = checkpoint(settings.work, settings.stages[-1])
    programs = {
        RELEASE: command(released(settings.work)),
        CORE: command(first="import sys; sys.modules['numkong'] = None"),
        FAST: command(first="import importlib.util as u; assert u.find_spec('numkong')"),
    }
    with tempfile.TemporaryDirectory(dir=settings.work) as name:
        out, kept = Path(name, "out"), Path(name, "kept")

        def export(label: str, dtype: str, to: Path = out) -> Contender:
            return Contender([*programs[label], "export", source, to, "--dtype", dtype], source, to)

        for dtype in NARROW:
            measure(export(CORE, dtype, kept))
            measure(export(FAST, dtype))
            identical(out, kept)
        runs = [(label, dtype) for label in programs for dtype in ("fp32", *NARROW) if (label, dtype) != (FAST, "fp32")]
        figures = compare({f"{dtype}, {label}": export(label, dtype) for label, dtype in runs}, settings.repeats)
    print_figures(f"`export` of {shape.size()} parameters", figures)
    time = {name: figure.seconds for name, figure in figures.items()}
    return [
        Target(
            f"{dtype} time against fp32, {label}", time[f"{dtype}, {label}"] / time[f"fp32, {plain}"], "x", at_most=most
        )
        for label, plain, most in ((RELEASE, RELEASE, None), (CORE, CORE, 1), (FAST, CORE, 1))
        for dtype in NARROW
    ]
