"""An AutoTP run goes on at another size and degree: by `reshard` and DeepSpeed's own loader, and attached."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardwright
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.reader import read_state
from shardwright.formats.deepspeed.writing import tensor_cuts
from shardwright.storage.paths import LocalPath
from tests.live.experts import tokens
from tests.live.formats.test_layouts import FUSED
from tests.live.split import AutoTP, forget_groups, resumed, unbroken
from tests.live.truth import differences

LLAMA = AutoTP(stage=2, frozen="o_proj")
QWEN = AutoTP(kind="qwen2", stage=3, sizes={"tie_word_embeddings": True}, optimizer="config")
PHI = AutoTP(kind="phi3", section={"partition_config": {"use_default_specs": False, "layer_specs": FUSED}})
CONFIG = {"config": True}


@pytest.mark.slow
def test_autotp_goes_on_at_fewer_ranks_more_ranks_and_another_degree(jobs):
    runs = jobs.run(unbroken, 2, {"llama": LLAMA, "plain": QWEN.but(degree=1)})[0]
    more = [("llama", LLAMA, {"tensor_parallel": 2}), ("plain", QWEN, CONFIG)]
    jobs.run(resumed, 4, more, runs)
    jobs.run(resumed, 3, [("llama", LLAMA.but(degree=3, stage=1), CONFIG)], runs)
    jobs.run(resumed, 1, [("llama", LLAMA.but(degree=1), {})], runs)


@pytest.mark.wide
def test_other_precisions_and_settings(jobs):
    grouped = {"num_attention_heads": 8, "attention_bias": True, "mlp_bias": True}
    setups = {
        "bf16": LLAMA.but(dtype="bf16", zero={"round_robin_gradients": True}, sizes=grouped),
        "fp16": QWEN.but(dtype="fp16", frozen="k_proj"),
        "fused": PHI,
    }
    runs = jobs.run(unbroken, 4, setups)[0]
    fewer = [(name, setup, {"tensor_parallel": 2}) for name, setup in setups.items()]
    whole_head = {"vocab_parallel_lm_head": False, "tp": {"tp_grain_size": 4}}
    fewer += [
        ("fp16", setups["fp16"].but(section=whole_head, stage=2), CONFIG),
        ("bf16", setups["bf16"].but(section={"vocab_parallel_embedding": True}, stage=3), CONFIG),
        ("fused", PHI.but(degree=1, stage=3), CONFIG),
    ]
    jobs.run(resumed, 2, fewer, runs, timeout=200)
    jobs.run(resumed, 4, [(n, s.but(degree=4), {"tensor_parallel": 4}) for n, s in setups.items()], runs, timeout=200)


@pytest.mark.wide
def test_a_cut_that_the_files_cannot_foresee_only_an_attached_job_makes(jobs):
    runs = jobs.run(unbroken, 1, {"plain": PHI.but(degree=1)})[0]
    with pytest.raises(UnsupportedError, match="has a partition_config"):
        shardwright.reshard(jobs.folder / "plain", jobs.folder / "out", world_size=2, config=PHI.config(2))
    jobs.run(resumed, 2, [("plain", PHI, None)], runs)


def wrong_slices(names):
    import deepspeed
    import transformers

    from tools.tiny import configs

    wrong, section = [], {"autotp_size": 2, "tp": {"tp_grain_size": 7}}  # only a cut by heads stays even
    for name, tied in ((name, tied) for name in names for tied in (False, True)):
        forget_groups()
        kind = getattr(transformers, name)
        config = next(configs(kind.config_class))
        model = kind(type(config)(**config.to_dict() | {"tie_word_embeddings": tied}))
        settings = {"train_micro_batch_size_per_gpu": 1}
        deepspeed.initialize(model=model, config=settings)[0].save_checkpoint("run", f"{name}-{tied}")
        dist.barrier()
        saved = read_state(LocalPath(Path("run", f"{name}-{tied}"))).native
        slicings = tensor_cuts.as_planned(saved, model.config.to_dict() | {"architectures": [name]}, section, 2)
        whole = {key: value.clone() for key, value in model.state_dict().items()}
        deepspeed.initialize(model=model, config=settings | {"tensor_parallel": section})
        for key, value in model.state_dict().items():
            expected = whole[key]
            if slicing := slicings.get(saved.weights.tied.get(key, key)):
                axis, ranges = slicing.cut(dist.get_rank())
                expected = torch.cat([expected.narrow(axis, start, stop - start) for start, stop in ranges], axis)
            wrong += [(name, tied, key)] * (not torch.equal(value, expected))
    return wrong


@pytest.mark.wide
def test_the_plans_of_other_families_cut_as_deepspeed_does(jobs):
    names = ["Mistral", "Gemma2", "Gemma3", "Qwen3", "Phi", "GPTNeoX", "Starcoder2", "Cohere", "Qwen2Moe", "Lfm2"]
    assert jobs.run(wrong_slices, 2, [f"{name}ForCausalLM" for name in names], timeout=280) == [[], []]


def train(degree, resume=None, attach=True, stage=2, **arguments):
    from transformers import Trainer, TrainingArguments

    setup = AutoTP(stage=stage, degree=degree)
    config = setup.config(dist.get_world_size()) | ({"train_batch_size": "auto"} if stage < 3 else {})
    config |= dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    arguments |= {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "max_grad_norm": 0.0}
    arguments |= {"per_device_train_batch_size": 4 * degree // dist.get_world_size(), "report_to": []}
    data = [{"input_ids": row, "labels": row} for step in range(2) for row in tokens(step)]
    torch.manual_seed(0)
    model, out = setup.model(0), f"run-{degree}-{attach}"
    trainer = Trainer(model, TrainingArguments(out, deepspeed=config, **arguments), train_dataset=data)
    if attach:
        shardwright.attach(trainer)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(f"{out}/model")
    return load_file(f"{out}/model/model.safetensors") if dist.get_rank() == 0 else None


@pytest.mark.wide
def test_a_trainer_run_keeps_its_place_and_writes_its_model(jobs):
    whole, saved = jobs.run(train, 2, 2)[0], jobs.folder / "run-2-True/checkpoint-2"
    assert shardwright.reshard(saved, jobs.folder / "plain", world_size=1).global_batch == 4
    for resume, attach in ((saved, True), (jobs.folder / "plain", False)):
        torch.testing.assert_close(jobs.run(train, 1, 1, str(resume), attach)[0], whole, atol=1e-3, rtol=0)
    shardwright.reshard(jobs.folder / "plain", jobs.folder / "split", world_size=4, tensor_parallel=2, stage=3)
    for resume in (jobs.folder / "split", jobs.folder / "plain"):
        torch.testing.assert_close(jobs.run(train, 4, 2, str(resume), stage=3)[0], whole, atol=1e-3, rtol=0)


@pytest.mark.wide
def test_a_trainer_that_saves_only_the_model_saves_all_of_it(jobs):
    whole = jobs.run(train, 2, 2, save_only_model=True)[0]
    assert differences(load_file(jobs.folder / "run-2-True/checkpoint-4/model.safetensors"), whole) == []


@pytest.mark.parametrize(("ranks", "nodes"), [(2, None), pytest.param(4, ["a", "b"], marks=pytest.mark.wide)])
def test_save_model_writes_the_original_model(jobs, ranks, nodes):
    def script(setups):
        for setup in setups:
            engine = setup.start()
            setup.step(engine)
            truth = setup.truth(engine)
            for dtype, weights in ((None, truth.live | truth.frozen), ("fp32", truth.weights)):
                out = shardwright.save_model(engine, f"{setup.kind}-{dtype}", dtype=dtype)
                if dist.get_rank() == 0:
                    original = type(engine.module)(engine.module.config_class(**setup.text)).to(
                        torch.float32 if dtype else torch.bfloat16
                    )
                    original.load_state_dict(weights, strict=False)
                    original.save_pretrained("stock")
                    assert differences(*(load_file(f"{each}/model.safetensors") for each in (out, "stock"))) == []
                    ours, stock = (json.loads(Path(each, "config.json").read_text()) for each in (out, "stock"))
                    assert all(ours[key] == stock[key] for key in stock.keys() - {"dtype"})

    setups = [setup.but(dtype="bf16") for setup in (LLAMA, QWEN, PHI)]
    jobs.run(script, ranks, setups, nodes=nodes)
    if nodes:
        jobs.run(script, ranks, setups)


@pytest.mark.wide
def test_an_attached_job_goes_on_with_more_ranks_than_key_and_value_heads(jobs):
    plain = AutoTP(degree=1, sizes={"num_key_value_heads": 2})
    _, losses = jobs.run(unbroken, 2, {"run": plain})[0]["run"]

    def go_on():
        setup = plain.but(degree=4)
        engine = setup.start(seed=1)
        shardwright.attach(engine)
        engine.load_checkpoint("run")
        return [setup.step(engine) for _ in losses]

    assert jobs.run(go_on, 4)[0] == pytest.approx(losses, rel=1e-5)
