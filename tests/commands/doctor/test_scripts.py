"""Batch scripts."""

import subprocess
from pathlib import Path

import pytest

from shardwright import doctor
from shardwright.commands.doctor.reading.shell import read_commands
from shardwright.commands.doctor.reading.variables import Variables
from tests.commands.doctor.conftest import batch, check_script, found

TWO = "--nodes=2 --ntasks-per-node=1 --gres=gpu:4"
HEAD = "HEAD=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)\n"
TORCHRUN = "torchrun --nnodes=2 --nproc_per_node=4 --master_addr=a"
C10D = "torchrun --nnodes 2 --nproc_per_node 4 --rdzv_backend c10d --rdzv_endpoint a:1"

CORRECT = {
    "torchrun with a rendezvous": (
        TWO,
        """module load cuda  # it's needed
nodes=( $( scontrol show hostnames $SLURM_JOB_NODELIST ) )
ip=$(srun --nodes=1 --ntasks=1 -w "${nodes[0]}" hostname --ip-address)
python prepare.py
srun torchrun --nnodes $SLURM_NNODES --nproc_per_node $SLURM_GPUS_ON_NODE \\
    --node_rank $SLURM_NODEID --rdzv_backend c10d --rdzv_endpoint $ip:29500 \\
    -m shardwright.run train.py --deepspeed ds.json 2>&1 | tee log""",
    ),
    "torchrun in single quotes": (TWO, f"srun bash -c '{TORCHRUN} --node_rank=$SLURM_PROCID train.py'"),
    "torchrun in a script of its own": (TWO, "export GPUS=4\nsrun --label bash worker.sh"),
    "torchrun from an array": (
        TWO,
        f'ARGS=(\n  {C10D[9:]}  # meet\n)\nARGS+=(--tee 3)\nsrun torchrun "${{ARGS[@]}}" train.py',
    ),
    "torchrun in a container": (TWO, f"srun singularity exec --nv image.sif {C10D} train.py"),
    "accelerate from variables": (
        TWO,
        HEAD
        + """GPUS=${GPUS:-4}
export LAUNCHER="accelerate launch --config_file acc.yaml \\
    --num_processes $(expr $SLURM_NNODES \\* $GPUS) --main_process_ip $HEAD \\
    --machine_rank \\$SLURM_PROCID --role \\$(hostname -s): --tee 3"
SRUN_ARGS="--wait=60 --kill-on-bad-exit=1"
srun $SRUN_ARGS --jobid $SLURM_JOB_ID bash -c "$LAUNCHER train.py" """,
    ),
    "deepspeed over ssh": (
        TWO,
        "scontrol show hostnames | sed 's/$/ slots=4/' > hostfile\ndeepspeed --hostfile hostfile train.py",
    ),
    "deepspeed on each node": (
        TWO,
        "srun bash -c 'deepspeed -H hosts --no_ssh --node_rank $SLURM_NODEID --master_addr a train.py'",
    ),
    "deepspeed on one node": ("-N1 --gpus=a100:8", "cat <<EOF\nit's torchrun x.py --nnodes 2\nEOF\ndeepspeed train.py"),
    "srun alone": ("-N2 --ntasks=8 --gpus-per-node=4", "srun python -m shardwright.run train.py --deepspeed ds.json"),
    "Lightning": ("--nodes=2 --ntasks-per-node=6 --gres=gpu:6", "srun -N1 -n1 python prepare.py\nsrun python lit.py"),
    "Lightning that spawns": ("--gres=gpu:4", "python cli.py fit --trainer.devices=4"),
    "a loop over the nodes": (TWO, f"for i in 0 1; do\n srun -N1 -n1 {TORCHRUN} --node_rank=$i train.py &\ndone\nwait"),
    "a count set in a branch": (
        TWO,
        f"if [ -f big ]; then N=8; else N=2; fi\nsrun {C10D} --nproc_per_node $N train.py",
    ),
    "flags from another file": (TWO, "source flags.sh\nsrun torchrun $FLAGS train.py"),
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_script_has_no_finding(name):
    Path("worker.sh").write_text(
        "torchrun --nnodes 2 --nproc_per_node $GPUS --master_addr a --node_rank $SLURM_NODEID train.py"
    )
    result = check_script(*CORRECT[name])
    assert result.findings == ()
    assert len(result.launches) == 1


RANKED = f'srun bash -c "{TORCHRUN} --node_rank=\\$SLURM_NODEID train.py"'
ACCELERATE = "accelerate launch --config_file acc.yaml"
MEET = "--rdzv_backend c10d --main_process_ip a"

MISTAKES = {
    "rank expanded early": (TWO, f"srun {TORCHRUN} --node_rank=$SLURM_NODEID train.py", "node-rank", RANKED),
    "rank in double quotes": (
        TWO,
        f'srun bash -c "{TORCHRUN} --node_rank $SLURM_PROCID train.py"',
        "node-rank",
        RANKED,
    ),
    "rank through a variable": (
        TWO,
        f"export R=$SLURM_PROCID\nsrun bash -c '{TORCHRUN} --node_rank $R train.py'",
        "node-rank",
        RANKED,
    ),
    "rank never expanded": (TWO, f"srun {TORCHRUN} --node_rank=\\$SLURM_NODEID train.py", "node-rank", RANKED),
    "one rank for all": (TWO, f"srun {TORCHRUN} --node_rank 0 train.py", "node-rank", RANKED),
    "Accelerate's rank": (
        TWO,
        HEAD
        + "srun accelerate launch --config_file acc.yaml --main_process_ip $HEAD --machine_rank $SLURM_PROCID train.py",
        "node-rank",
        f'srun bash -c "{ACCELERATE} --main_process_ip $HEAD --machine_rank=\\$SLURM_NODEID train.py"',
    ),
    "no srun": (TWO, f"{C10D} train.py", "no-srun", f"srun {C10D} train.py"),
    "no srun, static": (TWO, f"{TORCHRUN} --node_rank $SLURM_NODEID train.py", "no-srun", RANKED),
    "no srun, deepspeed": (TWO, "deepspeed train.py", "no-srun", None),
    "no srun, accelerate": (TWO, "accelerate launch --use_deepspeed train.py", "no-srun", None),
    "no srun, Lightning": ("-N2 --ntasks-per-node=6 --gres=gpu:6", "python lit.py", "no-srun", "srun python lit.py"),
    "deepspeed under srun": (TWO, "srun deepspeed -H hosts train.py", "tasks", None),
    "deepspeed under srun with no hostfile": (TWO, "srun deepspeed train.py", "node-count", None),
    "nnodes left out": (TWO, "srun torchrun --nproc_per_node 4 train.py", "node-count", None),
    "no address": (
        TWO,
        "srun bash -c 'torchrun --nnodes 2 --nproc_per_node 4 --node_rank $SLURM_NODEID train.py'",
        "address",
        None,
    ),
    "standalone": (TWO, f"srun {C10D} --standalone train.py", "address", f"srun {C10D} train.py"),
    "one process by default": (
        "--gres=gpu:6",
        "torchrun train.py",
        "idle-gpus",
        "torchrun --nproc_per_node=6 train.py",
    ),
    "more processes than GPUs": (
        "--gpus-per-node=2",
        "deepspeed --num_gpus 4 train.py",
        "process-count",
        "deepspeed --num_gpus=2 train.py",
    ),
    "num_processes for one node": (
        TWO,
        f"srun {ACCELERATE} --num_processes 4 {MEET} train.py",
        "idle-gpus",
        None,
    ),
    "Accelerate's pdsh": (
        TWO,
        f"srun accelerate launch --use_deepspeed --num_machines 2 --num_processes 8 {MEET} train.py",
        "hostfile-missing",
        None,
    ),
    "Lightning's nodes": (
        "-N2 --ntasks-per-node=4 --gres=gpu:4",
        "srun python cli.py --trainer.num_nodes 1",
        "node-count",
        "srun python cli.py --trainer.num_nodes=2",
    ),
    "a space after a backslash": ("-N1", "deepspeed train.py \\ \n --lr 1", "broken-line", "deepspeed train.py --lr 1"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_comes_with_a_line_that_passes(name):
    sbatch, body, code, fix = MISTAKES[name]
    result = check_script(sbatch, body)
    assert found(result) == [("error", code)]
    (finding,) = result.findings
    assert finding.fix == (fix or finding.fix)
    assert "train.py" in batch(sbatch, body).split("\n")[finding.line - 1] or "python" in body
    assert check_script(sbatch, finding.fix).findings == ()


@pytest.mark.parametrize(
    ("sbatch", "body", "tasks"),
    [
        ("--ntasks=1 --gres=gpu:6", "python cli.py --trainer.devices 6", 6),
        ("--ntasks-per-node=1 -N2 --gres=gpu:6", "srun python lit.py", 6),
        ("--ntasks=12 -N2 --gres=gpu:6", "srun python lit.py", 6),
        ("--ntasks-per-node=1 --gres=gpu:4", "srun python elsewhere.py", 4),
        ("--ntasks-per-node=4 -N2 --gres=gpu:4", f"srun {C10D} train.py", 1),
        ("--ntasks=4 -N1 --gres=gpu:4", "srun deepspeed train.py", 1),
        ("--ntasks-per-node=4 --gres=gpu:4", "srun accelerate launch --num_processes 4 train.py", 1),
    ],
)
def test_tasks_against_gpus(sbatch, body, tasks):
    (finding,) = check_script(sbatch, body).findings
    assert (finding.severity, finding.line, finding.fix) == ("error", 2, f"#SBATCH --ntasks-per-node={tasks}")
    corrected = " ".join([finding.fix.split()[1], *sbatch.split()[1:]])
    assert found(check_script(corrected, body if "srun" in body else f"srun {body}")) == []


def test_sbatch_lines_that_do_nothing():
    assert found(check_script("-N1", "set -e\n#SBATCH --gres=gpu:8\ndeepspeed train.py")) == [("error", "sbatch-line")]
    (finding,) = check_script("--nodes=$N", "deepspeed -H hosts train.py").findings
    assert finding.fix == 'sbatch --nodes="$N" job.sh'


def test_a_variable_that_the_inner_shell_never_gets():
    body = f"srun bash -c '{C10D} --rdzv_endpoint $HEAD train.py'"
    assert [finding.fix for finding in check_script(TWO, HEAD + body).findings] == ["export HEAD"]
    assert check_script(TWO, f"export {HEAD}{body}").findings == ()


def test_flags_of_sbatch_override_the_script():
    assert check_script("-N1 --gres=gpu:4", "torchrun --nproc_per_node 4 train.py").ok
    assert found(doctor(["sbatch", "-N", "2", "job.sh"])) == [("error", "no-srun")]


def test_scripts_that_cannot_be_read_or_run():
    Path("job.sh").write_bytes(batch("-N1", "deepspeed train.py").replace("\n", "\r\n").encode())
    assert found(doctor(script="job.sh")) == [("error", "encoding")]
    assert "line 3 is never closed" in check_script("-N1", 'deepspeed "train.py').findings[0].cause
    assert found(doctor(script="gone.sh")) == [("error", "script")]
    assert found(check_script("-N1", "$LAUNCHER")) == [("warning", "no-launch")]
    assert found(check_script(TWO, "python prepare.py\nsrun some-cli train")) == [("warning", "no-launch")]
    assert "over 3,000 commands" in check_script("-N1", "A=1\n" * 3001).findings[0].cause
    assert "nested too deeply" in check_script("-N1", "${A:-" * 40 + "}" * 40).findings[0].cause
    assert "expands to over" in check_script("-N1", f"export A='{'eval $A;' * 500}'\neval $A").findings[0].cause


def test_nothing_is_run():
    Path("train.py").write_text("open('ran', 'w')")
    body = (
        "A=$(: > ran) B=`: > ran`\n: > ran\neval ': > ran'\nbash -c ': > ran'\ndeepspeed train.py $A $((A)) <(: > ran)"
    )
    assert len(check_script("-N1", body).launches) == 1
    assert not Path("ran").exists()


def test_words_are_those_that_bash_makes():
    text = r"""A='x  y'; B=3; E=; L=(1 "2 3"); L+=(4); S="$A"; S+=-z
say $A "$A" $A/$B/c.json ${B}x \$A '$A' "\$A \a \"" a\
b $E "$E" "${L[@]}" $L $((B * (B + 1))) ${U:-d e} ${E:-f} --k="$S" a#b # c
"""
    shown = subprocess.run(
        ["/bin/bash", "-c", f"say() {{ printf '%s\\n' \"$@\"; }}\n{text}"], capture_output=True, text=True
    )
    (command,) = read_commands(text, Variables({}), None)
    assert [word.value for word in command.words[1:]] == shown.stdout.splitlines()


def test_the_corrected_line_gives_each_node_its_rank_in_a_real_shell():
    (finding,) = check_script(
        TWO, f"""N='a "b" $c'\nsrun {TORCHRUN} --node_rank $SLURM_NODEID train.py "$N" ${{LATER}}x"""
    ).findings
    stage = """srun() { for n in 0 1; do SLURM_NODEID=$n /bin/bash "${@:2}"; done; }
torchrun() { echo "${@:4}"; }; export -f torchrun; SLURM_NODEID=0; LATER=late\n"""
    shown = subprocess.run(["/bin/bash", "-c", stage + finding.fix], capture_output=True, text=True)
    assert shown.stdout.splitlines() == [f'--node_rank={n} train.py a "b" $c latex' for n in (0, 1)]
