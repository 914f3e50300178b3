"""The self-test's checks. Every rank runs each, and one passes only if it does on all."""

from __future__ import annotations

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import shardwright
from shardwright.backends.deepspeed import trial
from shardwright.backends.deepspeed.trial import Trial, at_another_stage, trial_config
from shardwright.checkpoint.conventions import OPTIMIZER_FILE
from shardwright.commands.open_checkpoint import LazyTensor
from shardwright.distributed import job as jobs
from shardwright.distributed.job import Disks
from shardwright.errors import ShardwrightError
from shardwright.launch.ds_config import DeepSpeedConfig
from shardwright.selftest import speeds
from shardwright.serialization.weights import read_weights
from shardwright.storage import disk
from shardwright.storage.paths import LocalPath
from shardwright.storage.scratch import discard
from shardwright.storage.sinks import writing
from shardwright.text import abbreviate, pluralize, printable
from shardwright.transfer.verifier import ChecksumVerifier

_TIMEOUT = 300.0


class MismatchError(ShardwrightError):
    """What Shardwright gave is not what the live engine holds."""


class NotRunError(ShardwrightError):
    """A check that cannot be made here."""


def require_equal(found: Mapping[str, Any], live: Mapping[str, Any], what: str) -> None:
    """Bit for bit, once rounded to the live tensor's type."""
    if wrong := [
        name for name, value in live.items() if name not in found or not torch.equal(found[name].to(value.dtype), value)
    ]:
        raise MismatchError(f"{what} differ from the live engine's in {abbreviate(wrong)}")


@dataclass(frozen=True)
class Snapshot:
    """The live engine at the moment of a save."""

    tag: str
    weights: dict[str, Any]
    optimizer_state: dict[str, Any]


class Checks:
    """One run of the checks, in the order of `steps`. Each returns what to say after "ok"."""

    def __init__(self, work: Path, disks: Disks, config: dict[str, Any]) -> None:
        self._work, self._disks, self._settings = work, disks, config
        self._channel = jobs.current().channel("main", _TIMEOUT)
        self._saves: list[Snapshot] = []
        self._losses: list[float] = []

    def steps(self) -> dict[str, Callable[[], str]]:
        return {
            "training": self._train,
            "a direct save": lambda: self._save(background=False),
            "a background save": lambda: self._save(background=True),
            "verification": self._verify,
            "an export": self._export,
            "save_model": self._save_model,
            "a resume": lambda: self._resume(self._settings, self._saves[0]),
            "a resume at another stage": self._resume_elsewhere,
        }

    def _on_all(self, work: Callable[[], object]) -> None:
        self._channel.together(work, "the self-test")

    def _on_a_whole_save(self, work: Callable[[], object]) -> None:
        if not self._disks.shared:
            raise NotRunError("no disk has the whole save. The resumes check each rank's part")
        self._on_all(lambda: work() if self._disks.is_leader else None)

    def _train(self) -> str:
        self._trial = Trial(self._settings, seed=0)
        before = self._trial.weights()
        self._trial.train(2)
        if all(torch.equal(before[name], value) for name, value in self._trial.weights().items()):
            raise MismatchError("two steps changed no weight, so nothing could be learned from the other checks")
        dtype = str(next(iter(before.values())).dtype).removeprefix("torch.")
        return f"ZeRO stage {self._trial.stage}, {dtype}"

    def _save(self, *, background: bool) -> str:
        live, tag = self._trial, "background" if background else "direct"
        attachment = shardwright.attach(live.engine, background=background, timeout=_TIMEOUT)
        self._saves.append(Snapshot(tag, live.weights(), live.optimizer_state()))
        live.engine.save_checkpoint(str(self._work / "run"), tag)
        self._losses = live.train(2)  # this overwrites what a background save has not copied by now
        self._on_all(attachment.wait)
        return f"at step {live.engine.global_steps - 2}"

    def _verify(self) -> str:
        def verify() -> None:
            for save in self._saves:
                result = shardwright.verify(self._work / "run" / save.tag)
                if result.consistency != "proven" or not result.ok:
                    raise MismatchError(abbreviate([each.summary for each in result.findings], 1) or result.consistency)

        self._on_a_whole_save(verify)
        return "every byte of both saves"

    def _export(self) -> str:
        def export() -> None:
            for save in self._saves:
                folder = self._work / f"export-{save.tag}"
                shardwright.export(self._work / "run" / save.tag, folder, optimizer=bool(save.optimizer_state))
                found = _read(folder / "model.safetensors")
                require_equal(found, save.weights, "the exported weights")
                if save.optimizer_state:
                    require_equal(
                        found | _read(folder / OPTIMIZER_FILE), save.optimizer_state, "the masters or moments"
                    )

        self._on_a_whole_save(export)
        return "equal to the live engine"

    def _save_model(self) -> str:
        weights, folder = self._trial.weights(), self._work / "model"
        shardwright.save_model(self._trial.engine, folder)
        self._on_all(
            lambda: (
                require_equal(_read(folder / "model.safetensors"), weights, "its weights")
                if self._disks.is_leader
                else None
            )
        )
        return "equal to the live engine"

    def _resume(self, config: Mapping[str, Any], save: Snapshot) -> str:
        self._resumed = resumed = Trial(config, seed=1)
        shardwright.attach(resumed.engine, timeout=_TIMEOUT)
        resumed.engine.load_checkpoint(str(self._work / "run"), save.tag)
        weights, state = resumed.weights(), resumed.optimizer_state()
        self._on_all(lambda: require_equal(weights, save.weights, "the loaded weights"))
        self._on_all(lambda: require_equal(state, save.optimizer_state if state else {}, "the masters or moments"))
        return f"{'weights, masters and moments' if state and save.optimizer_state else 'weights'} equal"

    def _resume_elsewhere(self) -> str:
        config = at_another_stage(self._settings)
        said, losses = self._resume(config, self._saves[1]), self._resumed.train(2)

        def compare() -> None:  # the stages add gradients up in different orders
            if not all(math.isclose(a, b, rel_tol=0.02) for a, b in zip(losses, self._losses, strict=True)):
                raise MismatchError(f"the next losses are {losses}, and without the break {self._losses}")

        self._on_all(compare)
        stages = f"stage {self._trial.stage} to {self._resumed.stage}"
        return f"{stages}: {said}, and the losses go on" + " (these settings allow no other stage)" * (
            config == self._settings
        )


def _read(file: Path) -> dict[str, Any]:
    verifier = ChecksumVerifier()
    return {name: LazyTensor(tensor, verifier).torch() for name, tensor in read_weights(LocalPath(file)).items()}


def run_checks(folder: Path, given: DeepSpeedConfig | None, parameters: float) -> bool:
    """Print a line for each check on rank 0, remove what was written, and return whether none failed."""
    with _foreign_errors("reading the config"):
        config = trial_config(given)
    with _foreign_errors("starting the job", "Start one rank for each GPU, and see that all can reach MASTER_ADDR."):
        device = trial.join()
        dist.barrier()  # NCCL connects at its first use
    job = jobs.current()
    channel = job.channel("main", _TIMEOUT)
    jobs.log.setLevel(logging.WARNING)

    def say(line: str) -> None:
        if job.rank == 0:
            print(printable(line), flush=True)

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    say(
        f"{pluralize(job.world_size, 'rank')} on {pluralize(len(job.nodes(channel)), 'node')}: {name}, "
        f"{dist.get_backend()}"
    )
    if given and (unused := trial.left_out(given)):
        say(f"Left out of the config: {', '.join(unused)}")
    work = folder / channel.decide(
        lambda: f"shardwright-selftest-{os.urandom(4).hex()}", lambda names: names[0], "starting"
    )
    new = channel.together(lambda: [each for each in (folder, *folder.parents) if not os.path.exists(each)], "starting")
    try:
        channel.together(lambda: _make(folder, work), "starting")
        disks = job.disks(work, channel)
        renames = channel.decide(lambda: not disks.is_leader or _renames(work), all, "trying a rename")
        sharing = "shared by all ranks" if disks.shared else f"not shared: the ranks see {len(disks.groups)} disks"
        say(f"{folder} is {sharing}, and {'can' if renames else 'cannot'} rename folders")
        failed = _each(Checks(work, disks, config).steps(), say)
        failed = failed or _each({"speeds": lambda: speeds.report(work, device, parameters, say)}, say)
        say(f"FAILED: {failed}" if failed else "All checks passed.")
        channel.gather(None, "finishing")
    finally:
        discard(work)  # on every rank, because after an error the launcher may kill all the others
        for path in new:
            with contextlib.suppress(OSError):
                path.rmdir()
    channel.gather(None, "finishing")
    dist.destroy_process_group()
    return not failed


def _make(folder: Path, work: Path) -> None:
    with writing(folder):
        work.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def _foreign_errors(
    what: str, advice: str = "See whether DeepSpeed trains with these settings here."
) -> Iterator[None]:
    """torch's and DeepSpeed's own, perhaps on this rank alone. The others may wait until the launcher ends them."""
    try:
        yield
    except ShardwrightError:
        raise
    except Exception as error:
        cause = f"FAILED  {what}, on rank {os.environ['RANK']}: {type(error).__name__}: {str(error)[:500]}"
        raise ShardwrightError(cause, advice=advice) from error


def _renames(work: Path) -> bool:
    with writing(work):
        return disk.renames_folders(work / "before", work / "after")


def _each(steps: Mapping[str, Callable[[], str]], say: Callable[[str], None]) -> str | None:
    """The name of the first check that fails. Each builds on those before it, so the rest are not run."""
    for name, step in steps.items():
        with _foreign_errors(name):
            try:
                say(f"ok      {name}: {step()}")
            except NotRunError as reason:
                say(f"not run {name}: {reason.cause}")
            except ShardwrightError as error:  # raised on every rank
                say(f"FAILED  {name}: {error.summary}. {error.advice}".rstrip())
                return name
    return None
