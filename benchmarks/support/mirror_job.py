"""Times resumes from the mock store. Under torchrun: ``-m benchmarks.support.mirror_job SOURCES MIRROR REPEATS``."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

import benchmarks.support.slow_store  # noqa: F401 (it registers slow://)
from benchmarks.support.job import make_engine
from benchmarks.support.resume_timing import timed
from tests.live import devices


def main(sources: str, mirror: str, repeats: str) -> None:
    devices.start(frameworks=False, timeout=600)
    engine = make_engine(3)
    for name in [name for name in sys.modules if name.partition(".")[0] == "shardwright"]:
        del sys.modules[name]
    sys.path.insert(0, sources)
    import shardwright

    shardwright.attach(engine, mirror=f"slow://{mirror}")
    samples = []
    for _ in range(int(repeats)):
        engine.basic_optimizer.state.clear()  # as in a job that has just started
        engine.global_steps = 0
        samples.append(timed(lambda: engine.load_checkpoint("empty")))
        if engine.global_steps != 1 or Path("empty/latest").exists() or not shardwright.__file__.startswith(sources):
            raise RuntimeError(f"{sources} did not resume from the mirror")
    if dist.get_rank() == 0:
        Path("samples.json").write_text(json.dumps({"resume": samples}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
