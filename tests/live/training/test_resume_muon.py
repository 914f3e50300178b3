"""Muon at another size, stage and offload, converted and attached. And Adafactor, which cannot be cut."""

import pytest
import torch
import torch.distributed as dist

import shardwright
from tests.live.models import LENGTH, VOCAB, TinyLM
from tests.live.resuming import in_turn, logged, the_error
from tests.live.truth import differences

SAMPLES = 12
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
IN_MEMORY = {"save_muon_momentum_buffer_in_memory": True}
BF16_OPTIMIZER = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6}}


def config(stage, zero=None, **more):
    return {
        "train_batch_size": SAMPLES,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_scatter": False, **(zero or {})},
        "optimizer": {"type": "Muon", "params": {"lr": 0.02, "torch_adam": True}},
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        **more,
    }


def momentum(engine):
    """Each matrix's, without the loss scale, from the engine's own record of where a rank's elements lie."""
    zero, pieces = engine.optimizer, []
    offloads = getattr(zero, "cpu_offload", False) or getattr(zero, "offload_optimizer", False)
    scale = zero.loss_scale if engine.fp16_enabled() and not offloads else 1
    for name, param in engine.module.named_parameters():
        if not param.use_muon:
            continue
        if hasattr(param, "ds_id"):
            index, offset, numel = zero.grad_position[zero.get_param_id(param)]
            own = getattr(zero, "muon_momentum_buffer_partitioned_groups_flat", {}).get(index)
            flat = zero.optimizer.state[zero.fp32_partitioned_groups_flat[index]]["momentum_buffer"]
            start = dist.get_rank() * numel
            values = (flat if own is None else own)[offset : offset + numel][: max(param.ds_numel - start, 0)]
        elif hasattr(zero, "params_in_partition") and not offloads:
            held = zero.params_in_partition[0]
            if (at := next((n for n, each in enumerate(held) if each is param), None)) is None:
                continue
            flat = zero.optimizer.state[zero.single_partition_of_fp32_groups[0]]["momentum_buffer"]
            start, values = 0, flat.split([each.numel() for each in held])[at]
        elif mapping := param._hp_mapping:
            flat = zero.optimizer.state[zero.optimizer.param_groups[0]["params"][0]]["momentum_buffer"]
            start, there = mapping.lp_fragment_address.start, mapping.hp_fragment_address
            values = flat[there.start : there.start + there.numel]
        else:
            continue
        pieces.append((name, getattr(param, "ds_numel", param.numel()), start, values.float() / scale))
    ranks, whole = [None] * dist.get_world_size(), {}
    dist.all_gather_object(ranks, pieces)
    for name, numel, start, values in (piece for rank in ranks for piece in rank):
        whole.setdefault(name, torch.full((numel,), torch.nan))[start : start + len(values)] = values
    return whole


def run(settings, *, load=None, save=None, attach=False, adafactor=False):
    """A turn. Returns the momentum after step 2, and the losses of steps 3 to 5."""

    def work():
        import deepspeed

        torch.manual_seed(bool(load))
        model = TinyLM()
        optimizer = torch.optim.Adafactor(model.parameters()) if adafactor else None
        given = {key: value for key, value in settings.items() if not (adafactor and key == "optimizer")}
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=given)[0]
        if attach:
            shardwright.attach(engine)
        if load:
            before = model.embed.weight.detach().clone()
            try:
                engine.load_checkpoint(load)
            except shardwright.ShardwrightError:
                assert torch.equal(model.embed.weight, before)
                raise
        found, losses = None, []
        while engine.global_steps < 5:
            if engine.global_steps == 2:
                found = None if adafactor else momentum(engine)
                if save:
                    engine.save_checkpoint(save)
            draw = torch.Generator().manual_seed(engine.global_steps)
            tokens = torch.randint(VOCAB, (SAMPLES, LENGTH), generator=draw)[dist.get_rank() :: dist.get_world_size()]
            engine.backward(loss := engine(tokens, tokens)["loss"])
            engine.step()
            dist.all_reduce(loss := loss.detach() / dist.get_world_size())
            losses.append(loss.item())
        return found, losses[-3:]

    return lambda: logged(work)


def check(jobs, old_ranks, sources, new_ranks, targets, tolerance):
    unbroken = jobs.run(in_turn, old_ranks, *(run(each, save=f"run{n}") for n, each in enumerate(sources)))[0]
    turns = []
    for n, (source, target) in enumerate(targets):
        turns.append((source, run(target, load=f"run{source}", attach=True)))
        if not IN_MEMORY.keys() & target["zero_optimization"].keys():
            shardwright.reshard(
                jobs.folder / f"run{source}", jobs.folder / f"new{n}", world_size=new_ranks, config=target
            )
            turns.append((source, run(target, load=f"new{n}")))
    resumed = jobs.run(in_turn, new_ranks, *(turn for _, turn in turns))[0]
    for number, ((source, _), ran) in enumerate(zip(turns, resumed, strict=True)):
        assert ran.error is None, ran.error
        (found, losses), (expected, true_losses) = ran.result, unbroken[source].result
        assert len(expected) == 4
        assert differences(found, expected) == [], number
        assert losses == pytest.approx(true_losses, rel=tolerance), number


def test_the_momentum_is_cut_for_more_ranks_and_another_stage(jobs):
    aligned = config(1, {"parameter_alignment": True, "round_robin_gradients": True})
    targets = [(0, config(2)), (1, config(3, {"sub_group_size": 200})), (1, aligned), (0, config(3, IN_MEMORY))]
    check(jobs, 2, [config(3), config(2)], 3, targets, 1e-4)


def test_offload_changes_its_form_and_in_fp16_its_scale(jobs):
    targets = [(0, config(2, OFFLOAD, **FP16)), (1, config(2, **FP16)), (0, config(3))]
    check(jobs, 2, [config(2, **FP16), config(2, OFFLOAD, **FP16)], 2, targets, 5e-3)


@pytest.mark.wide
@pytest.mark.parametrize(("old", "new"), [(4, 1), (3, 2), (1, 4)])
def test_every_form_becomes_every_other(jobs, old, new):
    forms = [config(1, {"round_robin_gradients": True}), config(2, {"parameter_alignment": True})]
    forms += [config(2, OFFLOAD), config(3), config(3, OFFLOAD)]
    check(jobs, old, forms, new, [(n, forms[(n + step) % 5]) for n in range(5) for step in (1, 3)], 1e-4)


@pytest.mark.wide
def test_bf16_optimizer_and_fp16_at_stage_3(jobs):
    forms = [config(1, **BF16_OPTIMIZER), config(2, bf16={"enabled": True}), config(3, **FP16)]
    targets = [(0, forms[1]), (1, forms[0]), (2, config(2, **FP16)), (2, config(3, OFFLOAD, **FP16))]
    check(jobs, 3, forms, 2, targets, 2e-2)


def test_what_cannot_be_cut_is_refused_alike_before_the_engine_changes(jobs):
    adam = config(2, optimizer={"type": "AdamW", "params": {"torch_adam": True}})
    ranks = jobs.run(
        in_turn,
        2,
        run(config(3), save="run", adafactor=True),
        run(config(3), load="run", attach=True, adafactor=True),
        run(config(2), load="run", attach=True, adafactor=True),
        run(config(2), save="muon"),
        run(adam, load="muon", attach=True),
    )
    assert ranks[0][1].result == ranks[0][0].result
    with pytest.raises(shardwright.UnsupportedError, match="Adafactor") as caught:
        shardwright.reshard(jobs.folder / "run", jobs.folder / "out", world_size=2, stage=2)
    assert (the_error(ranks, 2).cause, the_error(ranks, 2).code) == (caught.value.cause, "optimizer-unsupported")
    assert "Muon's state" in the_error(ranks, 4).cause
    with pytest.raises(shardwright.UnsupportedError, match="only DeepSpeed"):
        shardwright.reshard(jobs.folder / "muon", jobs.folder / "out", to="dcp")
