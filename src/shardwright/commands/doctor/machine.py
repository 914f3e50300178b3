"""This machine's software and GPUs, and GPUs by name. torch is never imported."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from itertools import pairwise

from shardwright import __version__
from shardwright.errors import UsageError

_PACKAGES = ("torch", "deepspeed", "transformers", "accelerate", "lightning", "pytorch-lightning", "peft")
_NCCL = ("nvidia-nccl-cu13", "nvidia-nccl-cu12", "nvidia-nccl-cu11")
# The first match counts: an RTX 6000 Ada is not a Quadro RTX 6000. Only 8 and over have bf16.
_CAPABILITIES = (
    (r"l4|l20|l40s?|ada|(rtx)?40[5-9]0(ti)?", 8.9),
    (r"k80|k40m?|kepler", 3.7),
    (r"m40|m60|maxwell", 5.2),
    (r"p100|pascal", 6.0),
    (r"p4|p40|p[456]000|(gtx)?10[5-8]0(ti)?|titanxp?", 6.1),
    (r"g?v100s?|volta|titanv", 7.0),
    (r"t4g?|turing|(rtx)?20[678]0(ti)?|(gtx)?16[56]0|titanrtx|rtx[4568]000", 7.5),
    (r"a100|a800|a30|ampere", 8.0),
    (r"a2|a10g?|a16|a40|(rtx)?a[2456][05]00|(rtx)?30[5-9]0(ti)?", 8.6),
    (r"h100|h800|h20|g?h200|hopper", 9.0),
    (r"g?b[123]00|blackwell", 10.0),
    (r"(rtx)?50[5-9]0(ti)?", 12.0),
)


@dataclass(frozen=True)
class Gpu:
    """`capability` is None for a GPU that is not NVIDIA's, to which the rule for bf16 does not apply."""

    name: str
    capability: float | None
    memory: str | None = None

    def __str__(self) -> str:
        capability = f"compute capability {self.capability}" if self.capability else None
        return ", ".join(filter(None, (self.name, self.memory, capability)))

    @property
    def lacks_bf16(self) -> bool:
        return self.capability is not None and self.capability < 8


@dataclass(frozen=True)
class Machine:
    """`versions` holds what is installed; `memory` is in bytes."""

    versions: dict[str, str]
    system: str
    cpus: int
    memory: int
    gpus: tuple[Gpu, ...]
    driver: str | None


@cache
def _versions() -> dict[str, str]:
    versions = {"shardwright": __version__, "python": platform.python_version()}
    for package in _PACKAGES + _NCCL:
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[package] = found.version
    return versions


def this_machine() -> Machine:
    rows = _nvidia_smi("name,memory.total,driver_version,compute_cap") or _nvidia_smi(
        "name,memory.total,driver_version"
    )
    kinds = [(named_gpu(row[3]) if row[3:] else None) or named_gpu(row[0]) for row in rows]
    gpus = tuple(Gpu(row[0], kind.capability if kind else None, row[1]) for row, kind in zip(rows, kinds, strict=True))
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Machine(dict(_versions()), system, os.cpu_count() or 1, memory, gpus, rows[0][2] if rows else None)


def named_gpu(name: str) -> Gpu | None:
    """From "V100", "Tesla V100-SXM2-32GB", "a100_80gb", "MI250X", or a capability such as "7.0" or "sm_70"."""
    if match := re.fullmatch(r"(\d{1,2})\.(\d)|sm_?(\d{1,2})(\d)a?", name.strip().lower()):
        return Gpu("the GPU", float(f"{match[1] or match[3]}.{match[2] or match[4]}"))
    words = re.findall(r"[a-z0-9]+", name.lower())
    words += [first + second for first, second in pairwise(words)]
    if any(re.fullmatch(r"mi\d+[a-z]?|amd|rocm|gaudi\d?|intel|ascend", word) for word in words):
        return Gpu(name, None)
    for pattern, capability in _CAPABILITIES:
        if any(re.fullmatch(pattern, word) for word in words):
            return Gpu(name, capability)
    return None


def required_gpu(name: str) -> Gpu:
    if gpu := named_gpu(name):
        return gpu
    raise UsageError(f"{name!r} is not a GPU that we know", advice="Give its compute capability, such as --gpu 7.5.")


def _nvidia_smi(fields: str) -> list[list[str]]:
    """No rows if there is no driver, or one too old for these fields."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [[field.strip() for field in line.split(",")] for line in done.stdout.splitlines()]
    return [row for row in rows if len(row) == fields.count(",") + 1]
