"""Runs whose groups or parameters FSDP and DeepSpeed keep in different ways, moved from one to the other."""

import pytest
import torch
from safetensors.torch import load_file

import shardwright
from tests.cases import assert_identical
from tests.damage import codes
from tests.live import fsdp
from tests.live.recipe import Recipe
from tests.live.runs import accelerate, train
from tests.live.runs.base import Run

pytestmark = pytest.mark.on_cpu
SHARDED, FULL = "SHARDED_STATE_DICT", "FULL_STATE_DICT"
wide = pytest.mark.wide


def lora(**options):
    def change():
        from peft import LoraConfig, get_peft_model

        stock = Run.build_model

        def build(self):
            recipe, self.recipe = self.recipe, self.recipe.but(seed=0)  # the base is not saved
            model, self.recipe = stock(self), recipe
            config = LoraConfig(r=3, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, **options)
            return get_peft_model(model, config)

        Run.build_model = build

    return change


def frozen_in_the_optimizer():
    accelerate.make_optimizer = lambda model, _: torch.optim.AdamW(model.parameters(), lr=0.01)


def a_buffer_called_weight():
    stock = Run.build_model

    def build(self):
        model = stock(self)
        model.register_buffer("weight", torch.rand(4))
        return model

    Run.build_model = build


def in_deepspeed(recipe, change, **hooks):
    change()
    return train(recipe, **hooks).losses


def in_fsdp(recipe, change, *how):
    change()
    return fsdp.train(recipe, *how)


def a_recipe(framework, config=(), **changes):
    options = {"max_grad_norm": 0.0} if framework == "trainer" else {}
    recipe = Recipe(framework, stage=3, steps=6, epoch_steps=2, save_at=(2,), micro_batch=3, options=options)
    return recipe.but(config={"gradient_clipping": 0.0, **dict(config)}, **changes)


def at(losses, *steps):
    return pytest.approx({step: losses[step] for step in steps}, abs=1e-5)


def case(name, recipe, *how, change=lambda: None, marks=wide):
    return pytest.param(recipe, change, how, id=name, marks=marks)


GPT2 = a_recipe("trainer", model="gpt2")


@pytest.mark.parametrize(
    ("recipe", "change", "how"),
    [
        case("lora-full", GPT2, FULL, change=lora(), marks=()),
        case("lora-sharded", GPT2, SHARDED, change=lora()),
        case("lora-and-a-norm", GPT2, FULL, change=lora(modules_to_save=["ln_f"])),
        case("dora", GPT2, SHARDED, change=lora(use_dora=True)),
        case("inside-an-epoch", GPT2.but(epoch_steps=5), SHARDED),
        case("unused", a_recipe("trainer", features=("unused",)), SHARDED),
        case("accelerate-full", a_recipe("accelerate", features=("frozen_embedding", "tied"), groups=3), FULL),
        case("fsdp1-sharded", a_recipe("lightning", groups=1), SHARDED, 1),
        case("fsdp1-full", a_recipe("lightning", groups=1, features=()), FULL, 1),
    ],
)
def test_there_and_back(jobs, recipe, change, how):
    unbroken, folder = jobs.run(in_deepspeed, 2, recipe, change)[0], jobs.folder
    there = shardwright.reshard(folder / recipe.checkpoint(2), folder / "there.ckpt", to="fsdp", world_size=3)
    assert codes(shardwright.verify(there.output), "error") == []
    moved = recipe.but(out="fsdp", resume=there.output, steps=4, save_at=(4,), micro_batch=there.micro_batch)
    assert jobs.run(in_fsdp, 3, moved, change, *how)[0] == at(unbroken, 3, 4)
    back = shardwright.reshard(folder / moved.checkpoint(4), folder / "back.ckpt", to="native", world_size=2)
    last = recipe.but(out="back", resume=back.output, save_at=())
    assert jobs.run(in_deepspeed, 2, last, change)[0] == at(unbroken, 5, 6)


@pytest.mark.parametrize("form", [SHARDED, pytest.param(FULL, marks=wide)])
def test_an_optimizer_from_deepspeeds_config_gets_trainers_two_groups(jobs, form):
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}
    recipe = a_recipe("trainer", {"optimizer": optimizer}, model="gpt2", steps=4)
    unbroken, folder = jobs.run(train, 2, recipe)[0].losses, jobs.folder
    there = shardwright.reshard(folder / recipe.checkpoint(2), folder / "there", to="fsdp", world_size=2)
    assert jobs.run(fsdp.train, 2, recipe.but(resume=there.output, save_at=()), form)[0] == at(unbroken, 3, 4)


@pytest.mark.parametrize(
    ("recipe", "change", "how"),
    [
        case("frozen-like-a-buffer", a_recipe("trainer", features=("frozen",)), FULL, marks=()),
        case("buffer-like-a-weight", a_recipe("trainer"), FULL, change=a_buffer_called_weight),
    ],
)
def test_an_attached_job_knows_its_buffers_from_its_frozen_parameters(jobs, recipe, change, how):
    unbroken = jobs.run(in_fsdp, 2, recipe.but(steps=4), change, *how)[0]
    resumed = recipe.but(out="next", resume=jobs.folder / recipe.checkpoint(2), steps=4, save_at=())
    assert jobs.run(in_deepspeed, 2, resumed, change, before=shardwright.attach)[0] == at(unbroken, 3, 4)


@pytest.mark.parametrize(
    ("recipe", "change", "how"),
    [
        case("unused", a_recipe("trainer", features=("unused",)), SHARDED),
        case("frozen", a_recipe("accelerate", features=("frozen",)), SHARDED, change=frozen_in_the_optimizer, marks=()),
    ],
)
def test_parameters_without_state(jobs, recipe, change, how):
    unbroken, folder = jobs.run(in_fsdp, 2, recipe.but(steps=4), change, *how)[0], jobs.folder
    moved = shardwright.reshard(folder / recipe.checkpoint(2), folder / "moved", to="native", world_size=3)
    resumed = recipe.but(out="next", resume=moved.output, steps=4, save_at=(), micro_batch=2)
    assert jobs.run(in_deepspeed, 3, resumed, change)[0] == at(unbroken, 3, 4)


@wide
def test_peft_loads_an_adapters_one_file_as_it_does_under_fsdp1(jobs):
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    from tests.live.models import gpt2

    jobs.run(in_deepspeed, 2, GPT2.but(steps=2, stage=2), lora())
    shardwright.reshard(jobs.folder / GPT2.checkpoint(2), out := jobs.folder / "there", to="fsdp", world_size=2)
    model = get_peft_model(gpt2(), LoraConfig(r=3, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True))
    set_peft_model_state_dict(model, torch.load(out / "pytorch_model_fsdp.bin"))
    assert_identical(
        get_peft_model_state_dict(model), load_file(jobs.folder / GPT2.checkpoint(2) / "adapter_model.safetensors")
    )


@wide
@pytest.mark.parametrize("form", [SHARDED, FULL])
def test_lightnings_fsdp1_exports_what_the_model_held(jobs, form):
    def save():
        from torch.distributed.fsdp import FullyShardedDataParallel

        from tests.live.runs import lightning

        held = {}

        def record(module):
            model, (optimizer,) = module.trainer.strategy.model, module.trainer.optimizers
            parts, own = [None, None], {name: optimizer.state.get(p) for name, p in module.named_parameters()}
            torch.distributed.all_gather_object(parts, own)
            with FullyShardedDataParallel.summon_full_params(model):
                for name, weight in module.named_parameters():
                    moment = torch.cat([part[name]["exp_avg"] for part in parts if part[name]]).view(weight.shape)
                    held[name.replace("_fsdp_wrapped_module.", "")] = fsdp.whole(weight), moment

        lightning.TinyModule.on_train_end = record
        fsdp.train(a_recipe("lightning", groups=1, steps=2), form, 1)
        return held

    held, out = jobs.run(save, 2)[0], jobs.folder / "model.safetensors"
    shardwright.export(jobs.folder / "run", out, optimizer=True)
    found, moments = load_file(out), load_file(jobs.folder / "optimizer.safetensors")
    assert_identical({name: found[name] for name in held}, {name: weight for name, (weight, _) in held.items()})
    assert_identical({n: moments[f"exp_avg/{n}"] for n in held}, {name: moment for name, (_, moment) in held.items()})
