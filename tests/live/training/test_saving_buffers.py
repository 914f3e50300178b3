"""From live tensors to a file that `torch.load` reads, on the CPU and, where there is one, on a GPU."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("deepspeed")

from shardwright.serialization.torch_writer import torch_zip  # noqa: E402
from shardwright.training.saving import (  # noqa: E402
    buffers,
    files,
    memory,
)
from shardwright.training.saving.snapshot import (  # noqa: E402
    TensorBytes,
    take_apart,
)
from tests.live.truth import differences  # noqa: E402

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=gpu)]


def state(device):
    flat = torch.randn(3_000_001, generator=torch.Generator().manual_seed(0)).to(device)
    return {
        "views": [flat[5:20].view(3, 5).t(), flat[7:]],
        "kinds": [flat[:9].to(kind) for kind in (torch.bfloat16, torch.int64, torch.bool, torch.float8_e4m3fn)],
        "odd": [torch.empty(0, 3, device=device), torch.tensor(3.0), torch.nn.Parameter(flat[:2].clone())],
    }


def begin(pool, room=1 << 30):
    pool.reset()
    pool.allow(room)


def written(source, folder):
    files.write({"file": source}, folder, folder, 0, lambda done, total: None)
    return torch.load(files.own_name(folder / "file", 0), map_location="cpu", weights_only=True)


@pytest.mark.parametrize("device", DEVICES)
def test_a_direct_write(tmp_path, device):
    pickled, storages = take_apart(state(device))
    loaded = written(torch_zip(pickled, [TensorBytes(storage) for storage in storages]), tmp_path)
    assert differences(loaded, state("cpu")) == []
    assert len({view.untyped_storage().data_ptr() for view in loaded["views"]}) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("threads", [1, 2], ids=["by the executor", "by torch"])
def test_a_copy_spans_blocks_is_complete_on_return_and_reuses_them(tmp_path, monkeypatch, device, threads):
    monkeypatch.setattr(buffers, "_PIECE", 1 << 18)
    monkeypatch.setattr(buffers, "BLOCK", 1 << 20)
    monkeypatch.setattr(buffers, "PINNED_BLOCK", 1 << 20)
    pool, addresses = buffers.Buffers(), []
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    for evaluating in (True, False):
        pickled, storages = take_apart(state(device))
        begin(pool)
        with torch.inference_mode(evaluating):
            copies = pool.copy(storages)
        for storage in storages:
            storage.zero_()
        addresses.append([block.data_ptr() for block in pool._blocks])
    assert differences(written(torch_zip(pickled, copies), tmp_path), state("cpu")) == []
    assert addresses[0] == addresses[1]
    assert all(block.is_pinned() for block in pool._blocks) if device == "cuda" else len(addresses[0]) == 12


@gpu
def test_a_copy_waits_for_work_that_is_queued_on_other_streams(tmp_path):
    tensor, pool = torch.zeros(1 << 20, device="cuda"), buffers.Buffers()
    begin(pool)
    pool.copy(take_apart(tensor)[1])  # pinning memory would hide the race
    begin(pool)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        tensor.fill_(1)
    pickled, storages = take_apart(tensor)
    assert written(torch_zip(pickled, pool.copy(storages)), tmp_path).eq(1).all()


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "stat"),
    [
        ("0::/job/step", "job", "max", "current", "active_file 30\ninactive_file 20"),
        ("4:memory:/job/step", "memory/job", "limit_in_bytes", "usage_in_bytes", "total_inactive_file 50"),
    ],
)
def test_a_jobs_memory_limit_counts(tmp_path, line, folder, limit, usage, stat):
    (tmp_path / "cgroup").write_text(f"{line}\n")
    (tmp_path / folder / "step").mkdir(parents=True)
    for name, text in {limit: "1000", usage: "700", "stat": stat}.items():
        (tmp_path / folder / f"memory.{name}").write_text(text)
    (tmp_path / folder / "step" / f"memory.{limit}").write_text("max")
    assert memory.available_memory(tmp_path / "cgroup", tmp_path) == 350


def test_a_nodes_memory_goes_to_the_ranks_that_need_it_and_first_to_what_training_waits_for():
    def shared(*needs):
        needs = [memory.Need(*need) for need in needs]
        return [memory.share_out(needs).of(need) for need in needs]

    assert shared(("a", 100, 70, 10), ("a", 110, 0, 10)) == [85, 15]
    assert shared(("a", 100, 70, 30), ("a", 100, 0, 30), ("b", 100, 0, 30)) == [85, 15, 100]
    assert shared(("a", 10, 20, 30), ("a", 10, 0, 30)) == [10, 0]
