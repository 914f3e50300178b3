"""What DeepSpeed, Trainer, Accelerate and Lightning need to run on CPU, with no compiler.

A script that should follow the choice of device uses ``tests.live.devices`` instead.
"""

import os

from tests.live import group
from tests.live.releases import DEEPSPEED

ENVIRONMENT = group.ENVIRONMENT | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}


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
    if DEEPSPEED < (0, 20):  # ZeRO-3 waits only for the last of several gathers, and gloo may finish it first
        for name in ("all_gather", "all_gather_into_tensor"):
            setattr(deepspeed.comm, name, _finishing(getattr(deepspeed.comm, name)))


def _finishing(gather):
    def finished(*args, **kwargs):
        if handle := gather(*args, **kwargs):
            handle.wait()
        return handle

    return finished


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


def own_device():
    import torch

    return torch.device("cpu")


def backend(world_size):
    return "gloo"


def lightning_devices(count):
    import torch

    return [torch.device("cpu", index) for index in range(count)]  # it needs indices


def join_group(timeout=60):
    group.join("gloo", timeout)
