"""What may be shown in public of a config, a script, a log or the environment.

No list of secrets is ever complete. So nothing passes but numbers, known keys and the words in this module.
"""

from __future__ import annotations

import builtins
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwright.commands.doctor.checks import known_keys
from shardwright.commands.doctor.reading.flags import name_set
from shardwright.text import pluralize

HIDDEN = "<hidden>"
_WORDS = name_set(
    """auto true false none no yes cpu nvme fp16 bf16 fp32 float16 bfloat16 float32 adam adamw fusedadam cpuadam
    lamb lion muon sgd adagrad onebitadam zerooneadam onebitlamb warmuplr warmupdecaylr warmupcosinelr onecycle
    lrrangetest linear log deepspeed multi_gpu fsdp local_machine static c10d pdsh standard openmpi slurm ignore
    warn fail info trace version detail debug error warning off all init net coll graph env tuning loc nvl pix
    pxb phb sys socket ib ring tree ll ll128 simple cuda gloo nccl lo expandable_segments max_split_size_mb
    garbage_collection_threshold gpu
    """
)
_PARAMETERS = name_set(
    """lr betas eps weight_decay momentum torch_adam adam_w_mode warmup_min_lr warmup_max_lr warmup_num_steps
    warmup_type total_num_steps"""
)
_KEYS = frozenset().union(_PARAMETERS, known_keys.ACCELERATE, *known_keys.STRICT.values(), *known_keys.LENIENT.values())
_NUMBER = re.compile(r"-?\d{1,13}(\.\d{1,18})?(e[-+]?\d{1,3})?")
_DEVICE = re.compile(r"(eth|ib|bond|ens|eno|mlx[45]_|docker)\d{0,3}|[ahvl]\d{1,3}s?|t4")
_VARIABLES = re.compile(
    r"NCCL_(DEBUG(_SUBSYS)?|SOCKET_IFNAME|(IB|P2P|SHM)_(DISABLE|LEVEL|HCA|GID_INDEX|TIMEOUT)|NET_GDR_LEVEL|ALGO|PROTO)"
    r"|(TORCH_)?NCCL_(BLOCKING_WAIT|ASYNC_ERROR_HANDLING)|TORCH_(DISTRIBUTED_DEBUG|CUDA_ARCH_LIST)"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF|CUDA_(VISIBLE_DEVICES|LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS)|GLOO_SOCKET_IFNAME"
    r"|OMP_NUM_THREADS|DS_(ACCELERATOR|SKIP_CUDA_CHECK|BUILD_OPS)|ACCELERATE_(USE_DEEPSPEED|MIXED_PRECISION)"
    r"|SLURM_(JOB_NUM_NODES|NTASKS(_PER_NODE)?|GPUS(_ON_NODE|_PER_NODE|_PER_TASK)?)"
)
_SIZE_FLAG = re.compile(
    r"(?<!\S)(--(?:nodes|ntasks(?:-per-node)?|gpus(?:-per-(?:node|task))?|gres|cpus-per-task|nnodes"
    r"|nproc[_-]per[_-]node|num[_-](?:gpus|nodes|processes|machines)))[= ](\S+)"
)
_SIGNS = (
    "CUDA out of memory",
    "No space left on device",
    "Disk quota exceeded",
    "Permission denied",
    "Too many open files",
    "Stale file handle",
    "Address already in use",
    "Connection refused",
    "Connection reset by peer",
    "Broken pipe",
    "collective operation timeout",
    "unhandled system error",
    "unhandled cuda error",
    "illegal memory access",
    "device-side assert",
    "Segmentation fault",
    "Bus error",
    "oom-kill",
    "DUE TO TIME LIMIT",
    "DUE TO PREEMPTION",
    "loss scale already at minimum",
    "PytorchStreamReader failed",
    "PytorchStreamWriter failed",
    "size mismatch",
    "Missing key(s)",
    "Unexpected key(s)",
    "Can't find a valid checkpoint",
    "Not all ranks",
    "No step for",
    "The job has lost a rank",
    *("OutOfMemoryError", "DistBackendError", "DistStoreError", "DistNetworkError", "ChildFailedError"),
    *("ZeRORuntimeException", "DamagedError", "UnsupportedError", "OutputError", "SIGKILL", "SIGTERM", "SIGSEGV"),
    *(name for name in vars(builtins) if name.endswith("Error")),
)


def word(value: object) -> str:
    """A value, if it is made of numbers and known words alone."""
    parts = re.split(r"[,:;=^ ]", str(value).lower())
    known = all(not part or part in _WORDS or _NUMBER.fullmatch(part) or _DEVICE.fullmatch(part) for part in parts)
    return str(value) if known and len(parts) <= 32 else HIDDEN


def variables(environ: Mapping[str, str]) -> list[str]:
    return [f"{name}={word(value)}" for name, value in sorted(environ.items()) if _VARIABLES.fullmatch(name)]


def settings(value: Any) -> Any:
    """A parsed config with only its known keys, and a count of the others."""
    if isinstance(value, dict):
        shown = {key: settings(each) for key, each in value.items() if key in _KEYS}
        return shown | ({HIDDEN: pluralize(len(value) - len(shown), "other key")} if len(shown) < len(value) else {})
    if isinstance(value, list):
        return [settings(each) for each in value[:16]]
    return value if value is None or word(value) != HIDDEN else HIDDEN


def size_flags(text: str) -> list[str]:
    """The flags of a script or a command that say how large the job is."""
    return [f"{match[1]}={word(match[2])}" for match in _SIZE_FLAG.finditer(text)][:40]


def signs(lines: Sequence[str]) -> Iterator[str]:
    """The known errors that a log mentions, and how far from its end each is first seen."""
    found = {sign: [at for at, line in enumerate(lines) if sign in line] for sign in _SIGNS}
    for first, sign in sorted((places[0], sign) for sign, places in found.items() if places):
        yield f"{sign}: on {pluralize(len(found[sign]), 'line')}, first {len(lines) - first:,} from the end"
