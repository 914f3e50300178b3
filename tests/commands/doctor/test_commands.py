"""Launch commands and hostfiles."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright import doctor
from tests.commands.doctor.conftest import found

CORRECT = [
    ("deepspeed train.py --deepspeed ds.json", None),
    ("deepspeed --num_gpus=8 train.py --deepspeed ds.json --log_level info --include 'layer.*'", 8),
    ("deepspeed --num_gpus 2 --master_port 29501 --module shardwright.run train.py", 2),
    ("deepspeed -H hosts train.py", 8),
    ("deepspeed --hostfile hosts --num_nodes 1 --num_gpus 2 train.py --num_gpus 2", 2),
    ("deepspeed --hostfile=hosts --include=a@b:0,2 train.py", 6),
    ("deepspeed --hostfile=hosts --exclude=b:1 train.py", 7),
    ("deepspeed --hostfile hosts --no_ssh --node_rank 1 --master_addr a train.py", 8),
    ("deepspeed --include localhost:2,3 train.py", 2),
    ("CUDA_VISIBLE_DEVICES=2,3 deepspeed train.py", 2),
    ("CUDA_VISIBLE_DEVICES=0,1 deepspeed --num_gpus 2 train.py", 2),
    ("torchrun --standalone --nproc-per-node 8 train.py --deepspeed ds.json", 8),
    ("torchrun --nnode 1 --nproc_per_node 4 -m shardwright.run train.py --lr 1e-4", 4),
    ("torchrun --nnodes 2 --nproc_per_node 8 --node_rank 1 --master_addr a train.py", 16),
    ("torchrun --nnodes 1:4 --nproc_per_node gpu --rdzv_backend c10d --rdzv_endpoint a:1 train.py", None),
    ("env A=1 nohup python3 -u -m torch.distributed.run --nproc_per_node=2 train.py", 2),
    ("conda run -n deepspeed torchrun --nproc_per_node=2 train.py", 2),
    ("accelerate launch --num-processes 4 --use_deepspeed --zero_stage 2 train.py --mixed_precision bf16", 4),
    ("accelerate launch --config_file acc.yaml --machine_rank 1 --main_process_ip a -m shardwright.run train.py", 8),
    ("accelerate launch --num_processes 2 --gpu_ids 2,3 train.py --config_file recipe.yaml", 2),
    ("srun -N2 --ntasks-per-node 6 --gres=gpu:6 python lit.py", 12),
    ("srun -lK -N 2 --ntasks-per-node=4 --gpus-per-node=4 python -m shardwright.run train.py", 8),
    ("srun -N2 --gres gpu:4 torchrun --nnodes 2 --nproc_per_node 4 --rdzv_backend c10d --rdzv_endpoint a train.py", 8),
    ("python cli.py fit --trainer.devices 4 --trainer.num_nodes 1", 4),
    ("mpirun -np 8 python train.py --deepspeed ds.json", None),
]


@pytest.mark.parametrize(("line", "ranks"), CORRECT)
def test_a_correct_command_has_no_finding(line, ranks):
    for command in (line, shlex.split(line)):
        result = doctor(command)
        assert result.findings == ()
        assert [launch.world_size for launch in result.launches] == [ranks]


MISTAKES = [
    ("deepspeed train.py --num_gpus=8 --lr 1", "flag-after-script", "deepspeed --num_gpus=8 train.py --lr 1"),
    (
        "deepspeed x.py --hostfile hosts --num_nodes 2",
        "flag-after-script",
        "deepspeed --hostfile=hosts --num_nodes=2 x.py",
    ),
    ("deepspeed x.py --include localhost:1", "flag-after-script", "deepspeed --include=localhost:1 x.py"),
    ("torchrun x.py --nproc-per-node 8 'a b'", "flag-after-script", "torchrun --nproc_per_node=8 x.py 'a b'"),
    (
        "torchrun -m shardwright.run x.py --nproc_per_node=2",
        "flag-after-script",
        "torchrun --nproc_per_node=2 -m shardwright.run x.py",
    ),
    (
        "accelerate launch x.py --multi_gpu --num_processes 2",
        "flag-after-script",
        "accelerate launch --multi_gpu --num_processes=2 x.py",
    ),
    ("deepspeed --num-gpus 8 x.py", "unknown-flag", "deepspeed --num_gpus 8 x.py"),
    ("deepspeed --nproc_per_node=8 x.py", "unknown-flag", "deepspeed --num_gpus=8 x.py"),
    ("deepspeed -m shardwright.run x.py", "unknown-flag", "deepspeed --module shardwright.run x.py"),
    ("torchrun --deepspeed ds.json x.py", "unknown-flag", "torchrun x.py --deepspeed ds.json"),
    ("deepspeed --num_gpus 2 --include localhost:0,1 x.py", "flag-clash", "deepspeed --include localhost:0,1 x.py"),
    ("accelerate launch --multi_gpu --use_deepspeed x.py", "flag-clash", "accelerate launch --use_deepspeed x.py"),
    ("deepspeed --hostfile gone x.py", "hostfile-missing", "deepspeed x.py"),
    ("deepspeed -H hosts --num_nodes 4 x.py", "node-count", "deepspeed -H hosts --num_nodes=2 x.py"),
    ("deepspeed -H hosts --num_gpus 8 x.py", "process-count", "deepspeed -H hosts --num_gpus=4 x.py"),
    ("deepspeed -H hosts --include c x.py", "hostfile", "deepspeed -H hosts x.py"),
    (
        "CUDA_VISIBLE_DEVICES=2,3 deepspeed --num_gpus 2 x.py",
        "visible-devices",
        "CUDA_VISIBLE_DEVICES=2,3 deepspeed x.py",
    ),
    (
        "CUDA_VISIBLE_DEVICES=2,3 deepspeed -i localhost:0 x.py",
        "visible-devices",
        "CUDA_VISIBLE_DEVICES=2,3 deepspeed --include=localhost:2 x.py",
    ),
    (
        "CUDA_VISIBLE_DEVICES=0 torchrun --nproc_per_node 2 x.py",
        "visible-devices",
        "CUDA_VISIBLE_DEVICES=0 torchrun --nproc_per_node=1 x.py",
    ),
    (
        "CUDA_VISIBLE_DEVICES=2,3 accelerate launch --gpu_ids 0,1 x.py",
        "visible-devices",
        "CUDA_VISIBLE_DEVICES=2,3 accelerate launch --gpu_ids=2,3 x.py",
    ),
    (
        "python -u train.py --deepspeed ds.json",
        "no-launcher",
        "torchrun --nproc_per_node=gpu train.py --deepspeed ds.json",
    ),
    (
        "torchrun --nnodes 2 --node_rank 2 --master_addr a x.py",
        "node-rank",
        "torchrun --nnodes 2 --node_rank=1 --master_addr a x.py",
    ),
    ("srun -N2 -n2 --gres=gpu:6 python lit.py", "tasks", "srun --ntasks-per-node=6 -N2 --gres=gpu:6 python lit.py"),
]


@pytest.mark.parametrize(("line", "code", "fix"), MISTAKES)
def test_a_mistake_comes_with_a_line_that_passes(line, code, fix):
    result = doctor(shlex.split(line))
    assert [(each.severity, each.code, each.fix) for each in result.findings] == [("error", code, fix)]
    assert not result.ok
    assert doctor(fix).findings == ()


def test_a_flag_that_the_script_declares_too_is_only_a_warning():
    Path("own.py").write_text("parser.add_argument('--num_gpus')")
    assert found(doctor("deepspeed own.py --num_gpus 2")) == [("warning", "flag-after-script")]


def test_an_abbreviation_that_only_some_pythons_take():
    (finding,) = doctor("torchrun --nproc=2 x.py").findings
    assert (finding.severity, finding.fix) == ("warning", "torchrun --nproc_per_node=2 x.py")


def test_the_shell_that_asks_lends_its_devices_and_its_allocation(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    assert found(doctor("deepspeed --num_gpus 2 x.py")) == [("error", "visible-devices")]
    assert found(doctor("torchrun x.py")) == [("warning", "idle-gpus")]
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    assert found(doctor("srun torchrun --nproc_per_node 2 x.py")) == [("error", "node-count")]


def test_a_hostfile_that_the_command_does_not_name():
    assert doctor("deepspeed x.py", hostfile="hosts").findings[0].fix == "deepspeed --hostfile=hosts x.py"
    assert found(doctor("deepspeed --num_nodes 2 x.py")) == [("error", "hostfile-missing")]
    assert found(doctor(hostfile="gone")) == [("error", "hostfile")]


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("b", "b slots=4"),
        ("b:4", "b slots=4"),
        ("b slots = 4", "b slots=4"),
        ("b slot=4", "b slots=4"),
        ("b slots=0", "b slots=4"),
        ("a slots=4", "a slots=4"),
        ("b[1-2] slots=4", "b1 slots=4\nb2 slots=4"),
    ],
)
def test_a_hostfile_line_that_deepspeed_cannot_use(line, fix):
    Path("hosts").write_text(f"a slots=4\n{line}\n")
    for result in (doctor(hostfile="hosts"), doctor("deepspeed -H hosts x.py")):
        assert [(each.severity, each.file, each.line, each.fix) for each in result.findings] == [
            ("error", "hosts", 2, fix)
        ]


def test_an_encoding_is_an_error_once_deepspeed_is_known_to_read_it():
    Path("hosts").write_text("a slots=4\r\n", encoding="utf-8-sig")
    assert found(doctor(hostfile="hosts"), "error", "warning", "note") == [("note", "encoding")]
    assert found(doctor("deepspeed -H hosts x.py", hostfile="hosts")) == [("error", "encoding")]


PIECES = r"""deepspeed torchrun srun sbatch bash -c eval python -m x.py lit.py hosts ds.json acc.yaml -N2 -n 0 2 -1 -- -
--hostfile --num_gpus --nnodes --nnodes=2 --node_rank --include --config_file --num_machines --gpu_ids --deepspeed
--gres=gpu:2 --no_ssh --launcher $A ${A:-$A} A= A=( ) $(( )) $( ` " ' \ ; && | < << > # if fi for done export cd é"""


@given(
    st.lists(
        st.lists(st.sampled_from([*PIECES.split(), "accelerate launch", "\n"]), max_size=9).map(" ".join),
        min_size=3,
        max_size=3,
    )
)
def test_any_text_gets_findings_and_never_an_exception(lines):
    for launcher, line in zip(("", "srun -N2 torchrun", "deepspeed"), lines, strict=True):
        result = doctor(f"{launcher} {line}")
        assert result.ok == (not found(result, "error"))
