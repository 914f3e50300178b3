"""From files into live tensors, on the CPU and, where there is one, on a GPU."""

import pytest

torch = pytest.importorskip("torch")
deepspeed = pytest.importorskip("deepspeed")

import shardwright  # noqa: E402
from shardwright.backends.load_plan import LoadPlan  # noqa: E402
from shardwright.tensors import (  # noqa: E402
    FP32,
    Tensor,
)
from shardwright.transfer.executor import run  # noqa: E402
from shardwright.transfer.sources import Raw  # noqa: E402
from tests.live.truth import differences  # noqa: E402

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("memory", ["cpu", pytest.param("pinned", marks=gpu), pytest.param("cuda", marks=gpu)])
def test_threads_fill_tensors_of_any_type_and_stride(memory):
    """The last GPU, since a new thread's current one is the first."""
    device = f"cuda:{torch.cuda.device_count() - 1}" if memory == "cuda" else "cpu"
    values = torch.randn(3_000_007, generator=torch.Generator().manual_seed(0))
    saved = Tensor(FP32, tuple(values.shape), Raw(values.numpy().tobytes()))
    kinds = (torch.float32, torch.bfloat16, torch.float32)
    targets = [torch.zeros(1000, 3000, dtype=kind, device=device, pin_memory=memory == "pinned") for kind in kinds]
    targets[2] = targets[2].t()
    filling = LoadPlan()
    for target in targets:
        filling.into(target, saved, 7)
    run(filling.items)
    expected = [values[7:].view(target.shape).to(target.dtype) for target in targets]
    assert differences([target.cpu() for target in targets], expected) == []


def resume_across_layouts():
    """One rank, with an optimizer that keeps its step count on the device. All go on from the first's save."""
    from deepspeed.utils import safe_get_full_fp32_param

    import shardwright.distributed.job as jobs
    from shardwright.cluster.network import connect

    def start(seed, zero):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 9).requires_grad_(False))
        config = {"train_batch_size": 1, "zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}
        optimizer = torch.optim.AdamW(model[0].parameters(), lr=0.1, fused=True)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        shardwright.attach(engine)
        return engine

    def step(engine):
        engine.backward(engine(torch.ones(1, 9, device=engine.device)).square().mean())
        engine.step()
        return safe_get_full_fp32_param(engine.module[0].weight).cpu()

    first = start(0, {"stage": 3})
    step(first)
    first.save_checkpoint("run")
    expected = step(first)
    offload = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": torch.cuda.is_available()}}
    for zero in ({"stage": 3}, {"stage": 1}, offload):
        engine = start(1, zero)
        engine.load_checkpoint("run")
        torch.testing.assert_close(step(engine), expected)
    assert connect(jobs.current(), jobs.current().channel()).size() == 1  # a gloo group beside the job's own


def test_an_engine_resumes_on_its_device(jobs):
    jobs.run(resume_across_layouts, 1)
