"""``shardwright reshard`` beside DeepSpeed's ``ds_to_universal``, and beside ``cp`` of the checkpoint."""

import contextlib
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from benchmarks.support.checkpoints import checkpoint
from benchmarks.support.measure import Contender, Figure, Settings, compare, cp, files, measure, remove
from benchmarks.support.report import Pair, Target, print_figures

STOCK, COPY = "`ds_to_universal`", "`cp -r` of the checkpoint"
SAME, OTHER = "`reshard` to 8 ranks", "`reshard` to 8 ranks and the other stage"
MANY, DCP = "`reshard` to 256 ranks", "`reshard --to dcp`"


def run(settings: Settings) -> list[Target]:
    targets = []
    for stage in settings.stages:
        source = checkpoint(settings.work, stage)
        with tempfile.TemporaryDirectory(dir=settings.work) as name:
            contenders = _contenders(source, Path(name, "out"), stage)
            with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed's reader prints
                _check_output(contenders[OTHER])
            figures = compare(contenders, settings.repeats)
        size = sum(file.stat().st_size for file in files(source))
        print_figures(f"ZeRO-{stage}, 2 ranks, {size / 2**30:.1f} GiB", figures)
        targets += [replace(target, name=f"ZeRO-{stage}: {target.name}") for target in _targets(figures)]
    return targets


def _contenders(source: Path, out: Path, stage: int) -> dict[str, Contender]:
    stock = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    reshard = [sys.executable, "-m", "shardwright", "reshard", source, out]
    commands = {
        STOCK: [*stock, "--input_folder", source / (source / "latest").read_text(), "--output_folder", out / "tag"],
        COPY: cp(source, out),
        SAME: [*reshard, "--world-size", "8"],
        OTHER: [*reshard, "--world-size", "8", "--stage", str(5 - stage)],
        MANY: [*reshard, "--world-size", "256"],
        DCP: [*reshard, "--to", "dcp"],
    }
    return {name: Contender(command, source, out) for name, command in commands.items()}


def _check_output(contender: Contender) -> None:
    """DeepSpeed's own reader must find the source's weights in the result."""
    import torch
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read

    measure(contender)
    old, new = (read(str(folder), lazy_mode=True) for folder in (contender.reads, contender.writes))
    if old.keys() != new.keys() or not all(torch.equal(old[name].contiguous(), new[name].contiguous()) for name in old):
        raise RuntimeError("the resharded checkpoint does not hold the source's weights")
    remove(contender.writes)


def _targets(figures: Mapping[str, Figure]) -> list[Target]:
    time = {name: figure.seconds for name, figure in figures.items()}
    peak = max(figures[name].peak_mib for name in (SAME, OTHER, MANY, DCP))
    pair = Pair("reshard", STOCK, time[STOCK], time[SAME])
    return [
        Target(f"speed-up over {STOCK}", time[STOCK] / time[SAME], "x", at_least=6, pair=pair),
        Target(f"speed-up of `cp -r` over {STOCK}: what the disk allows", time[STOCK] / time[COPY], "x"),
        Target("time against `cp -r`", time[SAME] / time[COPY], "x", at_most=1.3),
        Target("time against `cp -r`, to the other stage", time[OTHER] / time[COPY], "x", at_most=1.3),
        Target("peak memory", peak, " MiB", at_most=256),
        Target("time against `cp -r`, to 256 ranks", time[MANY] / time[COPY], "x"),
        Target("time against `cp -r`, to DCP", time[DCP] / time[COPY], "x"),
    ]
