"""The device that jobs run on: the CPU, or GPUs with ``SHARDWRIGHT_TEST_DEVICE=cuda``.

Tests make their tensors on the CPU. An engine's inputs are moved to its device, and what a rank returns comes back on
the CPU. A test marked ``on_cpu`` stays there whatever the switch says.

A plain script under ``torchrun`` calls ``start()`` before anything else. The harness does so for its ranks.
"""

import functools
import os

from tests.live import cpu, cuda

SWITCH = "SHARDWRIGHT_TEST_DEVICE"
KINDS = {"cpu": cpu, "cuda": cuda}
KIND = os.environ.get(SWITCH) or "cpu"


def obstacle():
    """Why jobs cannot run on the chosen device, or None."""
    if KIND not in KINDS:
        return f"{SWITCH} is {KIND!r}. Set it to {' or '.join(KINDS)}."
    if KIND == "cuda":
        import torch

        if not torch.cuda.is_available():
            return f"{SWITCH} is cuda, but torch {torch.__version__} finds no GPU. To run on the CPU, set it to cpu."
    return None


def describe(world_size):
    if KIND == "cpu":
        return f"{world_size} ranks on the CPU, over gloo"
    import torch

    gpus = min(world_size, torch.cuda.device_count())
    return f"{world_size} ranks on {gpus} x {torch.cuda.get_device_name()}, over {cuda.backend(world_size)}"


def environment(kind=KIND):
    return KINDS[kind].ENVIRONMENT | {SWITCH: kind}


def start(*, frameworks=True, timeout=60):
    """Apply the shims and join the process group. ``frameworks=False`` spares a bare engine their imports."""
    shim(frameworks=frameworks)
    join_group(timeout)


def shim(*, frameworks=True):
    KINDS[KIND].shim_deepspeed()
    _move_inputs()
    if frameworks:
        KINDS[KIND].shim_hugging_face()
        KINDS[KIND].shim_lightning()


def join_group(timeout=60):
    KINDS[KIND].join_group(timeout)


def own():
    """This rank's device."""
    return KINDS[KIND].own_device()


def synchronize():
    """Wait for the work that is queued on this rank's device."""
    import torch

    torch.get_device_module(KIND).synchronize()


def lightning_placement():
    """Arguments for Lightning's ``DeepSpeedStrategy``. They override the Trainer's ``devices``."""
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    return {
        "parallel_devices": KINDS[KIND].lightning_devices(int(os.environ["LOCAL_WORLD_SIZE"])),
        "cluster_environment": TorchElasticEnvironment(),
        "process_group_backend": KINDS[KIND].backend(int(os.environ["WORLD_SIZE"])),
    }


def _move_inputs():
    import torch
    from deepspeed import DeepSpeedEngine

    forward = DeepSpeedEngine.forward

    @functools.wraps(forward)
    def on_device(engine, *args, **kwargs):
        def moved(value):
            return value.to(own()) if torch.is_tensor(value) else value

        return forward(engine, *map(moved, args), **{name: moved(value) for name, value in kwargs.items()})

    DeepSpeedEngine.forward = on_device
