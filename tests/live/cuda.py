"""What DeepSpeed, Trainer, Accelerate and Lightning need for a job's ranks to run on one machine's GPUs.

They all take GPU number LOCAL_RANK. Here simulated nodes repeat those numbers, and there may be more ranks than GPUs,
so each is steered to ``own_device()``. No shim touches CUDA when it is applied: the fork server must not.
"""

import os

from tests.live import group

ENVIRONMENT = group.ENVIRONMENT | {
    "DS_ACCELERATOR": "cuda",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking the driver for a GPU would spoil every later fork
    "NCCL_SOCKET_IFNAME": "lo",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # runs are compared bit for bit
}


def own_device():
    import torch

    return torch.device("cuda", int(os.environ["RANK"]) % torch.cuda.device_count())


def backend(world_size):
    """NCCL refuses two ranks on one GPU. gloo takes their tensors through host memory."""
    import torch

    return "nccl" if world_size <= torch.cuda.device_count() else "gloo"


def shim_deepspeed():
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import torch
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator()
    accelerator.device = lambda index=None: torch.device("cuda") if index is None else own_device()
    accelerator.device_name = lambda index=None: str(accelerator.device(index))
    accelerator.set_device = lambda index: torch.cuda.set_device(own_device())


def shim_hugging_face():
    import torch
    from accelerate import DistributedType
    from accelerate.state import PartialState

    def set_device(state):
        state.device = own_device()
        torch.cuda.set_device(state.device)

    PartialState.set_device = set_device
    PartialState._prepare_backend = lambda *args, **kwargs: (_job_backend(), DistributedType.MULTI_GPU)
    PartialState.wait_for_everyone = lambda state: torch.distributed.barrier()  # its own names a GPU


def shim_lightning():
    from lightning.pytorch.strategies import deepspeed as strategy

    strategy._validate_device_index_selection = lambda devices: None
    strategy.DeepSpeedStrategy.teardown = lambda self: None  # it moves the model to the host, and tests read it later


def lightning_devices(count):
    return [own_device()] * count


def join_group(timeout=60):
    import torch

    torch.cuda.set_device(own_device())
    group.join(_job_backend(), timeout, **{"device_id": own_device()} if _job_backend() == "nccl" else {})


def _job_backend():
    return backend(int(os.environ["WORLD_SIZE"]))
