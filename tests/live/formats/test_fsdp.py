"""What real FSDP jobs save in the forms that no stored case has, and runs that move between FSDP and DeepSpeed."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh

import shardwright
from tests.cases import assert_identical
from tests.damage import codes, flip_bit
from tests.live import fsdp
from tests.live.recipe import Recipe
from tests.live.runs import train

pytestmark = pytest.mark.on_cpu


def exported(path, optimizer=True):
    out = path.parent / f"{path.name}-out" / "model.safetensors"
    out.parent.mkdir()
    shardwright.export(path, out, optimizer=optimizer, tied="copy")
    return load_file(out), optimizer and load_file(out.with_name("optimizer.safetensors"))


def assert_holds(path, truth):
    for found, expected in zip(exported(path), truth, strict=True):
        assert_identical(found, expected)
    assert codes(shardwright.verify(path), "error") == []


def save_variants():
    from torch.distributed.checkpoint._extension import ZStandard
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    model, optimizer = fsdp.bare()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    state["model"]["head.weight"] = state["model"]["head.weight"].clone()  # safetensors refuses a tie
    large = torch.randn(700, 1000, generator=torch.Generator().manual_seed(0))
    for name, options in (
        ("zstd", {"_extensions": [ZStandard()]}),
        ("safetensors", {"serialization_format": SerializationFormat.SAFETENSORS}),
        ("mixed", {}),
    ):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(name, **options))
    dcp.save({"a": large, "b": large.T}, storage_writer=dcp.FileSystemWriter("large", _extensions=[ZStandard()]))
    dcp.save(state, checkpoint_id="alone", use_collectives=False)
    dcp.save(state["model"], storage_writer=dcp.HuggingFaceStorageWriter("unlisted", save_distributed=True))
    truth = fsdp.truth(model, optimizer)
    fsdp.step(model, optimizer, 1)
    later = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(later | {"epoch": 1}, checkpoint_id="later")
    return truth, large


def test_dcps_variants(jobs):
    (truth, large), folder = jobs.run(save_variants, 3)[0], jobs.folder
    for name in ("zstd", "safetensors", "alone"):
        assert_holds(folder / name, truth)
    assert len(shardwright.verify(folder / "safetensors").unchecked) == 3
    assert_identical(exported(folder / "unlisted", False)[0], truth[0])
    assert_identical(exported(folder / "large", False)[0], {"a": large, "b": large.T})
    shardwright.gather(folder / "zstd", folder / "gathered")
    assert_holds(folder / "gathered", truth)

    file = max((folder / "large").iterdir(), key=lambda each: each.stat().st_size)
    flip_bit(file, file.stat().st_size // 4)
    assert shardwright.verify(folder / "large").findings[0].file == str(file)
    max((folder / "unlisted").rglob("shard-*")).unlink()
    for name in ("__0_0.distcp", "__1_0.distcp", "__2_0.distcp"):
        shutil.copyfile(folder / "later" / name, folder / "mixed" / name)
    for name in ("unlisted", "mixed"):
        with pytest.raises(shardwright.ShardwrightError, match=r"last rank|overwritten|cut short"):
            shardwright.export(folder / name, folder / "no.safetensors")


def save_by_rank(folder, model, optimizer):
    tail = f"world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), folder / f"model_{tail}")
    torch.save(optimizer.state_dict(), folder / f"optim_{tail}")


@pytest.mark.slow
def test_per_rank_files_under_tensor_parallelism_and_replicas(jobs):
    def save(folder):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))

        def split(model):
            for block in model.blocks:
                block.up, block.down = torch.nn.Linear(13, 30), torch.nn.Linear(30, 13)
                parallelize_module(block, mesh["fsdp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})

        found = {"tp": fsdp.bare(mesh=mesh["ddp"], before=split), "hsdp": fsdp.bare(mesh=mesh)}
        for name, pair in found.items():
            save_by_rank(folder / name, *pair)
        return {name: fsdp.truth(*pair) for name, pair in found.items()}

    def load(folder):
        mesh = init_device_mesh("cpu", (3,), mesh_dim_names=("fsdp",))
        return resume_by_rank(folder, mesh)[0]

    truths = jobs.run(save, 4, jobs.folder)[0]
    for name, truth in truths.items():
        assert_holds(jobs.folder / name, truth)
    with pytest.raises(shardwright.UnsupportedError, match="more than FSDP"):
        shardwright.reshard(jobs.folder / "tp", jobs.folder / "no", world_size=2)
    shardwright.reshard(jobs.folder / "hsdp", jobs.folder / "three", world_size=3)
    assert_identical(jobs.run(load, 3, jobs.folder / "three")[0][1], truths["hsdp"][1])


def resume_by_rank(folder, mesh=None):
    """As verl loads. The truth at once, and after another step."""
    model, optimizer = fsdp.bare(0, mesh, seed=1)
    tail = f"world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    model.load_state_dict(torch.load(folder / f"model_{tail}", weights_only=False))
    optimizer.load_state_dict(torch.load(folder / f"optim_{tail}", weights_only=False))
    loaded = fsdp.truth(model, optimizer)
    fsdp.step(model, optimizer, 1)
    return loaded, fsdp.truth(model, optimizer)


def test_per_rank_files_for_another_world_size(jobs):
    def save(folder):
        model, optimizer = fsdp.bare()
        save_by_rank(folder, model, optimizer)
        saved = fsdp.truth(model, optimizer)
        fsdp.step(model, optimizer, 1)
        return saved, fsdp.truth(model, optimizer)

    saved, later = jobs.run(save, 2, jobs.folder / "run/global_step_7/actor")[0]
    for size in (1, 3):
        shardwright.reshard(jobs.folder / "run", out := jobs.folder / str(size), world_size=size)
        assert (out / "latest_checkpointed_iteration.txt").read_text() == "7"
        loaded, stepped = jobs.run(resume_by_rank, size, out / "global_step_7/actor")[0]
        assert_identical(loaded[0] | loaded[1], saved[0] | saved[1])
        torch.testing.assert_close(stepped[0], later[0], atol=1e-5, rtol=0)


def samples_seen(run):
    return shardwright.attach(run.target).samples_seen


@pytest.mark.parametrize(
    ("framework", "form"),
    [("trainer", "FULL_STATE_DICT"), ("accelerate", "SHARDED_STATE_DICT"), ("lightning", "SHARDED_STATE_DICT")],
)
@pytest.mark.sample(1)
def test_a_run_moves_to_fsdp_and_back(jobs, framework, form):
    features = ("tied",) if framework == "trainer" else ("tied", "frozen")
    recipe = Recipe(framework, stage=3, steps=6, epoch_steps=2, save_at=(2,), micro_batch=3, features=features)
    recipe = recipe.but(
        config={"gradient_clipping": 0.0}, options={"max_grad_norm": 0.0} if framework == "trainer" else {}
    )
    unbroken, folder = jobs.run(train, 2, recipe)[0].losses, jobs.folder

    there = shardwright.reshard(folder / recipe.checkpoint(2), folder / "there.ckpt", to="fsdp", world_size=3)
    assert codes(shardwright.verify(there.output), "error") == []
    moved = recipe.but(out="fsdp", resume=there.output, steps=4, save_at=(4,), micro_batch=there.micro_batch)
    losses = jobs.run(fsdp.train, 3, moved, form)[0]
    assert losses == pytest.approx({step: unbroken[step] for step in (3, 4)}, abs=1e-4)

    back = shardwright.reshard(folder / moved.checkpoint(4), folder / "back.ckpt", to="native", world_size=2)
    assert (back.samples, back.global_batch) == ((48, 12) if framework == "trainer" else (None, None))
    last = recipe.but(out="back", resume=back.output, save_at=(), micro_batch=back.micro_batch or 3)
    expected = pytest.approx({step: unbroken[step] for step in (5, 6)}, abs=1e-4)
    assert jobs.run(train, 2, last)[0].losses == expected

    straight = last.but(out="fsdp", resume=True if framework == "trainer" else folder / moved.checkpoint(4))
    attached = jobs.run(train, 2, straight, before=shardwright.attach, after=samples_seen)[0]
    assert attached.losses == expected
    assert attached.extra == (72 if framework == "trainer" else None)
    assert not list((folder / "fsdp").glob(".*"))


def test_trainer_under_ddp_and_accelerates_files_for_each_rank(jobs):
    def save():
        from accelerate import Accelerator, FullyShardedDataParallelPlugin
        from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

        run = fsdp.PlainTrainer(Recipe("trainer", model="gpt2", steps=2, save_at=(2,), options={"deepspeed": None}))
        run.train()
        position = run.target.optimizer.state[run.model.transformer.wpe.weight]["exp_avg"]
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
        model, optimizer = fsdp.bare()
        save_fsdp_model(plugin, Accelerator(), model, "ranks", use_dcp=False)
        save_fsdp_optimizer(plugin, Accelerator(), optimizer, model, "ranks", use_dcp=False)
        return {n: p.detach() for n, p in run.model.named_parameters()}, position, fsdp.truth(model, optimizer)

    (weights, moment, truth), folder = jobs.run(save, 2)[0], jobs.folder
    assert_holds(folder / "ranks", truth)
    assert shardwright.latest(folder / "run").step == 2
    shardwright.export(folder / "run", folder / "model.safetensors", optimizer=True, allow_missing=True)
    assert_identical(load_file(folder / "model.safetensors"), weights)
    assert torch.equal(load_file(folder / "optimizer.safetensors")["exp_avg/transformer.wpe.weight"], moment)


def test_fsdp1s_flat_moments_get_no_names(jobs):
    def save(folder):
        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        from tests.live.models import Block, TinyLM

        torch.manual_seed(0)
        model = FullyShardedDataParallel(
            TinyLM(), auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=torch.device("cpu")
        )
        fsdp.step(model, optimizer := torch.optim.AdamW(model.parameters()), 1)
        with FullyShardedDataParallel.summon_full_params(model):
            weights = {n.replace("_fsdp_wrapped_module.", ""): fsdp.whole(p) for n, p in model.named_parameters()}
        FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        save_by_rank(folder, model, optimizer)
        return weights

    weights = jobs.run(save, 2, folder := jobs.folder / "actor")[0]
    found = exported(folder, False)[0]
    assert_identical({name: found[name] for name in weights}, weights)
    assert codes(shardwright.verify(folder), "error") == []
    with pytest.raises(shardwright.UnsupportedError, match="do not show which weights"):
        shardwright.export(folder, jobs.folder / "no.safetensors", optimizer=True)
