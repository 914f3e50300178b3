"""What a background save costs training, with a sleep for the device's work, beside a plain copy of the state."""

import statistics

from benchmarks.saving import times_of_job
from benchmarks.support.measure import Settings
from benchmarks.support.report import Target

#: The seconds that the sleep gives a forward and backward pass, and an optimizer step.
PASSES, STEP = 0.9, 0.1
#: Steps before the first save, during which its memory is taken. A virtual machine can need seconds for each GB.
AHEAD = 15
FIRST, LATER = "the first background save", "later ones"
AT_ONCE = "all copied during the call, as in release 0.1"
ENOUGH, HALF = "the node has memory for 102% of the state", "for half of it"
DIRECT = "a direct save, as in release 0.1 when any rank's equal part is too small"


def run(settings: Settings) -> list[Target]:
    targets = []
    for stage in settings.stages:
        times = times_of_job(settings, "benchmarks.support.stall_job", stage)
        time = {key: statistics.median(samples) for key, samples in times.items()}
        cell = {key: f"{time[key]:.3f} s ({min(each):.3f} to {max(each):.3f})" for key, each in times.items()}
        title = f"ZeRO-{stage}, {time['bytes'] / 2**30:.1f} GiB, {PASSES + STEP:g} s a step"
        print(f"| {title} | The call | All time lost until durable |\n| --- | --- | --- |")
        print(f"| plain memory copy of the state | {cell['copy']} | |")
        print(f"| DeepSpeed's own save, with nothing copied or written | {cell['floor']} | |")
        print(f"| `attach` and taking the memory, once, before the first save | | {cell['preparing']} |")
        for row in (FIRST, LATER, AT_ONCE, ENOUGH, HALF, DIRECT):
            print(f"| {row} | {cell[f'call: {row}']} | {cell[f'lost: {row}']} |")
        print(flush=True)
        ratios = (
            ("the first call against a plain copy", f"call: {FIRST}", "copy", 0.2 if stage == 3 else None),
            ("later calls against a plain copy", f"call: {LATER}", "copy", 0.2 if stage == 3 else None),
            ("time lost against copying during the call", f"lost: {LATER}", f"lost: {AT_ONCE}", 1),
            ("time lost with half the memory against a direct save", f"lost: {HALF}", f"lost: {DIRECT}", 1),
        )
        targets += [Target(f"ZeRO-{stage}: {name}", time[a] / time[b], "x", at_most=top) for name, a, b, top in ratios]
    return targets
