"""A tiny model of any of transformers' families, made by shrinking its default config."""

import contextlib
import copy
import functools
import itertools
import re

import torch
import transformers
from transformers import initialization

#: The first pattern that matches a setting's name gives the most that it may be.
LIMITS = (
    (r"vocab_size|^n_words$", 320),
    (r"(^|_)(num|n)_(hidden_|encoder_|decoder_)?layers?$|^(encoder|decoder)_layers$|^depth$", 4),
    (r"experts?_per_tok|top_?k$|^n_group$|^topk_group$|^moe_k$", 1),
    (r"(num|n)_(\w+_)?experts$", 11),
    (r"(^|_)heads?$|^n_groups$|^num_query_groups$", 2),
    (r"head_(dim|size)$|^d_kv$|^d_head$|^kv_channels$", 16),
    (r"intermediate|ffn|^d_ff$|^d_inner$|^dff$|mlp_dim$|^dim_ff$", 48),
    (r"hidden_(size|dim)|embed(ding)?_(dim|size)$|^d_(model|embed)$|^n_embd$|^(emb_)?dim$|proj(ection)?_dim$", 32),
    (r"rank$", 16),
    (
        r"channels$|(hidden|output|text|projector|input)_(size|dim)|^d_latents$|codebook_size|num_embeddings|filters$",
        32,
    ),
    (r"max_(\w+_)?(position_embeddings|positions)$|^n_positions$|^max_seq_len$", 64),
)
#: Settings that have no default, though the model cannot do without them.
NEEDED = {
    "chameleon": {"vocabulary_map": {"<image>": 5, "IMGIMGAZ": 6}},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 5, "<image>": 6, "<|visual token 000000|>": 7}},
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "dbrx": {"d_model": 32, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "mamba2": {"hidden_size": 16, "num_heads": 2, "head_dim": 16, "n_groups": 1},
    "bamba": {"hidden_size": 32, "mamba_n_heads": 2, "mamba_d_head": 32, "num_attention_heads": 2},
    "granitemoehybrid": {"hidden_size": 32, "mamba_n_heads": 2, "mamba_d_head": 32, "num_attention_heads": 2},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "blt": {"encoder_hash_byte_group_vocab": 16},
    "ernie4_5_vl_moe": {"text_config": {"moe_intermediate_size": [24, 8]}},
    "hunyuan_vl": {"text_config": {"head_dim": 16}},
    "granite4_vision": {"deepstack_layer_map": [[0, 0]], "downsample_rate": "1/1"},
    **{kind: {"head_dim": 16} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{kind: {"num_key_value_heads": 2} for kind in ("nemotron", "moonshine_streaming")},
    **{kind: {"vocab_size": 32} for kind in ("wav2vec2-bert", "wav2vec2-conformer")},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 1},
}
MAX_PARAMETERS = 140_000_000


def default_config(config_class):
    """Those that only join other models have no default."""
    make, kind = transformers.AutoConfig.for_model, config_class.model_type
    parts = {
        "encoder-decoder": {"encoder": "bert", "decoder": "bert"},
        "vision-encoder-decoder": {"encoder": "vit", "decoder": "gpt2"},
        "speech-encoder-decoder": {"encoder": "wav2vec2", "decoder": "bert"},
        "vision-text-dual-encoder": {"vision_config": "vit", "text_config": "bert"},
        "musicgen": {"text_encoder": "t5", "audio_encoder": "encodec", "decoder": "musicgen_decoder"},
        "musicgen_melody": {"text_encoder": "t5", "audio_encoder": "encodec", "decoder": "musicgen_melody_decoder"},
    }
    settings = {key: make(part).to_dict() for key, part in parts.get(kind, {}).items()}
    return config_class(**settings | copy.deepcopy(NEEDED.get(kind, {})))


def shrunk(settings, keep=()):
    """A config's dict with small sizes, but for the settings that match `keep`."""
    result = {}
    for key, value in settings.items():
        limit = next((most for pattern, most in LIMITS if re.search(pattern, str(key))), None)
        if isinstance(value, dict):
            value = shrunk(value, keep)
        elif type(value) is int and limit and not any(re.search(pattern, key) for pattern in keep):
            value = min(value, limit)
        elif type(value) is int and re.search(r"(pad|padding)_(token_id|index|idx)$", str(key)):
            value = min(value, 1)
        result[key] = value
    for key in [key for key in settings if re.search(LIMITS[1][0], str(key)) and result[key] != settings[key]]:
        per_layer = [name for name, value in result.items() if isinstance(value, list) and len(value) == settings[key]]
        result |= {name: result[name][: result[key]] for name in per_layer}
    return result


def configs(config_class):
    """Ever less shrunk, for the families whose sizes depend on each other."""
    default = default_config(config_class)
    for keep in ((), ("layer|depth",), ("head",), ("layer|depth", "head"), ("head", "hidden_size|dim|d_model")):
        try:
            yield config_class(**copy.deepcopy(shrunk(default.to_dict(), keep)))
        except Exception:
            continue
    yield default


def skeletons(model_class, candidates=None):
    """The class on the meta device, with each config that it takes."""
    for config in configs(model_class.config_class) if candidates is None else candidates:
        try:
            with torch.device("meta"), initialization.no_init_weights():
                model = model_class(copy.deepcopy(config))
        except Exception:
            continue
        yield model


def _size(model):
    return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))


def _leaves(settings, path=()):
    for key, value in settings.items():
        yield from _leaves(value, (*path, key)) if isinstance(value, dict) else [((*path, key), value)]


def _one_by_one(model_class):
    """Where no set of changes works at once, keep each that the class still takes."""
    settings, model = default_config(model_class.config_class).to_dict(), None
    changed = [
        (path, v) for (path, v), old in zip(_leaves(shrunk(settings)), _leaves(settings), strict=True) if v != old[1]
    ]
    for inside in dict.fromkeys(path[:-1] for path, _ in changed):
        own = [change for change in changed if change[0][:-1] == inside]
        layers = [
            change for change in own if isinstance(change[1], list) or re.search(LIMITS[1][0], str(change[0][-1]))
        ]
        for changes in (own, layers, *([change] for change in own * 2)):
            trial = copy.deepcopy(settings)
            for (*path, key), value in changes:
                functools.reduce(dict.get, path, trial)[key] = value
            with contextlib.suppress(Exception):
                if trial != settings:
                    model = next(skeletons(model_class, [model_class.config_class(**copy.deepcopy(trial))]))
                    settings = trial
    if model is not None:
        yield model


def tiny(model_class):
    """A model in which no two tensors are alike, or None if the family cannot be made small."""
    for skeleton in itertools.chain(skeletons(model_class), _one_by_one(model_class)):
        if _size(skeleton) <= MAX_PARAMETERS:
            model = model_class(skeleton.config)
            for parameter in model.parameters():
                if parameter.is_floating_point():
                    parameter.data.normal_()
            return model
    return None
