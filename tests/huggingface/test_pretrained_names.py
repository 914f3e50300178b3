"""Ties, wrappers and refusals that need no transformers. tests/live/commands/test_from_pretrained.py has the real
thing.
"""

import json
import math

import pytest

from shardwright.errors import ShardwrightError
from shardwright.huggingface.base import fill_from_base
from shardwright.huggingface.folder import plan_model_folder, refuse_incomplete, stock_loader
from shardwright.huggingface.wrappers import likely_prefix, wrapper_prefix
from shardwright.serialization.safetensors import safetensors_file
from shardwright.storage.paths import LocalPath
from shardwright.tensors import FP32, Tensor
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Raw

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
TIED = LLAMA | {"tie_word_embeddings": True}
EMBED, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.up.weight"


def tensor(*shape, byte=0):
    return Tensor(FP32, shape, Raw(bytes([byte]) * 4 * math.prod(shape)))


def planned(weights, config, tied=None):
    return plan_model_folder(weights, tied or {}, config, stock_loader(config, weights), 2**30).tensors


def prefix_of(names, config):
    return (wrapper_prefix(names, config) if config else likely_prefix(names)) or None


@pytest.fixture
def base(tmp_path):
    def save(weights, config=LLAMA):
        (tmp_path / "model.safetensors").write_bytes(read(safetensors_file(weights)))
        (tmp_path / "config.json").write_text(json.dumps(config))
        return LocalPath(tmp_path)

    return save


@pytest.mark.parametrize(
    ("tied", "config", "dropped"),
    [
        ({HEAD: EMBED}, TIED, {HEAD}),
        ({EMBED: HEAD}, TIED, {HEAD}),
        ({}, TIED, set()),
        ({HEAD: EMBED}, LLAMA, set()),
        ({HEAD: EMBED}, {"model_type": "gemma"}, {HEAD}),
        ({HEAD: EMBED}, {"model_type": "gemma", "tie_word_embeddings": False}, set()),
        ({HEAD: EMBED}, TIED | {"model_type": "homemade"}, set()),
        ({HEAD: EMBED}, TIED | {"auto_map": {"AutoModel": "x.X"}}, set()),
        ({HEAD: EMBED, "model.layers.1.up.weight": UP}, TIED, {HEAD}),
        (
            {HEAD: "model.language_model.embed_tokens.weight"},
            TIED
            | {"model_type": "llava", "transformers_version": "4.57.6", "text_config": {"tie_word_embeddings": False}},
            set(),
        ),
    ],
)
def test_only_ties_that_loading_restores_are_dropped(tied, config, dropped):
    names = {EMBED, HEAD, UP, *tied, *tied.values()}
    assert len(planned({name: tensor(5, 2) for name in names}, config, tied)) == len(names - dropped)


@pytest.mark.parametrize("config", [LLAMA, {"model_type": "apertus"}, None])
@pytest.mark.parametrize("prefix", ["", "lm.", "model.", "net.actor."])
def test_the_wrapper_around_a_language_model_is_found(prefix, config):
    names = [prefix + name for name in (EMBED, UP, HEAD)]
    assert prefix_of([*names, "value.weight"], config) == (prefix or None)


@pytest.mark.parametrize(
    ("names", "config", "prefix"),
    [
        ([EMBED, UP], LLAMA, None),
        ([EMBED, UP], None, None),
        (["transformer.wte.weight", "transformer.ln_f.weight"], {"model_type": "gpt2"}, None),
        (["model.embeddings.word_embeddings.weight", "head.weight"], {"model_type": "bert"}, "model."),
        (["lm.embed.weight", "lm.head.weight", "temperature"], None, "lm."),
        (["blocks.0.weight", "blocks.1.weight"], None, None),
        ([f"language_model.{EMBED}", f"language_model.{HEAD}", "qformer.weight"], {"model_type": "blip-2"}, None),
    ],
)
def test_a_models_own_structure_is_not_a_wrapper(names, config, prefix):
    assert prefix_of(names, config) == prefix


def test_of_several_models_the_trained_one_is_taken_or_none():
    names = [f"policy.{EMBED}", f"reference.{EMBED}"]
    assert wrapper_prefix(names, LLAMA, trained=names[:1]) == "policy."
    with pytest.raises(ShardwrightError, match="several models"):
        wrapper_prefix(names, LLAMA, trained=names)


def test_a_model_with_its_own_code_is_unwrapped_only_on_evidence():
    names, config = [f"llm.{name}" for name in (EMBED, UP, HEAD)], LLAMA | {"auto_map": {"AutoModel": "x.X"}}
    with pytest.raises(ShardwrightError, match=r"--strip-prefix llm\."):
        wrapper_prefix(names, config)
    assert wrapper_prefix(names, config, published=names) == ""
    assert wrapper_prefix(names, config, published=[EMBED, UP, HEAD]) == "llm."


@pytest.mark.parametrize(("names", "absent"), [([UP, HEAD], EMBED), ([EMBED, UP], HEAD), (["a.weight"], EMBED)])
def test_a_folder_that_the_loader_would_fill_at_random_is_refused(names, absent):
    with pytest.raises(ShardwrightError, match=f"has no {absent}"):
        refuse_incomplete(names, LLAMA, "run")
    refuse_incomplete([EMBED, UP], TIED, "run")
    refuse_incomplete([EMBED, UP, "score.weight"], LLAMA, "run")


def test_a_save_that_may_have_left_weights_out_must_have_every_layer_and_part():
    text = [f"model.language_model.{name}.weight" for name in ("embed_tokens", "layers.0.up")]
    llava = {"model_type": "llava", "vision_config": {"model_type": "clip_vision_model"}}
    for names, config, absent in (
        ([EMBED, HEAD, "model.layers.1.up.weight"], LLAMA, "layer 0"),
        ([*text, HEAD], llava, "model.vision_tower"),
    ):
        refuse_incomplete(names, config, "run")
        with pytest.raises(ShardwrightError, match=f"has no {absent}"):
            refuse_incomplete(names, config, "run", silent=True)


@pytest.mark.parametrize(
    ("kind", "live", "saved"),
    [
        ("llava", "model.language_model.embed_tokens.weight", "language_model.model.embed_tokens.weight"),
        ("llava", "language_model.model.embed_tokens.weight", None),
        ("qwen2_audio", "language_model.model.embed_tokens.weight", None),
        ("esm", "esm.encoder.layer.0.LayerNorm.weight", None),
    ],
)
def test_a_run_on_transformers_4_gets_the_names_that_it_saves(kind, live, saved):
    config = {"model_type": kind, "transformers_version": "4.57.6"}
    head = live.partition("model.embed")[0].replace("model.language_", "") + HEAD
    assert (saved or live) in planned({live: tensor(5, 2), head: tensor(5, 2)}, config)


def test_torchs_own_wrappers_leave_the_names():
    weights = {"_orig_mod.model.layers.0._checkpoint_wrapped_module.up.weight": tensor(2, 2)}
    assert list(planned(weights, LLAMA)) == [UP]


@pytest.mark.parametrize(
    ("names", "config", "words"),
    [
        (["model.layers.0.up.lora_A.default.weight"], LLAMA, "PEFT adapter"),
        ([EMBED], LLAMA | {"vocab_size": 4}, "vocab_size of 4"),
        ([EMBED], LLAMA | {"quantization_config": {"bits": 4}}, "no tensor is quantized"),
        ([UP, f"_orig_mod.{UP}"], LLAMA, "both be named"),
    ],
)
def test_a_folder_that_would_not_load_is_refused(names, config, words):
    with pytest.raises(ShardwrightError, match=words):
        planned({name: tensor(5, 2) for name in names}, config)


@pytest.mark.parametrize("tied", [{HEAD: EMBED}, {}])
def test_a_tied_head_takes_the_trained_embedding(base, tied):
    trained = tensor(5, 2, byte=1)
    published = base({EMBED: tensor(5, 2), HEAD: tensor(5, 2)}, TIED)
    assert fill_from_base({EMBED: trained}, [HEAD], False, tied, published) == {HEAD: trained}


def test_a_head_that_the_base_keeps_apart_is_not_tied_whatever_its_config_says(base):
    published = base({EMBED: tensor(5, 2), HEAD: tensor(5, 2, byte=7)}, TIED)
    added = fill_from_base({EMBED: tensor(5, 2, byte=1)}, [HEAD], False, {}, published)
    assert set(read(added[HEAD].source)) == {7}


def test_a_vocabulary_may_grow_if_all_of_it_was_saved(base):
    published = base({EMBED: tensor(5, 2), HEAD: tensor(5, 2), UP: tensor(5, 2)})
    assert list(fill_from_base({EMBED: tensor(6, 2), HEAD: tensor(6, 2)}, [], True, {}, published)) == [UP]


@pytest.mark.parametrize(
    ("shapes", "missing", "words"),
    [
        ({"blocks.0.gain": (2,)}, [], "shares no name"),
        ({UP: (3, 3)}, [], r"is \[3, 2\], and the checkpoint's .* is \[3, 3\]"),
        ({EMBED: (6, 2)}, [], "another model"),
        ({UP: (3, 2), "model.layers.1.up.weight": (3, 2)}, [], "no tensor named model.layers.1"),
        ({HEAD: (5, 2), "model.layers.0.renamed.weight": (3, 2)}, [], "names its tensors differently"),
        ({UP: (3, 2), "projector.weight": (7,)}, [], "names its tensors differently"),
        ({UP: (3, 2)}, ["model.norm.weight"], "does not have model.norm.weight"),
        ({f"policy.{UP}": (3, 2), f"critic.{UP}": (3, 2)}, [], "under both"),
    ],
)
def test_a_base_that_may_be_another_model_is_refused(base, shapes, missing, words):
    published = base({EMBED: tensor(5, 2), HEAD: tensor(5, 2), UP: tensor(3, 2), "mlp1.0.weight": tensor(7)})
    with pytest.raises(ShardwrightError, match=words):
        fill_from_base({name: tensor(*shape) for name, shape in shapes.items()}, missing, True, {}, published)


def test_a_backbone_in_a_wrapper_gets_all_but_the_base_models_head(base):
    published = base({EMBED: tensor(5, 2), HEAD: tensor(5, 2), UP: tensor(3, 2)})
    added = fill_from_base({"encoder.layers.0.up.weight": tensor(3, 2)}, [], True, {}, published)
    assert list(added) == ["encoder.embed_tokens.weight"]


def test_a_quantized_base_is_refused(base):
    published = base({EMBED: tensor(5, 2)}, LLAMA | {"quantization_config": {"bits": 4}})
    with pytest.raises(ShardwrightError, match="is quantized"):
        fill_from_base({}, [EMBED], False, {}, published)
