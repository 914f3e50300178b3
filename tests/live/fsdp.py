"""Real FSDP2 jobs on CPU, with the models, data and recipes of the DeepSpeed runs."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tests.live.models import Block, TinyLM, make_optimizer
from tests.live.recipe import Recipe
from tests.live.runs import accelerate, lightning, trainer


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def shard(model, mesh):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def bare(steps=2, mesh=None, seed=0, before=lambda model: None):
    """A model and its optimizer after some steps. All ranks take the same samples."""
    torch.manual_seed(seed)
    model = TinyLM()
    before(model)
    shard(model, mesh or init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = make_optimizer(model, Recipe())
    step(model, optimizer, steps)
    return model, optimizer


def step(model, optimizer, steps):
    rows = torch.arange(14).reshape(2, 7)
    for _ in range(steps):
        model(rows, rows)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def truth(model, optimizer):
    """The weights, and the moments."""
    named = model.named_parameters()
    moments = {f"{key}/{n}": whole(optimizer.state[p][key]) for n, p in named for key in ("exp_avg", "exp_avg_sq")}
    return {name: whole(value) for name, value in model.state_dict().items()}, moments


def let_accelerate_shard():
    """It turns FSDP on only where it finds an accelerator."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    stock = AcceleratorState.__init__

    def init(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        if plugin := kwargs.get("fsdp_plugin"):
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = plugin

    AcceleratorState.__init__ = init


class _Fsdp:
    """In place of what a run asks of its DeepSpeed engine."""

    def truth(self):
        return None

    def record_loss(self, loss):
        self._micro_losses.append(loss.item())


class PlainTrainer(_Fsdp, trainer.FrameworkRun):
    step = property(lambda self: self.target.state.global_step)


class _Accelerate(_Fsdp, accelerate.FrameworkRun):
    step = property(lambda self: max((int(s["step"]) for s in self.optimizer.state.values() if s), default=0))


class _Lightning(_Fsdp, lightning.FrameworkRun):
    step = property(lambda self: self.target.global_step)


def train(recipe, form="SHARDED_STATE_DICT", version=2):
    """The loss of each step."""
    let_accelerate_shard()
    if recipe.framework == "trainer":
        block = "GPT2Block" if recipe.model == "gpt2" else "Block"
        config = {"version": 2, "state_dict_type": form, "transformer_layer_cls_to_wrap": [block]}
        run = PlainTrainer(
            recipe.but(options=recipe.options | {"deepspeed": None, "fsdp": True, "fsdp_config": config})
        )
    elif recipe.framework == "accelerate":
        from accelerate import FullyShardedDataParallelPlugin

        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=form)
        run = _Accelerate(recipe.but(options={"deepspeed_plugin": None, "fsdp_plugin": plugin}))
        run.prepare()
        run.optimizer.optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())
    elif version == 1:
        run = _Lightning(recipe.but(options={"strategy": lightnings_fsdp1(form == "SHARDED_STATE_DICT")}))
    else:
        from lightning.pytorch.strategies import ModelParallelStrategy

        sharded = form == "SHARDED_STATE_DICT"
        strategy = ModelParallelStrategy(dist.get_world_size(), 1, save_distributed_checkpoint=sharded)
        lightning.TinyModule.configure_model = lambda self: shard(self.lm, self.device_mesh["data_parallel"])
        run = _Lightning(recipe.but(options={"strategy": strategy}))
    run.train()
    return run.losses


def lightnings_fsdp1(sharded):
    """`FSDPStrategy`, which by itself runs only on GPUs."""
    from lightning.pytorch.strategies import FSDPStrategy
    from torch.distributed import fsdp
    from torch.distributed.fsdp import _optim_utils

    class OnCpu(FSDPStrategy):
        def barrier(self, name=None):
            dist.barrier()

    stock_init, stock_unflatten = fsdp.FullyShardedDataParallel.__init__, _optim_utils._unflatten_orig_param_states
    stock_config = fsdp.FullStateDictConfig

    def init(self, *args, **kwargs):
        stock_init(self, *args, **kwargs | {"device_id": torch.device("cpu")})

    def unflatten(info, states, key, *args, **kwargs):
        """All moments are gathered into one buffer, and only a move from a GPU would copy them out."""
        for state in states.values():
            state[key] = state[key].clone()
        stock_unflatten(info, states, key, *args, **kwargs)

    fsdp.FullStateDictConfig = lambda **options: stock_config(**options | {"offload_to_cpu": False})  # it would crash
    fsdp.FullyShardedDataParallel.__init__, _optim_utils._unflatten_orig_param_states = init, unflatten
    return OnCpu(auto_wrap_policy={Block}, state_dict_type="sharded" if sharded else "full")
