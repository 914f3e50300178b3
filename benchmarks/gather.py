"""``gather`` beside ``rsync`` from the same two hosts, and the bytes that an export from S3 fetches.

Both servers run on loopback, so client and server share this machine's cores.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks.support.checkpoints import checkpoint
from benchmarks.support.measure import Contender, Settings, compare, files, measure
from benchmarks.support.report import Target, print_figures
from benchmarks.support.synthetic import write_checkpoint
from tests import servers

RSYNC, GATHER = "`rsync -a`, both hosts at once", "`gather`"


def run(settings: Settings) -> list[Target]:
    source = checkpoint(settings.work, 3)
    with tempfile.TemporaryDirectory(dir=settings.work) as name:
        return [_against_rsync(source, Path(name), settings.repeats), _fetched_from_s3(source, Path(name))]


def _against_rsync(source: Path, scratch: Path, repeats: int) -> Target:
    nodes, out, keys = scratch / "nodes", scratch / "out", scratch / "keys"
    for file in files(source):
        link = nodes / ("node1" if "pp_rank_1_" in file.name else "node0") / file.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        os.link(file, link)
    keys.mkdir()
    with servers.ssh_server(keys) as port:
        ssh = servers.ssh_command(scratch, keys, {"*": port})
        hosts = [f"{node.name}:{node}/" for node in sorted(nodes.iterdir())]
        first, second = (shlex.join(["rsync", "-a", "-e", ssh, host, f"{out}/"]) for host in hosts)
        both = f"mkdir {shlex.quote(str(out))} || exit; {first} & {second} && wait $!"
        gather = ["env", f"SHARDWRIGHT_SSH={ssh}", sys.executable, "-m", "shardwright", "gather", *hosts, out]
        contenders = {RSYNC: Contender(["sh", "-c", both], nodes, out), GATHER: Contender(gather, nodes, out)}
        measure(contenders[GATHER])
        for file in files(out):
            subprocess.run(["cmp", file, source / file.relative_to(out)], check=True)
        figures = compare(contenders, repeats)
    print_figures(f"{sum(file.stat().st_size for file in files(source)) / 2**30:.1f} GiB over ssh", figures)
    return Target("time against `rsync`", figures[GATHER].seconds / figures[RSYNC].seconds, "x", at_most=1)


def _fetched_from_s3(source: Path, scratch: Path) -> Target:
    """moto reads a whole object for each ranged request, so this takes a smaller checkpoint and no timing."""
    small = scratch / "small"
    write_checkpoint(small, source, {f"layers.{number}.weight": (1000, 501) for number in range(10)})
    with servers.s3_server(scratch) as port, patch.dict(os.environ, servers.s3_environment(port)):
        url, relay = servers.Bucket(port).put(small, "run"), servers.Relay(port)
        out = scratch / "weights.safetensors"
        command = [sys.executable, "-m", "shardwright", "export", url, out, "--tied", "drop"]
        subprocess.run(command, env=os.environ | servers.s3_environment(relay.port), check=True, capture_output=True)
    return Target("bytes fetched from S3, against the weights", relay.downloaded / out.stat().st_size, "x", at_most=1.1)
