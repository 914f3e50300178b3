"""Which framework wrote a save, and whether what it needs for a resume lies beside the shards."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator
from typing import Any, Literal

from shardwright.checkpoint.findings import Finding, finding, from_error
from shardwright.checkpoint.state import ZeroState
from shardwright.errors import DamagedError, ShardwrightError
from shardwright.runs.saves import Save, read_latest
from shardwright.serialization.torch_reader import interpreting, open_torch_file
from shardwright.storage.paths import StoragePath
from shardwright.text import command, format_ranks

Framework = Literal["Trainer", "Accelerate", "Lightning", "DeepSpeed"]

TRAINER_STATE = "trainer_state.json"
_TRAINER_RNG = re.compile(r"rng_state(?:_(\d{1,6}))?\.pth")
_ACCELERATE_RNG = re.compile(r"random_states_(\d{1,6})\.pkl")
_STATE_FILE = re.compile(rf"scheduler\.pt|scheduler(?:_\d+)?\.bin|{_TRAINER_RNG.pattern}|{_ACCELERATE_RNG.pattern}")


def framework_of(save: Save, contents: ZeroState | None = None) -> Framework:
    if save.tag == "checkpoint" and save.root.name.endswith(".ckpt"):
        return "Lightning"
    if contents and "pytorch-lightning_version" in contents.model.state:
        return "Lightning"
    if save.tag.startswith("pytorch_model"):
        return "Accelerate"
    names = [entry.name for entry in save.root.iterdir()]
    if any(name in (TRAINER_STATE, "training_args.bin") or _TRAINER_RNG.fullmatch(name) for name in names):
        return "Trainer"
    if _is_numbered(save.root) and any((other / TRAINER_STATE).is_file() for other in siblings(save.root)):
        return "Trainer"
    return "DeepSpeed"


def state_files(save: Save) -> list[StoragePath]:
    """The `torch.save` files beside the shards that a framework loads when it resumes."""
    return [entry for entry in save.root.iterdir() if _STATE_FILE.fullmatch(entry.name)]


def read_trainer_state(file: StoragePath) -> dict[str, Any]:
    with interpreting(file):
        if not file.size():
            raise DamagedError("is empty", file=file, code="file-empty")
        try:
            state = json.loads(file.read_text())
        except RecursionError as error:
            raise ValueError("it is nested too deeply") from error
        if not isinstance(state, dict):
            raise TypeError("it is not a JSON object")
        return state


def resume_findings(save: Save, framework: Framework, contents: ZeroState | None, ranks: int) -> Iterator[Finding]:
    """`ranks` is the number of processes that the job had, or 0 if that is unknown."""
    if framework == "DeepSpeed":
        return
    if framework != "Accelerate":  # the one that passes a tag
        yield from _latest(save, framework)
    for file in state_files(save):
        try:
            open_torch_file(file)
        except ShardwrightError as error:
            yield from_error(error, file, _earlier(save), "weights")
    if framework == "Trainer":
        yield from _trainer(save, contents, ranks)
    elif framework == "Accelerate":
        yield from _accelerate(save, contents, ranks)
    elif contents and "loops" not in contents.model.state and "pytorch-lightning_version" in contents.model.state:
        cause = "holds none of Lightning's loop state, so the epoch and the step would start again"
        advice = "Load its weights into a new run, or use an earlier checkpoint."
        yield finding("lightning-state-missing", contents.model.path, cause, advice, _earlier(save), "weights")


def point_latest(root: StoragePath, tag: str) -> str:
    """The shell command that makes `latest` name a tag."""
    return f"printf %s {shlex.quote(tag)} > {shlex.quote(str(root / 'latest'))}"


def _latest(save: Save, framework: Framework) -> Iterator[Finding]:
    file, fix = save.root / "latest", point_latest(save.root, save.tag)
    advice = "Once the shards are known to be whole, write the tag in it."
    try:
        tag = read_latest(save.root)
    except ShardwrightError as error:
        yield from_error(error, file, fix, "weights")
        return
    if tag is None:
        cause = f"is absent or empty, and {framework} finds the shards only through it"
        yield finding("latest-missing", file, cause, advice, fix, "weights")
    elif tag != save.tag and not (save.root / tag).is_dir():
        cause = f"names {tag[:200]!r}, which is not a folder beside it"
        yield finding("latest-dangling", file, cause, advice, fix, "weights")


def _trainer(save: Save, contents: ZeroState | None, ranks: int) -> Iterator[Finding]:
    file = save.root / TRAINER_STATE
    if not _is_numbered(save.root) and not state_files(save):
        cause = "was written by save_model, without the state that Trainer needs to resume"
        advice = "Export the weights from it. Resume from a checkpoint-N folder."
        yield finding("save-only-model", save.root, cause, advice, _export(save), "weights")
        return
    if file.is_file():
        try:
            read_trainer_state(file)
        except ShardwrightError as error:
            yield from_error(error, file, _earlier(save), "weights")
    else:
        cause = "is missing. Trainer writes it last, so the save was cut short, or this is not the first node's disk"
        advice = "Copy it from the first node, or use an earlier checkpoint."
        yield finding("trainer-state-missing", file, cause, advice, _earlier(save), "weights")
    if contents and contents.model.state.get("lr_scheduler") is None and not (save.root / "scheduler.pt").is_file():
        cause = "is missing, and the shards hold no schedule either"
        advice = "Copy it from the first node, or use an earlier checkpoint."
        yield finding("scheduler-missing", save.root / "scheduler.pt", cause, advice, _earlier(save), "weights")
    yield from _rng(save, _TRAINER_RNG, "rng_state_{}.pth" if ranks > 1 else "rng_state.pth", ranks)


def _accelerate(save: Save, contents: ZeroState | None, ranks: int) -> Iterator[Finding]:
    scheduled = contents is not None and any("initial_lr" in group.settings for group in contents.optimizer.groups)
    file = save.root / "scheduler.bin"
    if contents and scheduled and contents.model.state.get("lr_scheduler") is None and not file.is_file():
        # The RNG files come last. With them there, the script may simply not have prepared its scheduler.
        expected = not _rng_ranks(save, _ACCELERATE_RNG) or any(
            (other / file.name).is_file() and (other / save.tag).is_dir() for other in siblings(save.root)
        )
        cause = "is missing, although the optimizer had a schedule"
        advice = "If the scheduler was passed to prepare(), load_state needs it: use an earlier checkpoint."
        leaves: Literal["weights", "resuming"] = "weights" if expected else "resuming"
        yield finding("scheduler-missing", file, cause, advice, _earlier(save), leaves, "warning")
    yield from _rng(save, _ACCELERATE_RNG, "random_states_{}.pkl", ranks)


def _rng_ranks(save: Save, pattern: re.Pattern[str]) -> set[int]:
    return {int(match[1] or 0) for entry in save.root.iterdir() if (match := pattern.fullmatch(entry.name))}


def _rng(save: Save, pattern: re.Pattern[str], name: str, ranks: int) -> Iterator[Finding]:
    if absent := sorted(set(range(ranks)) - _rng_ranks(save, pattern)):
        which = f"rank{'s' if absent[1:] else ''} {format_ranks(absent)}"
        cause = f"the RNG state of {which} is missing, so a resumed run draws other random numbers, without a warning"
        advice = "Each rank writes its own on its own node. Copy them here if the run must repeat exactly."
        yield finding("rng-missing", save.root / name.format(absent[0]), cause, advice, gather_command(save))


def gather_command(save: Save) -> str:
    return command("gather", "--hostfile", "HOSTFILE", save.path, "OUT")


def siblings(folder: StoragePath) -> list[StoragePath]:
    """The first thousand, and none if the folder above may not be listed."""
    try:
        return folder.parent.iterdir()[:1000]
    except ShardwrightError:
        return []


def _is_numbered(root: StoragePath) -> bool:
    return re.fullmatch(r"(?:tmp-)?checkpoint-\d+", root.name) is not None


def _earlier(save: Save) -> str:
    return command("latest", save.run)


def _export(save: Save) -> str:
    return command("export", save.folder, "OUT")
