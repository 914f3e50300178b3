"""Real stacks, each killed in a save and restarted on another number of ranks. `make stacks` installs them."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import shardwright
from tests.live.harness import HOST, reserve_port
from tests.live.server import environment
from tests.stacks.rank import PROBE

HERE = Path(__file__).parent
RUN = ["-m", "shardwright.run", "--background"]
OFFLINE = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1")
OFFLINE |= {"WANDB_MODE": "disabled", "GRADIO_ANALYTICS_ENABLED": "False", "USE_HF": "1"}


def needs(package):
    asked = package in os.environ.get("STACK", "")  # then its absence is a failure
    return pytest.mark.skipif(not (asked or find_spec(package)), reason=f"`make stacks` installs {package}")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A tiny model with its tokenizer, and a ZeRO-3 config."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    monkeypatch.chdir(tmp_path)
    words = ["<pad>", "</s>", "<unk>", *(f"a{i}" for i in range(13))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["tie_word_embeddings"] = True  # TRL's own fused head fails at stage 3 without
    config = LlamaConfig(vocab_size=len(words), pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes)
    LlamaForCausalLM(config).save_pretrained("model")
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    zero = {"stage": 3, "reduce_bucket_size": 10_000}
    Path("ds.json").write_text(json.dumps(dict.fromkeys(automatic, "auto") | {"zero_optimization": zero}))


def launch(words, ranks, **more):
    """Returns the finished process, and the live model's logits by step."""
    variables = environment() | OFFLINE | more | {"STACK_UNDER_TEST": "1", "HF_HOME": str(Path("cache").absolute())}
    variables["PYTHONPATH"] = f"{HERE / 'site'}:{variables['PYTHONPATH']}"
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    with reserve_port() as port:
        place = {"MASTER_ADDR": HOST, "MASTER_PORT": port.getsockname()[1], "NPROC_PER_NODE": ranks}
        place |= {f"PET_{name}": value for name, value in place.items()}  # torchrun's own
        variables |= {name: str(value) for name, value in place.items()}
        done = subprocess.run(
            [sys.executable, *map(str, words)], env=variables, capture_output=True, text=True, timeout=900
        )
    records = Path("logits.jsonl")
    assert records.exists(), done.stdout + done.stderr
    logits = {step: torch.tensor(values) for step, values in map(json.loads, records.read_text().splitlines())}
    records.unlink()
    return done, logits


def kill_restart_and_export(words, torn=4, **variables):
    from transformers import AutoModelForCausalLM

    killed, before = launch(words, 2, KILL_IN=f"checkpoint-{torn}", **variables)
    assert "SIGKILL" in killed.stderr, killed.stdout + killed.stderr
    assert not Path(f"run/checkpoint-{torn}/latest").exists()

    done, after = launch(words, 1, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Nothing was attached" not in done.stderr
    assert list(after) == list(range(torn - 2, 7))
    torch.testing.assert_close(after[torn - 2], before[torn - 2])
    assert not torch.allclose(after[6], after[4], atol=1e-3)

    shardwright.export("run", "exported")
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained("exported")(torch.tensor(PROBE)).logits
    torch.testing.assert_close(logits, after[6])


@needs("trl")
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_trl(method):
    kill_restart_and_export(["-m", "torch.distributed.run", *RUN, HERE / "train_trl.py", method])


@needs("llamafactory")
@pytest.mark.parametrize("torn", [2, 4])
def test_llamafactory(torn):
    Path("data").mkdir()
    rows = [{"instruction": f"a{i % 7} a{i % 5}", "input": "", "output": "a1 a2"} for i in range(64)]
    Path("data/rows.json").write_text(json.dumps(rows))
    Path("data/dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.json"}}))
    Path("sft.yaml").write_text(
        """
        model_name_or_path: model
        stage: sft
        do_train: true
        finetuning_type: full
        deepspeed: ds.json
        dataset: rows
        template: empty
        output_dir: run
        per_device_train_batch_size: 2
        max_steps: 6
        save_steps: 2
        learning_rate: 0.01
        optim: adamw_torch
        dataloader_pin_memory: false
        report_to: none
        """
    )
    kill_restart_and_export([*RUN, "-m", "llamafactory.cli", "train", "sft.yaml"], torn, FORCE_TORCHRUN="1")
