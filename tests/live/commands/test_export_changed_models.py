"""Models that a script changed after loading them: the output gives the live logits, or is refused."""

import json
import os

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import shardwright
from shardwright.errors import MissingWeightsError, UnsupportedError
from tests.live.recipe import Recipe
from tests.live.trained import TEXT, TOKENS, Holder, assert_gives, base, load, logits, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Classifier = transformers.AutoModelForSequenceClassification
UNLOADABLE = {"cut": "num_hidden_layers of 2", "head": "no lm_head.weight", "norm": "parametrization", "two": "several"}


def lora(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | settings))


def beside(model):
    return model.base_model.model.model.layers[0].mlp.down_proj.requires_grad_(True)


def classify(model, attach):
    engine = train(model, 2, attach=attach, count=0)
    engine.backward(engine(input_ids=TOKENS).logits.pow(2).mean())
    engine.step()
    return engine


def unloadable(name):
    model = base(name, num_hidden_layers=2)
    if name == "cut":
        model.model.layers = model.model.layers[:1]
    elif name == "head":
        model.lm_head = torch.nn.Sequential(model.lm_head)
    elif name == "norm":
        torch.nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.down_proj)
    else:
        model = Holder(model)
        model.critic = type(model.lm)(model.lm.config)
        model.lm.config.save_pretrained("two/run")
    return model


def train_all():
    found = {}

    def save(name, engine):
        engine.save_checkpoint(f"{name}/run", exclude_frozen_parameters=True)
        shardwright.save_model(engine, f"{name}/final")
        found[name] = logits(engine)

    model = base("unfound")
    model.name_or_path = "nobody/elsewhere"
    model.resize_token_embeddings(53, mean_resizing=False)
    save("unfound", train(lora(model), 2, attach=True))

    for stage in (0, 2, 3):
        model = lora(base(f"frozen-{stage}"))
        layer, engine = beside(model), train(model, stage, attach=True)
        layer.requires_grad_(False)
        save(f"frozen-{stage}", engine)

    model = lora(base("merged"))
    engine = train(model, 2, attach=True)
    model.merge_adapter()
    engine.save_checkpoint("merged/whole")
    save("merged", engine)

    if dist.get_rank() == 0:
        transformers.BertForMaskedLM(transformers.BertConfig(**TEXT)).save_pretrained("pooler/base")
    base("labels")
    model = lora(Classifier.from_pretrained("pooler/base"), target_modules=["query"], task_type="SEQ_CLS")
    save("pooler", classify(model, True))

    model = lora(Classifier.from_pretrained("labels/base", num_labels=1), task_type="SEQ_CLS")
    save("labels", classify(model, False))
    model.peft_config["default"].save_pretrained("labels/run")

    model = base("deeper")
    train(type(model).from_pretrained("deeper/base", num_hidden_layers=2), 2).save_checkpoint("deeper/run")

    for name, cause in UNLOADABLE.items():
        engine = train(unloadable(name), 2, attach=True, count=0 if name == "two" else 1)
        engine.save_checkpoint(f"{name}/run")
        with pytest.raises(UnsupportedError, match=cause):
            shardwright.save_model(engine, f"{name}/final")
        assert not os.path.exists(f"{name}/final")
        shardwright.save_model(engine, f"{name}/raw", strip_prefix="")
    return found


@pytest.fixture(scope="module")
def runs(make_jobs, tmp_path_factory):
    with make_jobs(tmp_path_factory.mktemp("changed")) as jobs:
        return jobs.folder, jobs.run(train_all, 2, timeout=300)[0]


@pytest.mark.parametrize("name", ["unfound", "frozen-0", "frozen-2", "frozen-3", "pooler", "merged"])
def test_the_adapter_has_what_the_base_cannot_supply(runs, name, tmp_path):
    folder, live = runs[0] / name, runs[1][name]
    loader = Classifier.from_pretrained if name == "pooler" else load
    shardwright.export(folder / "run", tmp_path / "adapter")
    for adapter in (tmp_path / "adapter", folder / "final"):
        model = loader(folder / "base")
        if name == "unfound":
            model.resize_token_embeddings(53, mean_resizing=False)
        assert_gives(peft.PeftModel.from_pretrained(model, adapter), live)
        assert any("embed" in each for each in load_file(adapter / "adapter_model.safetensors")) == (name == "unfound")
    shardwright.export(folder / "run", tmp_path / "merged", merge_lora=True, base=folder / "base")
    assert_gives(loader(tmp_path / "merged"), live)


def test_an_adapter_that_was_merged_in_the_job_is_not_merged_again(runs, tmp_path):
    shardwright.export(runs[0] / "merged/whole", tmp_path / "out", merge_lora=True)
    assert_gives(load(tmp_path / "out"), runs[1]["merged"])


def test_a_merged_classifier_gets_its_class_and_its_labels(runs, tmp_path):
    shardwright.export(runs[0] / "labels/run", tmp_path / "out", merge_lora=True, base=runs[0] / "labels/base")
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["LlamaForSequenceClassification"]
    assert_gives(Classifier.from_pretrained(tmp_path / "out"), runs[1]["labels"])


@pytest.mark.parametrize(("name", "cause"), [*UNLOADABLE.items(), ("deeper", "num_hidden_layers of 1")])
def test_a_model_that_its_config_does_not_build_is_refused(runs, name, cause, tmp_path):
    given = {"base": runs[0] / "deeper/base"} if name == "deeper" else {}
    with pytest.raises((UnsupportedError, MissingWeightsError), match=cause):
        shardwright.export(runs[0] / name / "run", tmp_path / "out", **given)
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_without_shards_holds_all_that_was_trained(jobs):
    def job():
        found = {}
        for name in ("beside", "wrapped"):
            model = lora(base(name)) if name == "beside" else Holder(base(name))
            if name == "beside":
                beside(model)
            config = Recipe(stage=2).deepspeed_config(1) | {"gradient_clipping": "auto"}
            config |= dict.fromkeys(
                ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
            )
            arguments = transformers.TrainingArguments(
                f"{name}/run", deepspeed=config, max_steps=1, save_steps=1, save_only_model=True, learning_rate=0.02,
                optim="adamw_torch", report_to="none", remove_unused_columns=False, dataloader_pin_memory=False,
            )  # fmt: skip
            trainer = transformers.Trainer(
                model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in TOKENS]
            )
            shardwright.attach(trainer)
            trainer.train()
            found[name] = logits(model)
        return found

    live, folder = jobs.run(job, 1)[0], jobs.folder
    for name in live:
        shardwright.export(folder / name / "run", folder / name / "out")
    assert_gives(peft.PeftModel.from_pretrained(load(folder / "beside/base"), folder / "beside/out"), live["beside"])
    assert_gives(load(folder / "wrapped/out"), live["wrapped"])
