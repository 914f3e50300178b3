"""Joining the job's process group, on any device."""

import os
import socket
import time
from datetime import timedelta

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # DeepSpeed wraps a few functions in torch.compile
    "HF_HUB_OFFLINE": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def join(backend, timeout, **options):
    """torch starts the group and DeepSpeed adopts it. DeepSpeed would bind even gloo to the GPU of LOCAL_RANK."""
    import deepspeed
    import torch.distributed as dist

    # Only the deepspeed launcher sets these. The CPU accelerator counts devices by the first.
    os.environ.setdefault("LOCAL_SIZE", os.environ["LOCAL_WORLD_SIZE"])
    os.environ.setdefault("CROSS_RANK", os.environ["GROUP_RANK"])
    os.environ.setdefault("CROSS_SIZE", os.environ["GROUP_WORLD_SIZE"])
    if not dist.is_initialized():
        if os.environ["RANK"] != "0":
            _wait_for_store(timeout)
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **options)
    deepspeed.init_distributed(backend)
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
