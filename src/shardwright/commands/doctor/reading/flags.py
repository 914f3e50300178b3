"""The launchers' flags, as of DeepSpeed 0.20, torch 2.13 and Accelerate 1.x. A live test keeps the lists true."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.commands.doctor.reading.words import Word, is_known


@dataclass(frozen=True)
class Launcher:
    """How one launcher reads its command line.

    Attributes:
        valued: Flags that take a value; `switches` take none.
        placing: Flags that say where the job runs, and so do nothing after the script's name.
        per_node, nodes, rank, address: Its names for these four.
        families: Prefixes of further flags that take a value and that no check needs.
        hyphens: Whether it takes `--a-b` for `--a_b`.
        abbreviates: Whether it takes any prefix that only one flag has.
    """

    valued: frozenset[str]
    switches: frozenset[str]
    aliases: Mapping[str, str]
    placing: frozenset[str]
    per_node: str
    nodes: str
    rank: str
    address: str
    families: tuple[str, ...] = ()
    hyphens: bool = True
    abbreviates: bool = True

    def name(self, spelling: str) -> str | None:
        """The flag that the launcher takes `spelling` for."""
        if spelling in self.aliases or not spelling.startswith("--"):
            return self.aliases.get(spelling)
        name = spelling[2:].replace("-", "_") if self.hyphens else spelling[2:]
        if name in self.valued or name in self.switches or name.startswith(self.families):
            return name
        longer = [flag for flag in self.valued | self.switches if flag.startswith(name)]
        return longer[0] if self.abbreviates and len(longer) == 1 else None


def name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


LAUNCHERS = {
    "deepspeed": Launcher(
        valued=name_set(
            """hostfile include exclude num_nodes num_gpus master_port master_addr node_rank launcher launcher_args
            enable_each_rank_log autotuning bind_core_list ssh_port venv_script log_level min_elastic_nodes
            max_elastic_nodes"""
        ),
        switches=name_set(
            """help module no_python no_local_rank no_ssh no_ssh_check force_multi save_pid bind_cores_to_rank quiet
            elastic_training"""
        ),
        aliases={"-H": "hostfile", "-i": "include", "-e": "exclude", "-q": "quiet", "-h": "help"}
        | {"--num_accelerators": "num_gpus"},
        placing=name_set("hostfile include exclude num_nodes num_gpus master_port master_addr node_rank no_ssh"),
        per_node="num_gpus",
        nodes="num_nodes",
        rank="node_rank",
        address="master_addr",
        hyphens=False,
    ),
    "torchrun": Launcher(
        valued=name_set(
            """nnodes nproc_per_node rdzv_backend rdzv_endpoint rdzv_id rdzv_conf max_restarts monitor_interval
            start_method event_log_handler role log_dir redirects tee local_ranks_filter duplicate_stdout_filters
            duplicate_stderr_filters node_rank master_addr master_port local_addr logs_specs numa_binding
            signals_to_handle shutdown_timeout"""
        ),
        switches=name_set("help standalone module no_python run_path virtual_local_rank use_env"),
        aliases={"-r": "redirects", "-t": "tee", "-m": "module", "-h": "help"},
        placing=name_set(
            "nnodes nproc_per_node rdzv_backend rdzv_endpoint rdzv_id node_rank master_addr master_port standalone"
        ),
        per_node="nproc_per_node",
        nodes="nnodes",
        rank="node_rank",
        address="master_addr",
    ),
    "accelerate": Launcher(
        valued=name_set(
            """config_file mixed_precision num_processes num_machines num_cpu_threads_per_process dynamo_backend
            dynamo_mode gpu_ids machine_rank main_process_ip main_process_port tee log_dir role rdzv_backend rdzv_conf
            max_restarts monitor_interval vm env main_training_function deepspeed_config_file zero_stage
            offload_optimizer_device offload_param_device offload_optimizer_nvme_path offload_param_nvme_path
            gradient_accumulation_steps gradient_clipping zero3_init_flag zero3_save_16bit_model deepspeed_hostfile
            deepspeed_exclusion_filter deepspeed_inclusion_filter deepspeed_multinode_launcher
            deepspeed_moe_layer_cls_names"""
        ),
        switches=name_set(
            """help quiet cpu multi_gpu tpu enable_cpu_affinity dynamo_use_fullgraph dynamo_use_dynamic
            dynamo_use_regional_compilation use_deepspeed use_fsdp use_parallelism_config use_megatron_lm same_network
            module no_python tpu_cluster no_tpu_cluster tpu_use_sudo downcast_bf16 fp8_use_autocast_during_eval debug"""
        ),
        aliases={"-t": "tee", "-m": "module", "-q": "quiet", "-h": "help"},
        placing=name_set(
            """num_processes num_machines gpu_ids machine_rank main_process_ip main_process_port multi_gpu use_deepspeed
            deepspeed_hostfile deepspeed_multinode_launcher deepspeed_config_file config_file"""
        ),
        per_node="num_processes",
        nodes="num_machines",
        rank="machine_rank",
        address="main_process_ip",
        families=("fsdp_", "megatron_lm_", "fp8_", "parallelism_config_", "aws_", "mpirun_"),
        abbreviates=False,
    ),
}


@dataclass(frozen=True)
class Flag:
    """A flag and its words. `name` is None if the program does not know it, and `value` if it has none."""

    name: str | None
    spelling: str
    value: str | None
    words: tuple[Word, ...]


def take_flag(words: list[Word], at: int, name: str | None, *, valued: bool) -> Flag:
    """The flag at `words[at]`, as `--flag`, `--flag=value` or `--flag value`."""
    spelling, equals, value = words[at].value.partition("=")
    if equals:
        return Flag(name, spelling, value, (words[at],))
    if valued and at + 1 < len(words) and not _is_flag(words[at + 1].value):
        return Flag(name, spelling, words[at + 1].value, (words[at], words[at + 1]))
    return Flag(name, spelling, None, (words[at],))


def launcher_flags(launcher: Launcher, words: list[Word]) -> tuple[list[Flag], int, bool]:
    """The flags before the script, where the script stands, and whether an unknown variable may hold more flags."""
    flags, at, partial = [], 0, False
    last_script = max((index for index, word in enumerate(words) if word.value.endswith(".py")), default=0)
    while at < len(words):
        value = words[at].value
        if value.startswith("-") and value != "--":
            name = launcher.name(value.partition("=")[0])
            if name is None:  # a value follows, unless nothing would then be left to run
                rest = [word.value for word in words[at + 1 : at + 3]]
                valued = len(rest) == 2 and not rest[0].endswith(".py") and rest[0] != "shardwright.run"
            else:
                valued = name not in launcher.switches
            flags.append(take_flag(words, at, name, valued=valued))
            at += len(flags[-1].words)
        elif value == "--" or (not is_known(value) and at < last_script):
            if value.endswith(".py"):
                break
            partial |= value != "--"
            at += 1
        else:
            partial |= not is_known(value) and not value.endswith(".py")
            break
    return flags, at, partial


def script_flags(words: list[Word]) -> list[Flag]:
    """A script's own flags, named with underscores."""
    return [
        take_flag(words, at, word.value[2:].partition("=")[0].replace("-", "_"), valued=True)
        for at, word in enumerate(words)
        if word.value.startswith("--")
    ]


def _is_flag(value: str) -> bool:
    return value.startswith("-") and not value[1:].isdigit()
