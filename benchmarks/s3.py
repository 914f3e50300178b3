"""An export to and from SeaweedFS, made as slow as the mock store, beside rclone's copy of the same bytes."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.support.measure import Contender, Settings, identical, measure
from benchmarks.support.report import Target
from benchmarks.support.slow_link import slow_link
from benchmarks.support.trial import new_trial
from tests.servers import LOOPBACK, free_port, s3_environment, serving

RCLONE, TUNED = "`rclone copy`", "`rclone copy`, 24 streams of 8 MiB"
_STREAMS = [
    "--multi-thread-streams=24",
    "--multi-thread-chunk-size=8M",
    "--s3-upload-concurrency=24",
    "--s3-chunk-size=8M",
]


def run(settings: Settings) -> list[Target]:
    if not (shutil.which("weed") and shutil.which("rclone")):
        print("Not measured: it needs SeaweedFS's `weed` and `rclone`.\n")
        return []
    with new_trial(settings) as trial, _seaweed(trial.scratch / "weed") as port, slow_link(port) as slow:
        near, far, source, out = _s3_variables(port), _s3_variables(slow), trial.source, trial.out
        copy = ["rclone", "copy", "--ignore-times", "--ignore-checksum", "--s3-disable-checksum"]
        tools = {RCLONE: [*far, *copy], TUNED: [*far, *copy, *_STREAMS]}
        measure(Contender([*near, *copy, source, "store:bench/run"]))
        up = {label: Contender([*tool, trial.kept, "store:bench/copy"], trial.kept) for label, tool in tools.items()}
        for label, program in trial.programs.items():  # ours goes last, so that its upload is the one that is checked
            up[label] = Contender([*far, *program, "export", source, "s3://bench/model", "--force"], source)
        targets = trial.compare("To S3", up)
        measure(Contender([*near, *copy, "store:bench/model", out], writes=out))
        identical(out, trial.kept)
        down = {label: Contender([*tool, "store:bench/model", out], writes=out) for label, tool in tools.items()}
        return targets + trial.compare("From S3", down | trial.exports(far, "s3://bench/run"))


def _s3_variables(port: int) -> list[str]:
    variables = s3_environment(port)
    remote = {"TYPE": "s3", "PROVIDER": "SeaweedFS", "ENDPOINT": variables["AWS_ENDPOINT_URL"]}
    remote |= {key: variables[f"AWS_{key}"] for key in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")}
    variables |= {f"RCLONE_CONFIG_STORE_{key}": value for key, value in remote.items()} | {"RCLONE_CONFIG": os.devnull}
    return ["env", *(f"{name}={value}" for name, value in variables.items())]


@contextlib.contextmanager
def _seaweed(folder: Path) -> Iterator[int]:
    """Yields its S3 port. It listens on loopback alone, and reports to nobody."""
    folder.mkdir()
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    keys = s3_environment(0)
    login = {"accessKey": keys["AWS_ACCESS_KEY_ID"], "secretKey": keys["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "bench", "credentials": [login], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = ports | {"dir": folder, "ip": LOOPBACK, "ip.bind": LOOPBACK, "master.telemetry": "false"}
    options |= {"s3": "true", "s3.config": folder / "s3.json", "s3.port.iceberg": 0, "volume.preStopSeconds": 0}
    options |= {"volume.max": 100, "master.volumeSizeLimitMB": 4096, "master.peers": "none"}
    weed = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    with serving(weed, ports["s3.port"], folder / "log"):
        yield ports["s3.port"]
    shutil.rmtree(folder)
