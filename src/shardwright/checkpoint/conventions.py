"""The one table of what each framework calls its checkpoint folders, and of the files that it puts in them.

These auxiliary files lie beside `latest`. The shards lie one level down, in a tag folder, and belong to a format.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from shardwright.errors import DamagedError
from shardwright.huggingface.files import is_companion
from shardwright.serialization.weights import is_weights_file
from shardwright.storage.documents import parse_json
from shardwright.storage.paths import StoragePath

LATEST = "latest"
LATEST_FILES = (LATEST, "latest_universal")
TRAINER_STATE, TRAINER_ARGUMENTS = "trainer_state.json", "training_args.bin"
#: In the client state of every save that Lightning made.
LIGHTNING_KEY = "pytorch-lightning_version"
#: In that of an attached one: for each rank, its loaders' states and its sampler's order.
LIGHTNING_LOADERS = "shardwright_loaders"
#: Beside exported weights.
OPTIMIZER_FILE = "optimizer.safetensors"
#: The tag that the engine gives a save unless told otherwise.
STEP_TAG = re.compile(r"global_step(\d{1,18})")
#: What the names of a model's files start with when Accelerate, or Trainer through it, saves under FSDP.
ACCELERATE_FSDP = "pytorch_model_fsdp"
#: In a sharded Lightning checkpoint: all but the weights and the optimizers.
LIGHTNING_META = "meta.pt"
#: verl's folder for a save, the folders of its models, and its file with the number of the last one that was finished.
VERL_STEP = re.compile(r"global_step_(\d{1,18})")
VERL_MODELS = ("actor", "critic")
VERL_TRACKER = "latest_checkpointed_iteration.txt"


@dataclass(frozen=True)
class Framework:
    """How one framework lays out a checkpoint.

    Attributes:
        key: Its name in a manifest and in an attachment.
        batch_settings: What it calls the micro-batch and the accumulation.
        folder: The names that it gives its checkpoint folders. A group, if any, is their number.
        tag: The one tag under which it makes every save. None if it uses the step.
        rng: The name of a rank's random state, with {} for the rank.
        scheduler: The name of its scheduler's state.
        reads_latest: Whether it can find the shards only through `latest`.
    """

    name: str
    key: str
    batch_settings: tuple[str, str]
    folder: re.Pattern[str] | None = None
    tag: str | None = None
    rng: str = ""
    scheduler: str = ""
    reads_latest: bool = False

    def number_of(self, folder: str) -> int | None:
        """The number in the name of one of its checkpoint folders. None for any other name."""
        match = self.folder.fullmatch(folder) if self.folder else None
        return int(match[1]) if match and match.lastindex else None

    def rng_name(self, rank: int, world_size: int) -> str:
        return "rng_state.pth" if self is TRAINER and world_size == 1 else self.rng.format(rank)

    def rng_rank(self, name: str) -> int | None:
        """Whose random state a file is. None for any other file."""
        match = _RNG.fullmatch(name)
        return int(match["rank"] or 0) if match and self.rng.startswith(match["stem"]) else None


ENGINE = Framework("DeepSpeed", "engine", ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"))
TRAINER = Framework(
    "Trainer",
    "trainer",
    ("per_device_train_batch_size", "gradient_accumulation_steps"),
    folder=re.compile(r"checkpoint-(\d+)"),
    rng="rng_state_{}.pth",
    scheduler="scheduler.pt",
    reads_latest=True,
)
ACCELERATE = Framework(
    "Accelerate",
    "accelerate",
    ("the DataLoader's batch_size", "gradient_accumulation_steps"),
    folder=re.compile(r"checkpoint_(\d+)"),
    tag="pytorch_model",
    rng="random_states_{}.pkl",
    scheduler="scheduler.bin",
)
LIGHTNING = Framework(
    "Lightning",
    "lightning",
    ("the DataLoader's batch_size", "accumulate_grad_batches"),
    folder=re.compile(r".*\.ckpt"),
    tag="checkpoint",
    reads_latest=True,
)
FRAMEWORKS = {framework.key: framework for framework in (ENGINE, TRAINER, ACCELERATE, LIGHTNING)}

#: Older Trainers write a checkpoint under this prefix, and then rename it.
TRAINER_STAGING = "tmp-"
#: The folder in which Accelerate's automatic names lie.
ACCELERATE_RUN = "checkpoints"

_RNG = re.compile(r"(?P<stem>rng_state|random_states)(?:_(?P<rank>\d{1,6}))?\.(?:pth|pkl)")
_REQUIRED = re.compile(r"(?P<kind>scheduler|sampler|scaler|dl_state_dict|custom_checkpoint)(?:_\d+)?\.(?:pt|bin|pkl)")
_SCRIPT = re.compile(r"zero_to_(fp32|torch)\.py")
_MODEL_TAG = re.compile(r"pytorch_model(_\d+)?")
_CHECKPOINT_FOLDER = re.compile(r"(?:tmp-)?checkpoint[-_]\d")


def rng_rank(name: str) -> int | None:
    """Whose random state a file is, under any framework. None for any other file."""
    match = _RNG.fullmatch(name)
    return int(match["rank"] or 0) if match else None


def state_kind(name: str) -> str | None:
    """What a framework's `torch.save` file holds: "rng", "scheduler", "dl_state_dict" and so on."""
    match = _REQUIRED.fullmatch(name)
    return match["kind"] if match else "rng" if _RNG.fullmatch(name) else None


def is_required(name: str) -> bool:
    """Whether a framework that saved this file cannot resume without it."""
    return name == TRAINER_STATE or bool(_REQUIRED.fullmatch(name))


def is_loaded(name: str) -> bool:
    """Whether a resume reads this file."""
    return name == TRAINER_STATE or state_kind(name) is not None


def is_script(name: str) -> bool:
    """Whether this is the converter that the engine copies beside `latest` at every save."""
    return bool(_SCRIPT.fullmatch(name))


def is_unused(name: str) -> bool:
    """Whether no attached resume reads this file."""
    return name in LATEST_FILES or is_script(name) or (is_weights_file(name) and not name.endswith(".json"))


def is_auxiliary(name: str) -> bool:
    """Whether a framework writes a file of this name beside `latest`. Any other is the user's."""
    return name in (*LATEST_FILES, TRAINER_ARGUMENTS) or is_loaded(name) or is_script(name) or is_model_file(name)


def is_model_file(name: str) -> bool:
    """Whether a file of this name is part of a model folder."""
    return name in ("adapter_config.json", "wrapper.safetensors") or is_weights_file(name) or is_companion(name)


def is_model_tag(tag: str) -> bool:
    """Accelerate saves each prepared model under a tag of its own, and loads them all."""
    return bool(_MODEL_TAG.fullmatch(tag))


def is_fixed_tag(tag: str) -> bool:
    """Whether a framework uses this tag for every save, so that each has a checkpoint folder of its own."""
    return tag == LIGHTNING.tag or tag.startswith(str(ACCELERATE.tag))


def is_numbered_folder(name: str) -> bool:
    """Whether Trainer or Accelerate gives a checkpoint folder this very name."""
    return TRAINER.number_of(name) is not None or ACCELERATE.number_of(name) is not None


def is_checkpoint_folder(name: str) -> bool:
    """Whether this is a framework's name for a checkpoint folder, perhaps with something added by its owner."""
    return bool(_CHECKPOINT_FOLDER.match(name)) or name.endswith(".ckpt")


def is_trainers(name: str) -> bool:
    """Whether a file of this name shows that Trainer wrote the folder."""
    return name in (TRAINER_STATE, TRAINER_ARGUMENTS) or TRAINER.rng_rank(name) is not None


def read_trainer_state(file: StoragePath) -> dict[str, Any]:
    """The contents of a `trainer_state.json`."""
    if not file.size():
        raise DamagedError("is empty", file=file, code="file-empty")
    state = parse_json(file.read_bytes(), file, "Copy it again from the first node, or use an earlier checkpoint.")
    if not isinstance(state, dict):
        raise DamagedError("is not a JSON object", file=file, code="file-corrupt")
    return state
