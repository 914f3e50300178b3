"""The ten-minute start, command by command. With SHARDWRIGHT_REAL_MODELS=1 it downloads the model that it names."""

import os
import shutil

import pytest
import tokenizers
import torch
import transformers as hf

from tests import manual
from tests.cases import ROOT


def small_model(folder):
    """Wide enough to learn the sentence in the example's 20 steps."""
    text = "The lighthouse keeper counts seven green boats before breakfast. and some other words"
    words = ["<end>", *(f"▁{word}" for word in text.split())]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<end>"))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Replace("▁", " ")
    hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=len(words), n_embd=256, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    hf.GPT2LMHeadModel(config).save_pretrained(folder)


@pytest.mark.slow
def test_the_start_ends_with_a_model_that_generates(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    variables = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "0"}
    if not os.environ.get("SHARDWRIGHT_REAL_MODELS"):
        small_model(tmp_path / "distilbert/distilgpt2")  # a folder goes before the Hub's model of that name
        variables["HF_HUB_OFFLINE"] = "1"
    blocks = manual.blocks(ROOT / "docs/start.md", "console")
    assert "lighthouse" in blocks[-1]
    for block in blocks:
        manual.follow(block, tmp_path, **variables)
