"""The weights that `from_pretrained` ties by itself.

A copy of a tied weight always loads, and a weight left out by mistake comes back random. So this
is a list of what is known to be tied again, and every other model keeps all of its names.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    """Model types that name their input embedding, and what they tie to it, alike."""

    embedding: str
    aliases: tuple[str, ...] = ("lm_head.weight",)
    bias: tuple[str, str] | None = None  # alias, source
    tied: str = ""  # types that tie unless the config says otherwise
    untied: str = ""  # types that tie only if the config says so


_T5_STACKS = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_BERT_BIAS = ("cls.predictions.decoder.bias", "cls.predictions.bias")

_FAMILIES = (
    Family(
        "model.embed_tokens.weight",
        tied="cohere cohere2 gemma gemma2 gemma3_text lfm2 smollm3 starcoder2 xglm",
        untied="deepseek_v2 deepseek_v3 exaone4 falcon_h1 glm glm4 glm4_moe gpt_oss granite "
        "granitemoe jamba llama llama4_text ministral3 mistral mixtral olmo olmo2 olmo3 olmoe "
        "phi phi3 qwen2 qwen2_moe qwen3 qwen3_5_text qwen3_moe qwen3_next stablelm",
    ),
    Family(
        "model.language_model.embed_tokens.weight",
        tied="gemma3 paligemma",
        untied="gemma4 internvl llava llava_next llava_onevision mistral3 qwen2_5_vl qwen2_vl qwen3_5 qwen3_vl",
    ),
    Family("transformer.wte.weight", tied="gpt2 gpt_bigcode gpt_neo", untied="codegen gptj"),
    Family("transformer.word_embeddings.weight", tied="bloom falcon"),
    Family("gpt_neox.embed_in.weight", untied="gpt_neox"),
    Family("backbone.embeddings.weight", tied="mamba"),
    Family("model.decoder.embed_tokens.weight", tied="opt"),
    Family("model.decoder.embed_tokens.weight", ("proj_out.weight",), tied="whisper"),
    Family("shared.weight", ("lm_head.weight", *_T5_STACKS), tied="t5", untied="longt5 mt5 umt5"),
    Family(
        "model.shared.weight",
        ("lm_head.weight", *(f"model.{name}" for name in _T5_STACKS)),
        tied="bart blenderbot m2m_100 mbart pegasus plbart",
    ),
    Family(
        "bert.embeddings.word_embeddings.weight",
        ("cls.predictions.decoder.weight",),
        _BERT_BIAS,
        tied="bert big_bird megatron-bert",
    ),
    Family(
        "roberta.embeddings.word_embeddings.weight",
        ("lm_head.decoder.weight",),
        ("lm_head.decoder.bias", "lm_head.bias"),
        tied="camembert roberta xlm-roberta",
    ),
    Family(
        "albert.embeddings.word_embeddings.weight",
        ("predictions.decoder.weight",),
        ("predictions.decoder.bias", "predictions.bias"),
        tied="albert",
    ),
    Family(
        "distilbert.embeddings.word_embeddings.weight",
        ("vocab_projector.weight",),
        tied="distilbert",
    ),
    Family("electra.embeddings.word_embeddings.weight", ("generator_lm_head.weight",), tied="electra"),
    Family("model.embeddings.tok_embeddings.weight", ("decoder.weight",), tied="modernbert"),
)

FAMILIES = {kind: family for family in _FAMILIES for kind in f"{family.tied} {family.untied}".split()}


def family_of(config: Mapping[str, Any]) -> Family | None:
    """The family of a built-in model. A model with code of its own may do anything."""
    return None if config.get("auto_map") else FAMILIES.get(config.get("model_type", ""))


def declared_ties(config: Mapping[str, Any]) -> dict[str, str]:
    """Each alias that is tied on loading, with the name that transformers saves instead."""
    family = family_of(config)
    if family is None:
        return {}
    if not _ties_embeddings(config, family):
        # The setting governs only T5's head: its two stacks share one embedding regardless.
        return {alias: family.embedding for alias in family.aliases if alias in _T5_STACKS}
    ties = dict.fromkeys(family.aliases, family.embedding)
    if family.bias:
        ties[family.bias[0]] = family.bias[1]
    return ties


def retied(tied: Mapping[str, str], config: Mapping[str, Any]) -> set[str]:
    """The names that a folder can leave out, given the live model's ties as alias -> owner.

    What stays is the name that transformers saves, so the result may hold an owner.
    """
    return {
        alias for alias, source in declared_ties(config).items() if tied.get(alias, alias) == tied.get(source, source)
    }


def _ties_embeddings(config: Mapping[str, Any], family: Family) -> bool:
    # transformers 4 reads a multimodal model's text config, and 5 its top level.
    text = config.get("text_config")
    if isinstance(text, Mapping) and text.get("tie_word_embeddings") is False:
        return False
    return config.get("tie_word_embeddings", config["model_type"] in family.tied.split()) is True
