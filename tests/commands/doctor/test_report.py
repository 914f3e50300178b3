"""The command's output, and the report."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from shardwright import doctor
from shardwright.commands.doctor.secrets import redact
from tests.cases import ROOT

EXAMPLE = ROOT / "examples" / "tiny-run"


def test_text_json_and_exit_status(cli):
    assert "--script" in cli("doctor").stdout
    assert "0 errors, 0 warnings" in cli("doctor", "--config", "ds.json", "--hostfile", "hosts").stdout
    wrong = ["deepspeed", "train.py", "--num_gpus=8", "--json"]
    assert "\n    deepspeed --num_gpus=8 train.py --json\n" in cli("doctor", "--", *wrong, status=1).stdout
    result = json.loads(cli("doctor", "--json", "--", *wrong, status=1).stdout)
    assert (result["version"], result["ok"], result["findings"][0]["code"]) == (1, False, "flag-after-script")
    cli("doctor", "--gpu", "Voodoo2", status=2)
    cli("doctor", "--logs", ".", status=2)


def test_it_needs_no_framework():
    code = """import sys
sys.modules.update(dict.fromkeys(["torch", "deepspeed", "accelerate", "transformers", "lightning"]))
from shardwright.cli.main import main
main()"""
    arguments = ["doctor", "--config", "acc.yaml", "--report", "--checkpoint", EXAMPLE, "--", "deepspeed", "train.py"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "world size: 2" in done.stdout


def test_the_report_holds_what_is_asked_for_and_no_secret(cli, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "from-the-environment-1")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    Path("job.sh").write_text(
        "export WANDB_API_KEY=from-the-script-2\ndeepspeed x.py --deepspeed ds.json -r $WANDB_API_KEY --num_gpus 2"
    )
    Path("logs").mkdir()
    lines = [
        *(f"step {n}" for n in range(20_000)),
        "10%\r100%",
        "``` \x1b[31mfrom-the-environment-1\x07 from-the-script-2",
    ]
    Path("logs/node0.log").write_text("\n".join(lines))
    arguments = ["doctor", "--script", "job.sh", "--report", "r.md", "--checkpoint", EXAMPLE, "--logs", "logs"]
    cli(*arguments, status=1)
    text = Path("r.md").read_text()
    for part in (
        "python 3.",
        "CPU",
        "NCCL_DEBUG=INFO",
        "deepspeed x.py",
        '"stage": 2',
        "step: 3",
        "step 19999\n100%\n",
    ):
        assert part in text
    assert "step 100\n" not in text
    assert "from-the" not in text
    assert text.endswith("``` <removed>\\x07 <removed>\n````\n")
    assert "already exists" in cli(*arguments, status=1).stderr
    assert "wrote r.md" in cli(*arguments, "--force", status=1).stderr


def test_a_report_is_written_although_its_parts_are_missing():
    text = doctor(report=True, config="gone.json", checkpoint="gone", logs="gone.log").report
    assert "there is no such config file" in text
    assert "gone.log cannot be read" in text


SECRET = "s3cr3tV4lu3" * 2


@pytest.mark.parametrize(
    "text",
    [
        "export HF_TOKEN={}",
        'AWS_SECRET_ACCESS_KEY="{} and more"',
        "HF_TOKEN=${{HF_TOKEN:-{}}}",
        "--hub_token {} --lr 1",
        "--api-key={}",
        "--password \\\n  '{}'",
        "cmd = ['x.py', '--hub_token', '{}']",
        '{{"comet": {{"api_key": "{}"}}}}',
        "TrainingArguments(hub_token='{}')",
        "password: {}",
        "-H 'Authorization: Bearer {}'",
        "https://me:{}@example.org/repo.git",
        "https://example.org/blob?sv=1&sig={}",
        "wandb login --relogin {}",
        "using hf_{}",
        "using ghp_{}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
        "{}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_secrets_are_removed(text):
    (cleaned,) = redact([text.format(SECRET)], {})
    assert SECRET[:8] not in cleaned
    assert "<removed>" in cleaned


def test_ordinary_settings_stay():
    text = "--tokenizer gpt2 --max_tokens 64 --eos_token '</s>' --hub_token $HF_TOKEN use_auth_token=True /home/me"
    assert redact([text], {"PWD": "/home/me"}) == [text]
