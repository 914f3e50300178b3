"""The examples, as a user meets them: on private disks, killed in a save, resumed on more ranks, exported, loaded.

They run on tiny models. With SHARDWRIGHT_REAL_MODELS=1 they download and use the ones that the examples name.
"""

import functools
import os
import signal
import sys
from importlib import import_module
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf

from tests.cases import ROOT
from tests.live.devices import lightning_placement
from tests.live.mounts import private_mount, require_mounts

EXAMPLES = ROOT / "examples"
REAL = {"with_trainer": "google/flan-t5-small", "with_lightning": "distilbert/distilgpt2"}
CLASSES = {"with_trainer": hf.AutoModelForSeq2SeqLM, "with_lightning": hf.AutoModelForCausalLM}
NODES = ["node0", "node1"]


def pretrained(example, folder):
    if os.environ.get("SHARDWRIGHT_REAL_MODELS"):
        hf.AutoTokenizer.from_pretrained(REAL[example])
        CLASSES[example].from_pretrained(REAL[example])
        return REAL[example]
    words = ["<pad>", "</s>", "What", "is", "plus", "?", *map(str, range(100))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>").save_pretrained(folder)
    if example == "with_trainer":
        config = hf.T5Config(vocab_size=len(words), d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
        config.decoder_start_token_id = 0
    else:
        config = hf.GPT2Config(vocab_size=len(words), n_embd=8, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    CLASSES[example].from_config(config).save_pretrained(folder)
    return str(folder)


def probe(model):
    tokens = torch.tensor([[2, 3, 18, 4, 36, 5]], device=next(model.parameters()).device)
    model.eval()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the order of a sum depends on it
    try:
        with torch.no_grad():
            return model(input_ids=tokens, labels=tokens).logits.cpu()
    finally:
        torch.set_num_threads(threads)


def run_example(example, model, *flags, die_in_step=None):
    """In a rank. Returns the live model's logits."""
    from lightning.pytorch import strategies

    from shardwright.runs.commit import name_of_staged
    from shardwright.storage import disk

    if example == "with_lightning":
        private_mount(Path.cwd().parent / "mounted")()
        strategies.DeepSpeedStrategy = functools.partial(strategies.DeepSpeedStrategy, **lightning_placement())
    create = disk.create

    def create_or_die(path, mode):
        descriptor = create(path, mode)
        folders = " ".join(map(name_of_staged, path.parents))
        if "optim_states" in path.name and any(f"step{sign}{die_in_step}" in folders for sign in ("", "=")):
            os.kill(os.getpid(), signal.SIGKILL)
        return descriptor

    disk.create = create_or_die
    sys.path.insert(0, str(EXAMPLES))
    engine = import_module(example).main([model, "run", *flags])
    return probe(engine.module.lm if example == "with_lightning" else engine)


@pytest.mark.parametrize("example", REAL)
@pytest.mark.sample(1)
def test_from_a_kill_to_a_model_that_generates(jobs, cli, tmp_path, example):
    base, lightning = pretrained(example, tmp_path / "base"), example == "with_lightning"
    if lightning:
        require_mounts(tmp_path / "mounted")
    killed = jobs.attempt(run_example, 2, example, base, die_in_step=4, nodes=NODES, timeout=900)
    assert -signal.SIGKILL in [rank.status for rank in killed], killed[0].describe()

    job = jobs.start(run_example, 4, example, base, "--resume", nodes=NODES[::-1], timeout=1800)
    live = job.results()[0]
    assert "was saved by 2 ranks" in job.output(0)

    first, second = (tmp_path / node / "run" for node in NODES)
    flags = ["--strip-prefix", "lm.", "--base", base] if lightning else []
    cli("verify", first, "--also", second)
    cli("export", first, tmp_path / "model", "--also", second, *flags)
    model, info = CLASSES[example].from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(probe(model), live)
    untrained = CLASSES[example].from_pretrained(base)
    assert model.num_parameters() == untrained.num_parameters()
    assert not torch.equal(probe(untrained), live)
    prompt = hf.AutoTokenizer.from_pretrained(tmp_path / "model")("What is 12 plus 30?", return_tensors="pt")
    assert model.generate(prompt.input_ids, max_new_tokens=3).numel()
