"""One rank reads a file on another's disk, with checksums, beside a plain gloo send of the same bytes from memory."""

from benchmarks.resuming import figures_of_job
from benchmarks.support.measure import Settings
from benchmarks.support.report import Target, print_figures

GIB = 2


def run(settings: Settings) -> list[Target]:
    figures = figures_of_job(settings, ["benchmarks.support.peers_job", GIB << 30, settings.repeats])
    print_figures(f"{GIB} GiB over loopback (memory added on one rank)", figures)
    plain, ours = figures.values()
    return [
        Target("speed against a plain gloo send", 100 * plain.seconds / ours.seconds, "%", at_least=70),
        Target("speed", GIB / ours.seconds, " GiB/s"),
        Target("buffers", ours.peak_mib, " MiB", at_most=256),
    ]
