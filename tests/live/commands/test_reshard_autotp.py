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


def wrong_shapes(names):
    import deepspeed
    import transformers

    from tools.tiny import configs

    wrong = []
    for name, tied in ((name, tied) for name in names for tied in (False, True)):
        forget_groups()
        kind = getattr(transformers, name)
        config = next(configs(kind.config_class))
        model = kind(type(config)(**config.to_dict() | {"tie_word_embeddings": tied}))
        settings = {"train_micro_batch_size_per_gpu": 1}
        deepspeed.initialize(model=model, config=settings)[0].save_checkpoint("run", f"{name}-{tied}")
        dist.barrier()
        saved = read_state(LocalPath(Path("run", f"{name}-{tied}"))).native
        slicings = tensor_cuts.as_planned(saved, model.config.to_dict() | {"architectures": [name]}, {}, 2)
        deepspeed.initialize(model=model, config=settings | {"tensor_parallel": {"autotp_size": 2}})
        for key, value in model.state_dict().items():
            shape = list(saved.weights.tensors[key].shape)
            if slicing := slicings.get(saved.weights.tied.get(key, key)):
                shape[slicing.axis] = slicing.widths[0][dist.get_rank()]
            wrong += [(name, tied, key)] * (shape != list(value.shape))
    return wrong


@pytest.mark.wide
def test_the_plans_of_other_families_cut_as_deepspeed_does(jobs):
    names = ["Mistral", "Gemma2", "Gemma3", "Qwen3", "Phi", "GPTNeoX", "Starcoder2", "Cohere", "Qwen2Moe", "Lfm2"]
    assert jobs.run(wrong_shapes, 2, [f"{name}ForCausalLM" for name in names], timeout=280) == [[], []]


def train(degree, resume=None, attach=True):
    from transformers import Trainer, TrainingArguments

    setup = AutoTP(stage=2, degree=degree)
    config = setup.config(dist.get_world_size()) | {"train_batch_size": "auto", "gradient_clipping": 0.0}
    config |= dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    arguments = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "max_grad_norm": 0.0}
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
