"""PEFT runs under real DeepSpeed, exported and then loaded by real PEFT and transformers."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file

import shardwright
from tests.live.models import VOCAB, Wrapper, gpt2
from tests.live.recipe import Recipe
from tests.live.truth import differences, read_truth

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = torch.tensor([[36, 2, 7, 11, 3, 5, 8]])


def llama(tied=False):
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCAB, num_hidden_layers=2, tie_word_embeddings=tied, attention_bias=True, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def lora(**settings):
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 7, "task_type": "CAUSAL_LM"} | settings)


def prompt():
    return peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)


# name: base model, adapter, ZeRO stage, whether frozen weights are left out
RUNS = {
    "patterns": (
        llama,
        lora(
            target_modules=["q_proj", "v_proj", "down_proj", "embed_tokens"],
            use_rslora=True,
            rank_pattern={"v_proj": 5, r"layers\.1\.mlp\.down_proj": 2},
            alpha_pattern={"q_proj": 11},
        ),
        3,
        True,
    ),
    "transposed": (gpt2, lora(target_modules=["c_attn", "c_proj"], bias="all"), 2, True),
    "tied-target": (gpt2, lora(target_modules=["c_proj", "lm_head"]), 1, True),
    "own-embedding": (
        lambda: llama(tied=True),
        lora(target_modules=["k_proj"], modules_to_save=["embed_tokens"]),
        2,
        True,
    ),
    "lora-bias": (llama, lora(target_modules=["o_proj"], lora_bias=True, modules_to_save=["norm"]), 2, False),
    "no-zero": (llama, lora(target_modules=["q_proj"]), 0, True),
    "dora": (llama, lora(target_modules=["q_proj"], use_dora=True), 2, True),
    "tokens": (llama, lora(target_modules=["q_proj"], trainable_token_indices=[2, 3]), 2, True),
    "ia3": (llama, peft.IA3Config(task_type="CAUSAL_LM"), 2, True),
    "loha": (llama, peft.LoHaConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"]), 2, True),
    "lokr": (llama, peft.LoKrConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"]), 2, True),
    "prompt": (llama, prompt(), 2, True),
    "vera": (llama, peft.VeraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"]), 2, True),
}
UNMERGEABLE = {"tokens": "trainable tokens", "ia3": "IA3", "prompt": "PROMPT_TUNING", "vera": "VERA"}
MERGEABLE = [name for name in RUNS if name not in (*UNMERGEABLE, "loha", "lokr")]


def load_base(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS.to(next(model.parameters()).device)).logits.cpu()


def train_each(runs):
    """The live logits of each run. A bare engine writes no adapter_config.json, so the script does."""
    import deepspeed
    import torch.distributed as dist

    found = {}
    for name, (_, config, stage, exclude) in runs.items():
        torch.manual_seed(0)
        model = peft.get_peft_model(load_base(f"{name}/base"), config)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05)
        settings = Recipe(stage=stage).deepspeed_config(2)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
        for _ in range(2):
            engine.backward(engine(input_ids=TOKENS - dist.get_rank(), labels=TOKENS).loss)
            engine.step()
        engine.save_checkpoint(f"{name}/run", exclude_frozen_parameters=exclude)
        if dist.get_rank() == 0:
            model.peft_config["default"].save_pretrained(f"{name}/run")
        shardwright.attach(engine)
        engine.save_checkpoint(f"{name}/attached", exclude_frozen_parameters=exclude)
        shardwright.save_model(engine, f"{name}/final")
        engine.eval()
        found[name] = logits(engine)
        engine.destroy()
    return found


@pytest.fixture(scope="module")
def runs(make_jobs, tmp_path_factory):
    with make_jobs(tmp_path_factory.mktemp("peft")) as jobs:
        for name, (make, *_) in RUNS.items():
            torch.manual_seed(1)
            make().save_pretrained(jobs.folder / name / "base")
        live = jobs.run(train_each, 2, RUNS, timeout=300)[0]
    return {name: (jobs.folder / name, live[name]) for name in RUNS}


def load_adapter(base, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return peft.PeftModel.from_pretrained(load_base(base), folder).eval()


@pytest.mark.parametrize("name", [name for name in RUNS if name != "vera"])
def test_the_adapter_gives_the_live_logits(runs, name, tmp_path):
    folder, live = runs[name]
    result = shardwright.export(folder / "run", tmp_path / "adapter")
    assert result.kind == "adapter"
    assert sorted(path.name for path in (tmp_path / "adapter").iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    torch.testing.assert_close(logits(load_adapter(folder / "base", tmp_path / "adapter")), live, rtol=0, atol=1e-6)
    assert not torch.allclose(logits(load_base(folder / "base")), live[:, -7:], atol=1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_an_attached_save_and_save_model_give_the_same(runs, name, tmp_path):
    folder, live = runs[name]
    torch.testing.assert_close(logits(load_adapter(folder / "base", folder / "final")), live, rtol=0, atol=1e-6)
    assert not any(".default" in key for key in load_file(folder / "final/adapter_model.safetensors"))
    if name != "vera":
        shardwright.export(folder / "attached", tmp_path / "out")
        torch.testing.assert_close(logits(load_adapter(folder / "base", tmp_path / "out")), live, rtol=0, atol=1e-6)
    if name in MERGEABLE:
        shardwright.export(folder / "attached", tmp_path / "merged", merge_lora=True, base=folder / "base")
        torch.testing.assert_close(logits(load_base(tmp_path / "merged")), live, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", MERGEABLE)
def test_the_merged_model_is_what_peft_merges(runs, name, tmp_path):
    folder, live = runs[name]
    shardwright.export(folder / "run", tmp_path / "adapter", adapter=True)
    expected = load_adapter(folder / "base", tmp_path / "adapter").merge_and_unload()
    result = shardwright.export(folder / "run", tmp_path / "merged", merge_lora=True, base=folder / "base")
    merged, report = type(expected).from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(logits(merged), live, rtol=0, atol=1e-5)
    assert any("parted the head" in note for note in result.notes) == (name in ("tied-target", "own-embedding"))
    if name != "tied-target":  # PEFT adds the head's LoRA to the embedding too
        torch.testing.assert_close(merged.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


def test_a_run_that_saved_its_frozen_weights_merges_without_a_base(runs, tmp_path):
    folder, live = runs["lora-bias"]
    shardwright.export(folder / "run", tmp_path / "model.safetensors", merge_lora=True)
    model = llama().eval()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(logits(model), live, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", UNMERGEABLE)
def test_a_variant_that_cannot_be_merged_is_named(runs, name, tmp_path):
    folder, _ = runs[name]
    with pytest.raises(shardwright.UnsupportedError, match=UNMERGEABLE[name]):
        shardwright.export(folder / "run", tmp_path / "merged", merge_lora=True, base=folder / "base")
    assert not list(tmp_path.iterdir())


def test_a_method_that_converts_its_tensors_on_saving_is_named(runs, tmp_path):
    with pytest.raises(shardwright.UnsupportedError, match="VERA"):
        shardwright.export(runs["vera"][0] / "run", tmp_path / "adapter")


def test_another_base_is_refused(runs, tmp_path):
    with pytest.raises(shardwright.ShardwrightError, match="shares no name"):
        shardwright.export(
            runs["patterns"][0] / "run", tmp_path / "out", merge_lora=True, base=runs["transposed"][0] / "base"
        )


def train_llava():
    """LoRA on the language model, a head of its own, and a projector that is simply unfrozen."""
    model = transformers.LlavaForConditionalGeneration.from_pretrained("base")
    model = peft.get_peft_model(model, lora(target_modules=r".*language_model.*q_proj", modules_to_save=["lm_head"]))
    model.base_model.model.model.multi_modal_projector.requires_grad_(True)
    found = {}

    class Record(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            engine = trainer.model_wrapped
            engine.eval()
            with torch.no_grad():
                found[state.global_step] = read_truth(engine), engine(**PICTURE).logits
            engine.train()

    arguments = transformers.TrainingArguments(
        "run",
        deepspeed=Recipe(stage=3, global_batch=2).deepspeed_config(2),
        per_device_train_batch_size=1,
        max_steps=3,
        save_steps=1,
        learning_rate=0.05,
        optim="adamw_torch",
        report_to="none",
        dataloader_pin_memory=False,
        remove_unused_columns=False,
    )
    sample = {key: value[0] for key, value in PICTURE.items()} | {"labels": PICTURE["input_ids"][0]}
    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=[sample] * 6, callbacks=[Record()])
    trainer.train()
    return found


PICTURE = {
    "input_ids": torch.tensor([[36, 36, 36, 36, 3, 5, 8]]),
    "pixel_values": torch.linspace(0, 1, 192).reshape(1, 3, 8, 8),
}


def test_a_projector_and_modules_to_save_come_from_a_middle_step(jobs, cli):
    from tests.live.commands.test_from_pretrained import build

    base, folder = build("llava"), jobs.folder
    base.config.text_config.tie_word_embeddings = base.config.tie_word_embeddings = False
    base.save_pretrained(folder / "base")
    steps = jobs.run(train_llava, 2, timeout=300)[0]
    truth, live = steps[2]
    assert not torch.allclose(live, steps[3][1], atol=1e-3)

    output = cli("export", folder / "run/checkpoint-2", folder / "adapter", "--optimizer").output
    assert "a PEFT adapter" in output
    assert "other_trained.safetensors has 4 trained tensors" in output
    others = load_file(folder / "adapter/other_trained.safetensors")
    assert differences(others, {name: value for name, value in truth.masters.items() if "projector" in name}) == []
    state = {f"{key}/{name}": value for name, each in truth.state.items() for key, value in each.items()}
    assert differences(load_file(folder / "adapter/optimizer.safetensors"), state) == []
    model = peft.PeftModel.from_pretrained(type(base).from_pretrained(folder / "base"), folder / "adapter").eval()
    torch.testing.assert_close(model(**PICTURE).logits, live, rtol=0, atol=1e-6)
    assert not model.load_state_dict(others, strict=False).unexpected_keys

    result = cli(
        "export", folder / "run/checkpoint-2", folder / "merged", "--merge-lora", "--base", folder / "base", "--json"
    )
    assert json.loads(result.stdout)["kind"] == "merged"
    merged, report = type(base).from_pretrained(folder / "merged", output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(merged(**PICTURE).logits, live, rtol=0, atol=1e-5)


def train_two_adapters():
    """Inside a wrapper, as with Lightning."""
    import deepspeed
    import torch.distributed as dist

    model = peft.get_peft_model(load_base("base"), lora(target_modules=["q_proj"], init_lora_weights=False))
    model.add_adapter("style", lora(r=2, target_modules=["v_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "style"])
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05)
    engine, *_ = deepspeed.initialize(model=Wrapper(model), optimizer=optimizer, config=Recipe().deepspeed_config(2))
    engine.backward(engine(TOKENS, TOKENS).loss)
    engine.step()
    engine.save_checkpoint("run", exclude_frozen_parameters=True)
    if dist.get_rank() == 0:
        model.save_pretrained("run")


def test_several_adapters_inside_a_wrapper_get_the_files_that_peft_writes(jobs):
    folder = jobs.folder
    llama().save_pretrained(folder / "base")
    jobs.run(train_two_adapters, 2)
    shardwright.export(folder / "run", folder / "out")
    for file in ("adapter_model.safetensors", "style/adapter_model.safetensors"):
        assert differences(load_file(folder / "out" / file), load_file(folder / "run" / file)) == []
    with pytest.raises(shardwright.UnsupportedError, match="default, style"):
        shardwright.export(folder / "run", folder / "merged", merge_lora=True, base=folder / "base")
