"""Thinning where the weights lie in shards that must go too, or in one file with the optimizer's state."""

import contextlib
import shutil
from itertools import count

import pytest
import torch
from safetensors.torch import load_file

from shardwright import DamagedError, export, history, latest, prune, verify
from shardwright.storage import disk
from tests.cases import DATA, assert_identical, each_case, snapshot
from tests.damage import codes, flip_bit
from tests.formats.test_fsdp import TRAINER, VERL, a_run, shards


def assert_thin(case, old, dtype, out):
    assert (shards(old), codes(verify(old))) == ([], ["thinned"])
    assert export(old, out, dtype=dtype, force=True).step == 3
    assert_identical(load_file(out), case.weights(dtype))


def stopped_prunes(start, monkeypatch):
    """Copies of a run whose thinning was killed at each rename and removal in turn, and last one where it was not."""
    for stop_at in count():
        run, calls = shutil.copytree(start, start.with_name(str(stop_at))), count()

        def stopping(call, calls=calls, stop_at=stop_at):
            def wrapper(*args):
                if next(calls) >= stop_at:
                    raise SystemExit
                return call(*args)

            return wrapper

        finished = False
        with monkeypatch.context() as patch, contextlib.suppress(SystemExit):
            for name in ("rename", "remove"):
                patch.setattr(disk, name, stopping(getattr(disk, name)))
            finished = prune(run, keep=1, thin=True, dtype="bf16").done
        yield run
        if finished:
            assert stop_at > 1
            return


@each_case([TRAINER, VERL])
@pytest.mark.sample(1)
def test_it_can_be_stopped_at_any_call_and_run_again(case, tmp_path, monkeypatch):
    old, new = (each.name for each in a_run(case, tmp_path / "start", (3, 6)))
    for run in stopped_prunes(tmp_path / "start", monkeypatch):
        export(run / old, tmp_path / "out.safetensors", dtype="bf16", force=True)
        assert_identical(load_file(tmp_path / "out.safetensors"), case.weights(torch.bfloat16))
        prune(run, keep=1, thin=True, dtype="bf16")
        assert_thin(case, run / old, torch.bfloat16, tmp_path / "out.safetensors")
    assert {each.dtype for each in load_file(run / old / "weights.safetensors").values()} <= {
        torch.bfloat16,
        torch.int64,
    }
    assert (latest(run).path, prune(run, keep=1).changes) == (str(run / new), ())
    assert [(row.step, row.problem) for row in history(run).checkpoints] == [(3, None), (6, None)]
    flip_bit(run / old / "weights.safetensors", (run / old / "weights.safetensors").stat().st_size - 1)
    assert "checksum-mismatch" in codes(verify(run / old))


def test_an_attached_runs_thinning_is_finished_after_a_kill(tmp_path, monkeypatch):
    start = shutil.copytree(DATA / "released-1/trainer", tmp_path / "start")
    expected = load_file(start / "checkpoint-2/model.safetensors")
    for run in stopped_prunes(start, monkeypatch):
        export(run / "checkpoint-2", tmp_path / "out.safetensors", dtype="bf16", force=True)
        found = load_file(tmp_path / "out.safetensors")
        assert_identical({name: found[name] for name in expected}, expected)
        assert latest(run).step == 3
        prune(run, keep=1, thin=True, dtype="bf16")
        left = sorted(file.name for file in (run / "checkpoint-2/global_step2").iterdir() if file.name[0] != ".")
        assert left == ["mp_rank_00_model_states.pt", "shardwright-thinned.json"]


def trained(steps):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
    optimizer = torch.optim.AdamW(model.named_parameters())
    for _ in range(steps):
        model(torch.ones(5)).sum().backward()
        optimizer.step()
    return model.state_dict(), optimizer.state_dict()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_dcp_folder_is_thinned_unless_it_holds_more_than_the_model(tmp_path):
    import torch.distributed.checkpoint as dcp

    for step in (1, 2, 3):
        weights, optimizer = trained(step)
        more = {"ema": trained(9)[0]} if step == 2 else {}
        dcp.save({"model": weights, "optimizer": optimizer, **more}, checkpoint_id=tmp_path / f"run/step-{step}")
    before = snapshot(tmp_path / "run/step-2")
    assert [each.action for each in prune(tmp_path / "run", keep=1, thin=True).checkpoints] == ["thin", "keep", "keep"]
    assert snapshot(tmp_path / "run/step-2") == before
    assert shards(tmp_path / "run/step-1") == []
    assert export(tmp_path / "run/step-1", tmp_path / "out.safetensors").step == 1
    assert_identical(load_file(tmp_path / "out.safetensors"), trained(1)[0])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_dcp_folder_can_be_stopped_too_and_its_note_is_not_for_a_later_save(tmp_path, monkeypatch):
    import torch.distributed.checkpoint as dcp

    def save(steps, folder):
        dcp.save(dict(zip(("model", "optimizer"), trained(steps), strict=True)), checkpoint_id=folder)

    for step in (1, 2):
        save(step, tmp_path / f"start/step-{step}")
    for run in stopped_prunes(tmp_path / "start", monkeypatch):
        export(run / "step-1", tmp_path / "out.safetensors", dtype="bf16", force=True)
        assert_identical(load_file(tmp_path / "out.safetensors"), {n: t.bfloat16() for n, t in trained(1)[0].items()})
        prune(run, keep=1, thin=True, dtype="bf16")
        assert (shards(run / "step-1"), latest(run).step) == ([], 2)
    save(5, run / "step-1")
    (run / "step-1/.metadata").unlink()
    with pytest.raises(DamagedError):
        export(run / "step-1", tmp_path / "stale.safetensors")
    assert prune(run, keep=1, thin=True).changes == ()


def test_a_lightning_file_becomes_one_of_weights_only(tmp_path):
    files = [tmp_path / f"epoch=0-step={step}.ckpt" for step in (1, 2)]
    for step, file in enumerate(files, 1):
        weights, optimizer = trained(step)
        rest = {"global_step": step, "pytorch-lightning_version": "2.6.6", "loops": {}, "hyper_parameters": {"a": 1}}
        torch.save({"state_dict": weights, "optimizer_states": [optimizer], **rest}, file)
    assert [each.step for each in prune(tmp_path, keep=1, thin=True, dtype="bf16").changes] == [1]
    thin = torch.load(files[0])
    assert_identical(thin.pop("state_dict"), {name: each.bfloat16() for name, each in trained(1)[0].items()})
    assert thin == rest | {"global_step": 1, "weights_rounded_to": "bfloat16"}
    assert "only in bfloat16" in export(files[0], tmp_path / "out.safetensors").notes[0]
    assert prune(tmp_path, keep=1, thin=True).changes == prune(tmp_path, keep=1).changes == ()
