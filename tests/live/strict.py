"""Guards that make a job on CPU as strict as one on GPUs. Each is switched on inside a rank."""

import contextlib
import functools
import inspect
import sys
import threading

import torch
import torch.distributed as dist

_COLLECTIVES = (
    *("all_reduce", "broadcast", "all_gather", "all_gather_into_tensor", "reduce", "reduce_scatter_tensor", "gather"),
    *("scatter", "all_to_all_single", "send", "recv", "isend", "irecv", "barrier", "all_gather_object"),
    *("broadcast_object_list", "gather_object", "monitored_barrier"),
)
_NCCL_TYPES = {torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool}
_NCCL_TYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
#: What stands for the GPU. torch drops the index from a CPU tensor, so those are followed by their storages.
GPU = torch.device("cpu", 0)


class NotOnAGpuError(AssertionError):
    """Shardwright did something that works only on a CPU."""


def _ours(frame):
    return frame.f_globals.get("__name__", "").startswith("shardwright.")


def like_nccl(engine):
    """Fail when our code hands the default group a tensor that NCCL would refuse, or any code uses it from two threads.

    A tensor counts as on the GPU if it is one of the model's, or was made or moved with the engine's device.
    """
    engine.device, on_gpu, thread = GPU, [], threading.current_thread()
    calls = []

    def following(make):
        @functools.wraps(make)
        def wrapper(*args, **kwargs):
            result = make(*args, **kwargs)
            if _ours(sys._getframe(1)) and any(
                isinstance(a, torch.device) and a == GPU for a in (*args, *kwargs.values())
            ):
                on_gpu.append(result)
            return result

        return wrapper

    def check(name, tensor):
        places = {each.untyped_storage().data_ptr() for each in (*on_gpu, *engine.module.parameters())}
        if tensor.untyped_storage().data_ptr() not in places:
            raise NotOnAGpuError(f"{name} was given a tensor in host memory")
        if not tensor.is_contiguous() or tensor.dtype not in _NCCL_TYPES:
            raise NotOnAGpuError(f"{name} was given a {tensor.dtype} tensor with strides {tensor.stride()}")

    def guarded(name, collective):
        @functools.wraps(collective)
        def wrapper(*args, **kwargs):
            given = inspect.signature(collective).bind(*args, **kwargs).arguments
            if given.get("group") in (None, dist.group.WORLD) or given["group"].size() == dist.get_world_size():
                if threading.current_thread() is not thread:
                    raise NotOnAGpuError(f"{name} was called from the thread {threading.current_thread().name}")
                if _ours(sys._getframe(1)):
                    calls.append(name)
                    if name == "monitored_barrier":
                        raise NotOnAGpuError("NCCL has no monitored_barrier")
                    for value in given.values():
                        for tensor in filter(torch.is_tensor, value if isinstance(value, list) else [value]):
                            check(name, tensor)
            return collective(*args, **kwargs)

        return wrapper

    for name in ("zeros", "empty", "ones", "full", "tensor"):
        setattr(torch, name, following(getattr(torch, name)))
    torch.Tensor.to = following(torch.Tensor.to)
    for name in _COLLECTIVES:
        setattr(dist, name, guarded(name, getattr(dist, name)))
    return calls


class Stream:
    """A CUDA stream whose work is done only when something waits for it."""

    current = None

    def __init__(self, device=None):
        self.queued = []

    def synchronize(self):
        for work in self.queued:
            work()
        self.queued.clear()


class DeviceTensor(torch.Tensor):
    """A CPU tensor that says it is on a GPU. A non-blocking copy from it waits in the current stream."""

    copies = 0

    @property
    def device(self):
        return torch.device("cuda", 0)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.copy_:
            return super().__torch_function__(function, types, args, kwargs)
        target, source = args[0], args[1].as_subclass(torch.Tensor)
        cls.copies += 1
        if (kwargs or {}).get("non_blocking"):
            (Stream.current or Stream()).queued.append(lambda: target.copy_(source))
            return target
        return target.copy_(source)


def late_copies():
    """Have saves take the engine's storages for a GPU's, so that a missing wait leaves wrong bytes in the files."""
    from shardwright.training.saving import taking

    take_apart = taking.take_apart

    def on_device(value):
        pickled, storages = take_apart(value)
        return pickled, [storage.as_subclass(DeviceTensor) for storage in storages]

    @contextlib.contextmanager
    def using(stream):
        before, Stream.current = Stream.current, stream
        try:
            yield
        finally:
            Stream.current = before

    taking.take_apart, torch.cuda.Stream, torch.cuda.stream = on_device, Stream, using
    torch.cuda.device = contextlib.nullcontext
