"""What each rank saved for itself: under ZeRO-3, a model file with its own buffers and client state."""

from __future__ import annotations

from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.files import TagFolder, mixed
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.storage.paths import StoragePath


class RankModels:
    """The model file of each rank of a new job. Added ranks take the old ones' in turn."""

    def __init__(self, contents: ZeroContents, folder: StoragePath) -> None:
        shards = TagFolder.scan(folder).groups
        self._paths = shards[0].rank_models if len(shards) == 1 else {}
        self._first, self._saved = contents.model, contents.world_size

    def may_differ(self) -> bool:
        """Without opening them. If rank 0 has no state of its own, a file that has some is of another size."""
        own = self._first.buffer_names or self._first.client_state
        return len(self._paths) > 1 and bool(own or len({path.size() for path in self._paths.values()}) > 1)

    def of(self, rank: int) -> ModelFile:
        first, old = self._first, rank % self._saved
        if not old or old not in self._paths:
            return first
        own = ModelFile(self._paths[old])
        if own.step != first.step:
            raise mixed(own.path, "step", own.step, first.step, first.path)
        return own
