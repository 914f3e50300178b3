"""What a rank saved for itself comes back to it, and what only one cut can mean is refused at another."""

import deepspeed
import pytest
import torch
import torch.distributed as dist

import shardwright
from tests.live.resuming import in_turn, logged


class Learner(torch.optim.Optimizer):
    """Like Prodigy, it learns a setting from the gradients of its own partition."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "seen": 0.0})

    def step(self):
        for group in self.param_groups:
            group["seen"] += sum(parameter.grad.norm().item() for parameter in group["params"])


def job(optimizer, out, load=False, attach=True, **zero):
    def turn():
        torch.manual_seed(0)
        model, rank = torch.nn.Linear(5, 5), dist.get_rank()
        model.register_buffer("mine", torch.zeros(2))
        zero.update(reduce_bucket_size=100, allgather_bucket_size=100, stage3_prefetch_bucket_size=10)
        config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
        engine = deepspeed.initialize(model=model, optimizer=optimizer(model.parameters()), config=config)[0]
        attachment, client = attach and shardwright.attach(engine), {"shard": torch.tensor(rank)} if rank else {}
        if load:
            client = engine.load_checkpoint(out)[1]
        else:
            engine.backward(engine(torch.arange(5.0)).square().sum())
            engine.step()
            model.mine += rank
            engine.save_checkpoint(out, client_state=client)
        own = int(client.get("shard", 0)), int(model.mine[0])
        return own, engine.basic_optimizer.param_groups[0].get("seen"), attachment and attachment.samples_seen

    return lambda: logged(turn)


def test_each_rank_gets_its_own_state_back(jobs):
    adam = torch.optim.Adam
    saves = job(adam, "adam", stage=3), job(Learner, "own", stage=2)
    first = jobs.run(in_turn, 2, *saves, job(adam, "adam", True, stage=2))
    assert [each[2].result for each in first] == [((0, 0), None, 2), ((1, 1), None, 2)]
    learned = [each[1].result[1] for each in first]
    assert learned[0] != learned[1]

    shardwright.reshard(jobs.folder / "own", jobs.folder / "same", world_size=2, stage=1)
    for other in ({"world_size": 3}, {"world_size": 2, "stage": 3}):
        with pytest.raises(shardwright.ShardwrightError, match="'seen' differs between ranks"):
            shardwright.reshard(jobs.folder / "own", jobs.folder / "other", **other)
    same = jobs.run(in_turn, 2, job(Learner, "same", True, False, stage=1))
    assert [each.result[1] for (each,) in same] == learned

    grown = jobs.run(in_turn, 3, job(adam, "adam", True, stage=3), job(Learner, "own", True, stage=2))
    assert [each.result for each, _ in grown] == [((n, n), None, 2) for n in (0, 1, 0)]
    assert all("'seen' differs between ranks" in str(each.error) for _, each in grown)
