"""A checkpoint that is one file, seen as a folder of the same name that holds only that file."""

from __future__ import annotations

from shardwright.storage.paths import LocalPath, StoragePath
from shardwright.storage.union import UnionPath


class _Single(StoragePath):
    file: StoragePath

    def is_dir(self) -> bool:
        return self.file.is_file()

    def iterdir(self) -> list[StoragePath]:
        return [self.file]


class _Local(_Single, LocalPath):
    def _permissions(self) -> int:
        return 0o777  # the file has them


class _Remote(_Single, UnionPath):
    pass


def as_folder(file: StoragePath) -> StoragePath:
    folder = _Local(file.path) if isinstance(file, LocalPath) else _Remote([file])
    folder.file = file
    return folder
