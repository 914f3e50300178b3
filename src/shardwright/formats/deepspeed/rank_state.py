"""What each rank saved for itself: under ZeRO-3, a model file with its own buffers and client state."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from functools import cached_property

from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.files import TagFolder, mixed
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.serialization.torch_reader import ZipFile, interpreting, is_zip
from shardwright.storage.parallel import opening_ahead
from shardwright.storage.paths import StoragePath


class RankModels:
    """The model file of each rank of a new job. Added ranks take the old ones' in turn."""

    def __init__(self, contents: ZeroContents, folder: StoragePath) -> None:
        shards = TagFolder.scan(folder).groups
        self._paths = shards[0].rank_models if len(shards) == 1 else {}
        self._first, self._saved = contents.model, contents.world_size

    def first_alike(self, rank: int) -> int:
        """The lowest rank that is known to have the same buffers and client state."""
        return self._alike.get(rank % self._saved, 0)

    @cached_property
    def _alike(self) -> dict[int, int]:
        """The zips' checksums tell, so that of a thousand long pickles only those that differ are interpreted."""
        paths = {rank: path for rank, path in sorted(self._paths.items()) if rank < self._saved}
        marks_of = opening_ahead(_marks, paths.values())
        has_state: dict[Hashable, bool] = {}
        firsts: dict[Hashable, int] = {}
        alike = {}
        for rank, path in paths.items() if len(paths) > 1 else ():
            pickle, whole = marks_of(path)
            if pickle not in has_state:  # where rank 0 has some, a rank that has none differs from it too
                has_state[pickle] = _has_state(self._first) or _has_state(self.of(rank))
            alike[rank] = firsts.setdefault(whole, rank) if has_state[pickle] else 0
        return alike

    def of(self, rank: int) -> ModelFile:
        first, old = self._first, rank % self._saved
        if not old or old not in self._paths:
            return first
        own = ModelFile(self._paths[old])
        if own.step != first.step:
            raise mixed(own.path, "step", own.step, first.step, first.path)
        return own


def _has_state(model: ModelFile) -> bool:
    return bool(model.buffer_names or model.client_state)


def _marks(path: StoragePath) -> tuple[Hashable, Hashable]:
    """What stands for a file's pickle, and what for all of its values."""
    with interpreting(path):
        if not is_zip(path):
            return path.size(), path
        file = ZipFile(path)
        sums = {each.name: (each.size, each.crc) for each in file.records() if each.name.startswith("data")}
    return sums["data.pkl"], hashlib.sha256(repr(sums).encode()).digest() if file.checksummed else path
