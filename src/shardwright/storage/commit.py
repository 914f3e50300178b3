"""The way to write anything: it appears whole, or not at all. `renames` does that on a disk, `uploads` in a store."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path

from shardwright.storage.addresses import Target
from shardwright.storage.renames import check_local, join_locally, staged_locally
from shardwright.storage.staging import Staging
from shardwright.storage.uploads import check_upload, join_upload, uploading


def check_output(output: Target, *, folder: bool, size: int = 0, force: bool = False) -> None:
    """Refuse an output that cannot work, before anything is written."""
    if isinstance(output, Path):
        check_local(output, folder, size, force)
    else:
        check_upload(output, folder=folder, force=force)


def staged(output: Target, *, folder: bool, size: int = 0, force: bool = False) -> AbstractContextManager[Staging]:
    """Make `output` appear whole when the block ends, or not at all. `size` is the free space it needs."""
    if isinstance(output, Path):
        return staged_locally(output, folder=folder, size=size, force=force)
    return uploading(output, folder=folder, force=force)


def join(output: Target, ticket: str) -> Staging:
    """Another process's staging of the same output. That process publishes it."""
    return join_locally(output, ticket) if isinstance(output, Path) else join_upload(output, ticket)


def write_file(output: Target, data: bytes) -> None:
    """Create or replace a small file, durably and in one step."""
    with staged(output, folder=False, force=True) as staging:
        sink = staging.sink()
        try:
            sink.open(len(data))
            sink.write(0, memoryview(data))
            sink.close()
        except BaseException:
            sink.abort()
            raise
