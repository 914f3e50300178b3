"""Common LoRA recipes: the adapter with PEFT alone, and the merge, give the live model's logits."""

import json

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import shardwright
from shardwright.errors import MissingWeightsError
from tests.live.recipe import Recipe
from tests.live.trained import TOKENS, Holder, ValueHead, assert_gives, base, load, logits, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIED = {"tie_word_embeddings": True}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "rank_pattern": {"down_proj": 2}}
BOTH = {"modules_to_save": ["embed_tokens", "lm_head"]}

# name: the base model, LoRA's settings, and the run's
RECIPES = {
    "grown": ({}, {}, {"rows": 53, "stage": 3, "attach": True}),
    "grown-tied": (TIED, {}, {"rows": 53}),
    "grown-targets": (TIED, {"target_modules": ["embed_tokens", "lm_head"]}, {"rows": 53, "attach": True}),
    "grown-saved": ({}, {}, {"rows": 53, "stage": 3, "exclude": False}),
    "grown-copies": (TIED, BOTH, {"rows": 53, "stage": 3}),
    "tied-copies": (TIED, BOTH, {}),
    "tied-head": (TIED, {"target_modules": ["lm_head"]}, {"stage": 3, "attach": True}),
    "dora": ({"kind": "gpt2"}, {"use_dora": True, "target_modules": ["c_attn", "c_fc", "wte"]}, {}),
    "experts": ({"kind": "mixtral", "num_local_experts": 3}, {"target_modules": "all-linear"}, {"attach": True}),
    "experts-transposed": (
        {"kind": "gpt_oss", "num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 16, "head_dim": 8},
        EXPERTS,
        {},
    ),
    "beside": ({}, {}, {"stage": 1, "also": ("down_proj", "q_proj.base_layer"), "wrapper": Holder}),
    "value-head": (TIED, {}, {"stage": 3, "attach": True, "wrapper": ValueHead}),
    "lost": ({}, {"modules_to_save": ["embed_tokens"]}, {"rows": 53}),
}
SOUND = [name for name in RECIPES if name != "lost"]


def adapted(name):
    settings, lora, run = RECIPES[name]
    model = base(name, **settings)
    if "rows" in run:
        model.resize_token_embeddings(run["rows"], mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | lora))
    for own, parameter in model.named_parameters():
        parameter.requires_grad |= any(part in own for part in run.get("also", ()))
    return model


def train_all():
    found = {}
    for name, (_, _, run) in RECIPES.items():
        model = adapted(name)
        engine = train(run.get("wrapper", lambda it: it)(model), run.get("stage", 2), attach="attach" in run)
        engine.save_checkpoint(f"{name}/run", exclude_frozen_parameters=run.get("exclude", True))
        if dist.get_rank() == 0 and "attach" not in run:
            model.peft_config["default"].save_pretrained(f"{name}/run")
        found[name] = logits(engine)
        shardwright.save_model(engine, f"{name}/final")
    return found


@pytest.fixture(scope="module")
def runs(make_jobs, tmp_path_factory):
    with make_jobs(tmp_path_factory.mktemp("recipes")) as jobs:
        return {name: (jobs.folder / name, live) for name, live in jobs.run(train_all, 2, timeout=300)[0].items()}


def on_base(folder, adapter, rows=None):
    torch.manual_seed(99)  # so that what the loader starts afresh is not right by chance
    model = load(folder / "base")
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, adapter)


@pytest.mark.parametrize("name", SOUND)
def test_every_way_gives_the_trained_model(runs, name, tmp_path):
    (folder, live), rows = runs[name], RECIPES[name][2].get("rows")
    shardwright.export(folder / "run", tmp_path / "adapter")
    assert_gives(on_base(folder, tmp_path / "adapter", rows), live)
    assert_gives(on_base(folder, folder / "final", rows), live)
    assert shardwright.diff(folder / "run", tmp_path / "adapter").same
    for source in (folder / "run", tmp_path / "adapter"):
        shardwright.export(source, tmp_path / "merged", merge_lora=True, base=folder / "base", force=True)
        assert_gives(load(tmp_path / "merged"), live)
    if name == "value-head":
        for each in (tmp_path / "adapter", tmp_path / "merged", folder / "final"):
            assert sorted(load_file(each / "wrapper.safetensors")) == ["v_head.bias", "v_head.weight"]
    if name in ("tied-head", "tied-copies"):  # loaders other than transformers 5 go by this alone
        assert json.loads((tmp_path / "merged/config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.parametrize("options", [{}, {"merge_lora": True}])
def test_new_rows_that_no_file_holds_are_an_error(runs, options, tmp_path):
    folder, _ = runs["lost"]
    with pytest.raises(MissingWeightsError, match=r"resized its vocabulary, but lm_head\.weight"):
        shardwright.export(folder / "run", tmp_path / "out", base=folder / "base", **options)


def test_an_attached_trainer_keeps_all_that_was_trained_though_one_rank_saves(jobs):
    def script():
        found = {}
        for name in ("beside", "grown"):
            model = adapted(name)
            arguments = transformers.TrainingArguments(
                f"{name}/run",
                deepspeed=Recipe(stage=2, global_batch=2).deepspeed_config(2),
                per_device_train_batch_size=1,
                max_steps=2,
                learning_rate=0.02,
                optim="adamw_torch",
                report_to="none",
                dataloader_pin_memory=False,
                remove_unused_columns=False,
            )
            trainer = transformers.Trainer(
                model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in TOKENS] * 2
            )
            shardwright.attach(trainer)
            trainer.train()
            if dist.get_rank() == 0:
                trainer.save_model(f"{name}/final")
            found[name] = logits(model)
        return found

    for name, live in jobs.run(script, 2)[0].items():
        folder, rows = jobs.folder / name, RECIPES[name][2].get("rows")
        assert_gives(on_base(folder, folder / "final", rows), live)
        shardwright.export(folder / "run", folder / "adapter")
        assert_gives(on_base(folder, folder / "adapter", rows), live)
