"""The names of the files in a tag folder, and which ranks they stand for."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from shardwright.checkpoint.format import FileRole
from shardwright.errors import DamagedError, UnsupportedError
from shardwright.serialization.torch_reader import TorchFile, open_torch_file
from shardwright.storage.paths import StoragePath
from shardwright.text import abbreviate, format_ranks, pluralize

#: More ranks than this in a file or its name is damage, not a job.
MAX_RANKS = 1 << 20

# "pp" is the data-parallel rank. FastPersist adds "-WRITER.WRITERS" to files that are each complete.
_COPY = r"(?:-\d+\.\d+)?"
_MODEL = re.compile(rf"(?:zero_pp_rank_(?P<rank>\d{{1,6}})_)?mp_rank_(?P<mp>\d+)_model_states\.pt{_COPY}")
_OPTIMIZER = re.compile(
    rf"(?P<bf16>bf16_)?zero_pp_rank_(?P<rank>\d{{1,6}})_mp_rank_(?P<mp>\d+)_?optim_states\.pt{_COPY}"
)
_LAYER = re.compile(rf"layer_(?P<layer>\d{{1,6}})(?:-model_(?P<mp>\d{{1,6}}))?-model_states\.pt{_COPY}")
_EXPERT = re.compile(
    rf"(?:layer_(?P<layer>\d{{1,6}})_)?expert_(?P<expert>\d{{1,6}})_mp_rank_(?P<mp>\d+)_model_states\.pt{_COPY}"
)
_EXPERT_OPTIMIZER = re.compile(rf"expp_rank_(?P<rank>\d{{1,6}})_mp_rank_(?P<mp>\d+)_optim_states\.pt{_COPY}")
_OTHER = re.compile(rf"(?:layer_\d+[-_]|expert_\d+_|expp_rank_\d+_).*_states\.pt{_COPY}")


UNIVERSAL_FOLDER, SWAP_FOLDER = "zero", "offloaded_tensors"


def model_file_name(rank: int | None, mp_rank: int = 0) -> str:
    """`rank` is None below stage 3, where one file serves all ranks."""
    return f"{'' if rank is None else f'zero_pp_rank_{rank}_'}mp_rank_{mp_rank:02}_model_states.pt"


def optimizer_file_name(rank: int, bf16: bool, mp_rank: int = 0) -> str:
    return f"{'bf16_' if bf16 else ''}zero_pp_rank_{rank}_mp_rank_{mp_rank:02}_optim_states.pt"


def expert_file_name(layer: int | None, expert: int, mp_rank: int = 0) -> str:
    """`layer` is None before DeepSpeed 0.6, where one file has that expert of every layer."""
    return f"{'' if layer is None else f'layer_{layer}_'}expert_{expert}_mp_rank_{mp_rank:02}_model_states.pt"


def layer_file_name(layer: int, tensor_rank: int | None = None) -> str:
    """`tensor_rank` is None for a pipeline whose topology has no axis for it."""
    return f"layer_{layer:02}{'' if tensor_rank is None else f'-model_{tensor_rank:02}'}-model_states.pt"


def is_shard_name(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_MODEL, _OPTIMIZER, _OTHER))


def role_of(name: str) -> FileRole | None:
    """What a relative path is in a tag folder."""
    top, _, rest = name.partition("/")
    if top == SWAP_FOLDER:
        folder = re.match(r"rank(\d{1,6})/", rest)
        return FileRole(False, True, int(folder[1]) if folder else None)
    if top == UNIVERSAL_FOLDER:
        return FileRole(False)
    if not is_shard_name(name):
        return None
    own = _MODEL.fullmatch(name) or _OPTIMIZER.fullmatch(name)
    return FileRole(True, "optim_states" in name, int(own["rank"]) if own and own["rank"] else None)


@dataclass
class Shards:
    """The files of one data-parallel group. A job with no model parallelism has one such group."""

    folder: StoragePath
    model: StoragePath | None = None  # stages 0 to 2
    rank_models: dict[int, StoragePath] = field(default_factory=dict)  # stage 3
    optimizers: dict[bool, dict[int, StoragePath]] = field(default_factory=dict)  # by whether the name has "bf16_"
    experts: dict[tuple[int | None, int], StoragePath] = field(
        default_factory=dict
    )  # by layer (None before 0.6), expert
    expert_optimizers: dict[int, StoragePath] = field(default_factory=dict)  # without ZeRO, by expert-parallel rank
    mp_rank: int = 0
    sequence_parallel: bool = False  # gathered from the files of several "mp" ranks

    def files(self) -> list[StoragePath]:
        by_rank = (self.rank_models, *self.optimizers.values(), self.expert_optimizers)
        paths = [self.model, *self.experts.values(), *(path for each in by_rank for path in each.values())]
        return [path for path in paths if path]


@dataclass
class TagFolder:
    """A tag folder's files by kind and rank, as far as their names tell. No file has been opened."""

    folder: StoragePath
    groups: dict[int, Shards]  # by model-parallel rank
    others: list[StoragePath]  # what is no part of any layout that we know
    layers: dict[int, dict[int, StoragePath]] = field(
        default_factory=dict
    )  # a pipeline's: by tensor-parallel rank, layer
    universal: StoragePath | None = None
    offloaded: StoragePath | None = None

    @classmethod
    def scan(cls, folder: StoragePath) -> TagFolder:
        found = cls(folder, {}, [])
        for entry in folder.iterdir():  # sorted, so a plain name comes before its FastPersist copies
            found._add(entry)
        return found

    def _add(self, entry: StoragePath) -> None:
        patterns = (_MODEL, _OPTIMIZER, _LAYER, _EXPERT, _EXPERT_OPTIMIZER)
        match = next(filter(None, (pattern.fullmatch(entry.name) for pattern in patterns)), None)
        if match is None:
            if entry.name == UNIVERSAL_FOLDER and entry.is_dir():
                self.universal = entry
            elif entry.name == SWAP_FOLDER and entry.is_dir():
                self.offloaded = entry
            else:
                self.others.append(entry)
            return
        mp_rank = int(match["mp"] or 0)
        if match.re is _LAYER:
            self.layers.setdefault(mp_rank, {}).setdefault(int(match["layer"]), entry)
            return
        shards = self.groups.setdefault(mp_rank, Shards(self.folder, mp_rank=mp_rank))
        if match.re is _OPTIMIZER:
            shards.optimizers.setdefault(bool(match["bf16"]), {}).setdefault(int(match["rank"]), entry)
        elif match.re is _EXPERT:
            shards.experts.setdefault((int(match["layer"]) if match["layer"] else None, int(match["expert"])), entry)
        elif match.re is _EXPERT_OPTIMIZER:
            shards.expert_optimizers.setdefault(int(match["rank"]), entry)
        elif match["rank"]:
            shards.rank_models.setdefault(int(match["rank"]), entry)
        else:
            shards.model = shards.model or entry

    @property
    def plain(self) -> bool:
        """Whether the names are those of a job that was split by data alone, and kept its state in memory."""
        experts = any(shards.experts or shards.expert_optimizers for shards in self.groups.values())
        return not (set(self.groups) - {0} or experts or self.layers or self.universal or self.offloaded)

    @property
    def stage_3(self) -> bool:
        return any(shards.rank_models for shards in self.groups.values())

    def model_files(self) -> list[StoragePath]:
        """Rank 0's first."""
        groups = [shards for _, shards in sorted(self.groups.items())]
        return [
            file for each in groups for file in (each.model, *dict(sorted(each.rank_models.items())).values()) if file
        ]

    def files(self) -> list[StoragePath]:
        """Every `torch.save` file of the save that is there."""
        shards = [path for shards in self.groups.values() for path in shards.files()]
        layers = [path for layers in self.layers.values() for path in layers.values()]
        return [*shards, *layers, *_below(self.universal, ".pt")]


def _below(folder: StoragePath | None, suffix: str) -> list[StoragePath]:
    """The files in a folder and in the folders that it holds."""
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")] if folder else []
    entries = [inner for entry in entries for inner in (entry.iterdir() if entry.is_dir() else [entry])]
    return [entry for entry in entries if entry.name.endswith(suffix) and not entry.name.startswith(".")]


def require_ranks(
    files: Mapping[int, StoragePath], world_size: int, folder: StoragePath, kind: str
) -> list[StoragePath]:
    """The files of ranks 0 to `world_size` - 1. Those of higher ranks are left over from an earlier, larger job."""
    if not 0 < world_size <= MAX_RANKS:
        raise ValueError(f"a world size of {world_size}")
    absent = [rank for rank in range(world_size) if rank not in files]
    if absent:
        raise missing_shards(folder, kind, absent, world_size, files.values())
    return [files[rank] for rank in range(world_size)]


def missing_shards(
    folder: StoragePath, kind: str, ranks: list[int], world_size: int, like: Iterable[StoragePath]
) -> DamagedError:
    sibling = next(iter(like), None)
    name = re.sub(r"(?<=pp_rank_)\d+", str(ranks[0]), sibling.name) if sibling else f"*_{kind[:5]}_states.pt"
    which = f"file of rank {ranks[0]} is" if len(ranks) == 1 else f"files of ranks {format_ranks(ranks)} are"
    return DamagedError(
        f"the {kind} {which} missing ({name}); the job had {pluralize(world_size, 'rank')}",
        file=folder,
        advice="If the job had no shared filesystem, the rest is on its other nodes: copy it here.",
        code="shards-missing",
    )


def missing_files(folder: StoragePath, what: str, names: Collection[str]) -> DamagedError:
    """`what` is a kind of file, as in "expert file"."""
    return DamagedError(
        f"{pluralize(len(names), what)} are missing ({abbreviate(names, 5)})"
        if len(names) > 1
        else f"the {what} {abbreviate(names)} is missing",
        file=folder,
        advice="If the job had no shared filesystem, the rest is on its other nodes: copy it here.",
        code="shards-missing",
    )


def open_shard(path: StoragePath) -> TorchFile:
    file = open_torch_file(path)
    check_name(path, file.saved_as)
    return file


def check_name(path: StoragePath, saved_as: str | None) -> None:
    """Refuse a file that was saved under another rank's name."""
    for pattern in (_MODEL, _OPTIMIZER, _LAYER, _EXPERT, _EXPERT_OPTIMIZER):
        then, now = pattern.fullmatch(f"{saved_as}.pt"), pattern.fullmatch(path.name)
        numbers = [key for key in pattern.groupindex if key != "bf16"]
        if then and now and any(then[key] and now[key] and then[key] != now[key] for key in numbers):
            advice = "Give the files their original names, or copy them again."
            raise DamagedError(f"was saved as {saved_as}.pt", file=path, advice=advice, code="shards-mixed")


def mixed(file: StoragePath, what: str, here: object, there: object, other: StoragePath) -> DamagedError:
    return DamagedError(
        f"is from another save than {other.name}: its {what} is {here}, not {there}",
        file=file,
        advice="Bring together the files of one save, or use an earlier checkpoint.",
        code="shards-mixed",
    )


def unknown_layout(path: StoragePath, what: str) -> UnsupportedError:
    advice = "Load it in the job that wrote it, and save the weights from there."
    return UnsupportedError(f"holds {what}, which Shardwright cannot read", file=path, advice=advice)
