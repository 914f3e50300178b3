"""Folders made from live names, loaded by real transformers."""

import copy
import re

import pytest

import shardwright
from shardwright.huggingface.base import fill_from_base, perhaps_left_out
from shardwright.huggingface.files import companion_files, read_config
from shardwright.huggingface.folder import plan_model_folder, stock_loader
from shardwright.huggingface.wrappers import wrapper_prefix
from shardwright.serialization.weights import read_weights
from shardwright.storage.paths import LocalPath
from shardwright.tensors import FP32
from shardwright.transfer.executor import read
from tests.cases import case
from tests.live.recipe import Recipe

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 37, "num_key_value_heads": 2}
T5 = {"vocab_size": 37, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "decoder_start_token_id": 0}
BART = {"vocab_size": 37, "d_model": 16, "encoder_layers": 2, "decoder_layers": 2}
VISION = SMALL | {"image_size": 8, "patch_size": 4}
MODELS = {
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 37, "n_embd": 16, "n_layer": 2, "n_head": 2}),
    "llama": ("LlamaForCausalLM", TEXT),
    "llama-tied": ("LlamaForCausalLM", TEXT | {"tie_word_embeddings": True}),
    "llama-tied-by-hand": ("LlamaForCausalLM", TEXT),
    "gpt-neox": ("GPTNeoXForCausalLM", TEXT),
    "t5": ("T5ForConditionalGeneration", T5),
    "flan-t5": ("T5ForConditionalGeneration", T5 | {"tie_word_embeddings": False}),
    "bart": ("BartForConditionalGeneration", BART),
    "bert": ("BertForMaskedLM", TEXT),
    "bert-untied": ("BertForMaskedLM", TEXT | {"tie_word_embeddings": False}),
    "mixtral": ("MixtralForCausalLM", TEXT | {"num_local_experts": 11}),
    # Each expert's gate and up projections together are square, so a transposition would go unnoticed.
    "qwen3-moe": ("Qwen3MoeForCausalLM", TEXT | {"num_experts": 8, "moe_intermediate_size": 8}),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": 36,
        },
    ),
}


def build(kind):
    name, settings = MODELS[kind]
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**copy.deepcopy(settings)))
    if kind == "flan-t5":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    if kind == "llama-tied-by-hand":
        model.lm_head.weight = model.model.embed_tokens.weight
    torch.manual_seed(0)
    train(model, ".")
    return model.eval()


def train(model, pattern):
    """Change the parameters that match, and return the other names."""
    changed = {param for name, param in model.named_parameters() if re.search(pattern, name)}
    for param in changed:
        param.data += torch.randn_like(param) / 10
    return {name for name, param in model.named_parameters(remove_duplicate=False) if param not in changed}


def live(model, folder):
    """The model's tensors and ties, as a checkpoint gives them."""
    state, owners = model.state_dict(keep_vars=True), {}
    torch.save(model.state_dict(), folder / "live.pt")
    tied = {name: owners[id(value)] for name, value in state.items() if owners.setdefault(id(value), name) != name}
    return read_weights(LocalPath(folder / "live.pt")), tied


def same(tensors, expected):
    values = {name: (tensor.shape, bytes(read(tensor.source))) for name, tensor in tensors.items()}
    return values == {name: (tuple(value.shape), value.numpy().tobytes()) for name, value in expected.items()}


def write_folder(weights, tied, run, out):
    config = read_config([run])
    folder = plan_model_folder(weights, tied, config, stock_loader(config, weights), 10_000)
    out.mkdir()
    for name, source in folder.files.items():
        (out / name).write_bytes(read(source))
    for name, data in companion_files([run], FP32).items():
        (out / name).write_bytes(data)
    return folder.tensors


def assert_loads_as(model, folder):
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    inputs = {"input_ids": torch.tensor([[36, 36, 36, 36, 3, 5, 8]])}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if hasattr(model.config, "vision_config"):
        inputs["pixel_values"] = torch.rand(1, 3, 8, 8)
    torch.testing.assert_close(loaded(**inputs).logits, model(**inputs).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", MODELS)
def test_a_folder_loads_as_the_live_model(kind, tmp_path):
    model, run, out = build(kind), LocalPath(tmp_path / "run"), tmp_path / "out"
    model.save_pretrained(run.path)
    weights, tied = live(model, tmp_path)
    config = read_config([run])
    named = write_folder(weights, tied, run, out)
    assert_loads_as(model, out)
    if kind != "llama-tied-by-hand":
        assert named.keys() == read_weights(run).keys()
    assert wrapper_prefix(weights, config) == ""
    assert wrapper_prefix([f"model.{name}" for name in weights], config) == "model."


@pytest.mark.parametrize("kind", [kind for kind in MODELS if kind != "llama-tied-by-hand"])
@pytest.mark.parametrize("trained", [r"\.1\.", r"embed_tokens|wte|shared|word_emb|embed_in|projector"])
def test_the_base_supplies_what_was_frozen(kind, trained, tmp_path):
    model, base = build(kind), LocalPath(tmp_path / "base")
    model.save_pretrained(base.path, max_shard_size="20KB")
    frozen = train(model, trained)
    weights, tied = live(model, tmp_path)
    kept = {name: tensor for name, tensor in weights.items() if name not in frozen}
    assert same(kept | fill_from_base(kept, frozen, False, tied, base), model.state_dict())
    # With no names to go by, a tensor may keep its published name, which loads as well.
    write_folder(kept | fill_from_base(kept, [], True, tied, base), tied, base, tmp_path / "out")
    assert_loads_as(model, tmp_path / "out")


def test_a_base_in_gpt2s_published_form_fills_a_wrapped_model(tmp_path):
    model = build("gpt2")
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    torch.save(model.transformer.state_dict() | masks, tmp_path / "pytorch_model.bin")
    wrapper = torch.nn.ModuleDict({"lm": model, "value": torch.nn.Linear(16, 1, bias=False)})
    frozen = train(wrapper, r"h\.1\.|value|ln_f")
    weights, tied = live(wrapper, tmp_path)
    kept = {name: tensor for name, tensor in weights.items() if name not in frozen}
    assert same(kept | fill_from_base(kept, [], True, tied, LocalPath(tmp_path)), wrapper.state_dict())


def test_a_base_with_berts_legacy_names_fills_a_classifier(tmp_path):
    pretrained = transformers.BertForPreTraining(transformers.BertConfig(**TEXT))
    train(pretrained, ".")
    legacy = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in pretrained.state_dict().items()
    }
    torch.save(legacy | {"bert.embeddings.position_ids": torch.arange(9)}, tmp_path / "pytorch_model.bin")
    model = transformers.BertForSequenceClassification(pretrained.config)
    model.bert = pretrained.bert
    frozen = train(model, r"layer\.1\.|classifier")
    kept = {name: tensor for name, tensor in live(model, tmp_path)[0].items() if name not in frozen}
    assert same(kept | fill_from_base(kept, [], True, {}, LocalPath(tmp_path)), model.state_dict())


def test_the_base_goes_under_pefts_layers(tmp_path):
    peft = pytest.importorskip("peft")
    model = build("llama")
    model.save_pretrained(tmp_path)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"]))
    frozen = train(model, "lora_|modules_to_save")
    kept = {name: tensor for name, tensor in live(model, tmp_path)[0].items() if name not in frozen}
    assert same(kept | fill_from_base(kept, [], True, {}, LocalPath(tmp_path)), model.state_dict())


def test_a_base_is_renamed_as_transformers_renames_it(tmp_path):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
    model.save_pretrained(tmp_path)
    frozen = train(model, r"\.1\.|classifier|vit\.layernorm")
    kept = {name: tensor for name, tensor in live(model, tmp_path)[0].items() if name not in frozen}
    assert not kept.keys() <= read_weights(LocalPath(tmp_path)).keys()
    assert same(kept | fill_from_base(kept, [], True, {}, LocalPath(tmp_path)), model.state_dict())


@pytest.mark.parametrize(
    ("kind", "stage", "trained"), [("mixtral", 3, "."), ("gpt2", 3, r"\.1\."), ("t5", 2, r"\.1\.")]
)
@pytest.mark.sample(1)
def test_a_trainer_run_exports_to_a_folder_that_loads(jobs, kind, stage, trained):
    model = build(kind)
    model.save_pretrained(jobs.folder / "base")
    model_class = type(model)

    def job():
        from unittest.mock import patch

        from tests.live.runs import base, train

        start = model_class.from_pretrained("base")
        for name, param in start.named_parameters():
            param.requires_grad_(bool(re.search(trained, name)))
        with patch.object(base.Run, "build_model", lambda run: start):
            recipe = Recipe("trainer", stage, steps=2, save_at=(2,))
            return train(recipe, after=save_without_frozen).end.weights

    def save_without_frozen(run):
        run.engine.save_checkpoint("lean", exclude_frozen_parameters=True)

    model.load_state_dict(jobs.run(job, 2)[0])
    shardwright.export(jobs.folder / "run", jobs.folder / "whole")
    assert_loads_as(model, jobs.folder / "whole")
    shardwright.export(jobs.folder / "lean", jobs.folder / "filled", base=str(jobs.folder / "base"))
    assert_loads_as(model, jobs.folder / "filled")


@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "BertForMaskedLM", "ViTModel"])
def test_a_complete_save_that_cannot_say_so_takes_nothing_from_its_base(tmp_path, kind):
    model_class = getattr(transformers, kind)
    config = model_class.config_class(**(VISION if "ViT" in kind else TEXT))
    (model_class if "ViT" in kind else transformers.BertForPreTraining)(config).save_pretrained(tmp_path / "base")
    weights, tied = live(model_class(config), tmp_path)
    assert perhaps_left_out(weights, tied, LocalPath(tmp_path / "base")) == {}


def test_a_name_that_the_base_lacks_can_be_done_without(tmp_path, cli):
    source = case("ds0.8.3-z3-fp16-w2-frozen")
    frozen = [key.removeprefix("frozen/") for key in source.truth if key.startswith("frozen/")]
    (tmp_path / "base").mkdir()
    torch.save(source.weights(), tmp_path / "base/pytorch_model.bin")
    export = ("export", source.checkpoint, tmp_path / "out.bin", "--base", tmp_path / "base", "--force")
    assert "does not have" in cli(*export, status=1).output
    assert "incomplete" in cli(*export, "--allow-missing").output
    cli(*export, *(f"--exclude={name}" for name in frozen))
