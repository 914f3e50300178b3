"""The command's output, and the report."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from shardwright import doctor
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
        "CUDA out of memory ``` \x1b[31mfrom-the-environment-1\x07 from-the-script-2",
    ]
    Path("logs/node0.log").write_text("\n".join(lines))
    arguments = ["doctor", "--script", "job.sh", "--report", "r.md", "--checkpoint", EXAMPLE, "--logs", "logs"]
    cli(*arguments, status=1)
    text = Path("r.md").read_text()
    for part in ("python 3.", "CPU", "NCCL_DEBUG=INFO", "--num_gpus=2", '"stage": 2', "step: 3", "flag-after-script"):
        assert part in text
    assert "CUDA out of memory: on 1 line, first 1 from the end" in text
    assert "from-the" not in text
    assert "already exists" in cli(*arguments, status=1).stderr
    assert "wrote r.md" in cli(*arguments, "--force", status=1).stderr


def test_a_report_is_written_although_its_parts_are_missing():
    text = doctor(report=True, config="gone.json", checkpoint="gone", logs="gone.log").report
    assert "(a file that was not read)" in text
    assert "cannot be inspected (not-found)" in text
    assert "cannot be read: No such file" in text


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
        "export GREETING={}",
        "curl -u alice:{} https://example.invalid",
        "deepspeed --num_gpus {} train.py",
        "deepspeed train.py --{0} --num_gpus=2 --deepspeed {0}.json",
        "using ghp_{}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
        "{}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_no_secret_is_shown_wherever_it_stands(text, monkeypatch):
    text = text.format(SECRET)
    for name in ("NCCL_DEBUG", f"NCCL_{SECRET}"):
        monkeypatch.setenv(name, text)
    config = {"zero_optimization": {"stage": 2, "sub_group_size": text, text: 1}, "wandb": {"team": text}, text: text}
    Path("c.json").write_text(json.dumps(config))
    for name in (f"{SECRET}.sh", f"{SECRET}.log", "hosts"):
        Path(name).write_text(f"{text}\ndeepspeed train.py\n")
    given = {"script": f"{SECRET}.sh", "logs": f"{SECRET}.log", "checkpoint": SECRET}
    report = doctor(f"deepspeed train.py {text}", config="c.json", hostfile="hosts", report=True, **given).report
    assert SECRET[:8] not in report
    assert '"stage": 2' in report
