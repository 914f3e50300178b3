"""``shardwright export`` of an FSDP2 save beside ``merge_fsdp_weights`` and ``cp``, and a long ``.metadata``."""

import pickle
import sys
import tempfile
from pathlib import Path

from benchmarks.support.measure import Contender, Settings, compare, cp, measure, remove
from benchmarks.support.report import Target, print_figures

STOCK, COPY, OURS = "`merge_fsdp_weights`", "`cp` of the output", "`export`"
RANKS, TENSORS = 256, 1000

_SAVE = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import Embedding, Sequential, TransformerEncoderLayer

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
layers = (fully_shard(TransformerEncoderLayer(1024, 16, 4096), mesh=mesh) for _ in range(24))
model = fully_shard(Sequential(Embedding(32000, 1024), *layers), mesh=mesh)
dcp.save({"model": model.state_dict()}, checkpoint_id=sys.argv[1])
dist.barrier()
os._exit(0)  # torch can abort in the interpreter's teardown, while the mesh still holds gloo's threads
"""
_MERGE = "import sys; from accelerate.utils import merge_fsdp_weights; merge_fsdp_weights(*sys.argv[1:])"
_READ = """
import sys
from shardwright.formats.dcp.metadata import read_metadata
from shardwright.storage.paths import LocalPath
read_metadata(LocalPath(sys.argv[1]))
"""


def run(settings: Settings) -> list[Target]:
    settings.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=settings.work) as name:
        return [*_export(Path(name), settings.repeats), *_metadata(Path(name, "large"))]


def _export(work: Path, repeats: int) -> list[Target]:
    source, out, kept = work / "pytorch_model_fsdp_0", work / "out", work / "kept"
    (work / "save.py").write_text(_SAVE)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    measure(Contender([*launch, "--nproc-per-node=2", work / "save.py", source]))
    shardwright = [sys.executable, "-m", "shardwright"]
    contenders = {
        STOCK: Contender([sys.executable, "-c", _MERGE, source, out], source, out),
        COPY: Contender(cp(kept, out), kept, out),
        OURS: Contender([*shardwright, "export", source, out], source, out),
    }
    measure(contenders[STOCK])
    out.rename(kept)
    measure(contenders[OURS])
    measure(Contender([*shardwright, "diff", kept, out]))
    figures = compare(contenders, repeats)
    remove(kept)
    print_figures("FSDP2 on 2 ranks, 335M parameters", figures)
    ours = figures[OURS]
    return [
        Target(f"speed-up over {STOCK}", figures[STOCK].seconds / ours.seconds, "x", at_least=3),
        Target("time against `cp`", ours.seconds / figures[COPY].seconds, "x", at_most=1),
        Target("peak memory", ours.peak_mib, " MiB", at_most=128),
    ]


def _metadata(folder: Path) -> list[Target]:
    """Made of torch's own classes, as a job of that size would pickle it."""
    import torch
    from torch.distributed.checkpoint import metadata as m
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    described, stored, names = {}, {}, [f"__{rank}_0.distcp" for rank in range(RANKS)]
    for number in range(3 * TENSORS):
        key = f"optimizer.state.model.layers.{number // 3}.self_attn.q_proj.weight.exp_avg_{number % 3}"
        boxes = [m.ChunkStorageMetadata(torch.Size([16 * r, 4096]), torch.Size([16, 4096])) for r in range(RANKS)]
        described[key] = m.TensorStorageMetadata(m.TensorProperties(), torch.Size([16 * RANKS, 4096]), boxes)
        for rank in range(RANKS):
            index = m.MetadataIndex(
                key.encode().decode(), torch.Size([16 * rank, 4096]), rank
            )  # each rank sends its own
            stored[index] = _StorageInfo(names[rank], number * 263_721, 263_721)
    folder.mkdir()
    (folder / ".metadata").write_bytes(pickle.dumps(m.Metadata(described, None, stored)))
    figure, size = measure(Contender([sys.executable, "-c", _READ, folder])), (folder / ".metadata").stat().st_size
    job = f"`.metadata` of {RANKS} ranks, {TENSORS:,} tensors and their moments"
    return [
        Target(f"{job}: size", size / 2**20, " MiB"),
        Target(f"{job}: processor time to read", figure.user_seconds, " s"),
        Target(f"{job}: peak memory", figure.peak_mib, " MiB"),
    ]
