"""What DeepSpeed, Trainer, Accelerate and Lightning need to run on CPU, with no compiler.

A plain script under ``torchrun`` calls ``start()`` before anything else. The harness does so for its ranks.
"""

import os
import socket
import time
from datetime import timedelta

from tests.live.releases import DEEPSPEED

ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # DeepSpeed wraps a few functions in torch.compile
    "HF_HUB_OFFLINE": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def start(*, frameworks=True, timeout=60):
    """Apply the shims and join the gloo process group. ``frameworks=False`` spares a bare engine their imports."""
    shim_deepspeed()
    if frameworks:
        shim_hugging_face()
        shim_lightning()
    join_group(timeout)


def shim_deepspeed():
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True  # torch's half kernels are slow but correct
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, nothing to compile
    if DEEPSPEED[:2] == (0, 18):  # gloo gathers into views, which autograd refuses for a parameter
        import torch
        from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

        DeepSpeedZeroOptimizer.step = torch.no_grad()(DeepSpeedZeroOptimizer.step)


def shim_hugging_face():
    from accelerate import DistributedType
    from accelerate.state import PartialState
    from transformers import training_args

    # Without a GPU, every rank of Accelerate would believe that it is the only process.
    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_CPU)
    training_args.is_torch_bf16_gpu_available = lambda: True  # use_cpu=True would switch DeepSpeed off


def shim_lightning():
    from lightning.pytorch.accelerators import CPUAccelerator
    from lightning.pytorch.strategies import deepspeed as strategy

    strategy.CUDAAccelerator = CPUAccelerator  # the strategy's own check for a GPU


def join_group(timeout=60):
    import deepspeed
    import torch.distributed as dist

    # Only the deepspeed launcher sets these. The CPU accelerator counts devices by the first.
    os.environ.setdefault("LOCAL_SIZE", os.environ["LOCAL_WORLD_SIZE"])
    os.environ.setdefault("CROSS_RANK", os.environ["GROUP_RANK"])
    os.environ.setdefault("CROSS_SIZE", os.environ["GROUP_WORLD_SIZE"])
    if os.environ["RANK"] != "0":
        _wait_for_store(timeout)
    deepspeed.init_distributed("gloo", timeout=timedelta(seconds=timeout))
    dist.barrier()  # rank 0 hosts the store, so it must not finish while others are still joining


def _wait_for_store(timeout):
    """torch sleeps for up to a second after a refused connection, which would double the cost of a job."""
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(address) == 0:
                return
        time.sleep(0.005)
