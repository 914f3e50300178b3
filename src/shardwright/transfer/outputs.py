"""Writes a command's outputs, whole or not at all, alone or with a launcher's other processes."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from shardwright.storage.commit import join, staged
from shardwright.storage.paths import StoragePath
from shardwright.storage.staging import Staging, is_marker
from shardwright.tensors import Source
from shardwright.transfer.communicator import COMMUNICATOR, reduce_checksums
from shardwright.transfer.executor import CopyItem, Progress, run

if TYPE_CHECKING:
    from shardwright.storage.addresses import Target


class LazyFiles(Mapping[str, Source]):
    """Files by relative name. Each is laid out anew when it is asked for, so a thousand ranks' take little memory."""

    def __init__(self, makers: Mapping[str, Callable[[], Source]]) -> None:
        self._makers = dict(makers)

    def __getitem__(self, name: str) -> Source:
        return self._makers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def makers(self, folder: str = "") -> dict[str, Callable[[], Source]]:
        """For building another set, in which these lie in `folder`."""
        return {posixpath.join(folder, name): make for name, make in self._makers.items()}


class Folder(NamedTuple):
    """A folder to write: its files by relative name, and their sizes."""

    files: Mapping[str, Source]
    sizes: Mapping[str, int]

    @classmethod
    def of(cls, files: Mapping[str, Source]) -> Folder:
        return cls(files, {name: source.size for name, source in files.items()})


class Written(NamedTuple):
    """The files that were written. `unchecked` are the source files that gave bytes which no checksum covers."""

    sizes: dict[str, int]
    unchecked: list[str]


def write_outputs(
    outputs: Mapping[Target, Folder | Source],
    *,
    force: bool,
    partial: bool = False,
    progress: Progress | None = None,
    last: Callable[[], Mapping[str, Source]] | None = None,
    check: Callable[[StoragePath], None] | None = None,
    mode: int = 0o666,
) -> Written:
    """Nothing appears until all is written and checked, and then the first output appears last.

    Args:
        partial: As for the executor.
        last: Gives more files for the first output, once all others are written. Every process calls it.
        check: Is shown the first output, before that is published.
        mode: The most that any of the files may allow.
    """
    comm = COMMUNICATOR.get()
    files: list[tuple[Target, str | None, int]] = []
    for output, content in outputs.items():
        sizes = content.sizes.items() if isinstance(content, Folder) else [(None, content.size)]
        files += [(output, name, size) for name, size in sizes]
    stagings: dict[Target, Staging] = {}
    with ExitStack() as stack:
        with comm.together():
            for output, content in outputs.items() if comm.rank == 0 else ():
                whole = staged(output, folder=isinstance(content, Folder), size=sum(f[2] for f in files), force=force)
                stagings[output] = stack.enter_context(whole)
        tickets = comm.share([staging.ticket for staging in stagings.values()])[0]
        # Only whoever started an upload can finish it, and rank 0 publishes.
        held = [name is None or (isinstance(output, StoragePath) and is_marker(name)) for output, name, _ in files]
        ranks = comm.deal([size for _, _, size in files])
        mine = [file for file, rank, keep in zip(files, ranks, held, strict=True) if comm.rank == (0 if keep else rank)]

        def move(output: Target, name: str | None) -> CopyItem:
            content = outputs[output]
            source = content.files[str(name)] if isinstance(content, Folder) else content
            return CopyItem(source, stagings[output].sink(name, mode & source.mode))

        with comm.together():
            if comm.rank:
                stagings = {output: join(output, ticket) for output, ticket in zip(outputs, tickets, strict=True)}
                stack.push(lambda failure, *_: _discard(stagings.values()) if failure else None)
            plan = (move(output, name) for output, name, _ in mine)
            verifier = run(
                plan, total=sum(f[2] for f in mine), partial=partial, progress=progress, finish_checks=comm.size == 1
            )
        with comm.together():
            unchecked = verifier.unchecked_files() if comm.size == 1 else reduce_checksums(verifier, comm, partial)
        more = last() if last else {}
        with comm.together():
            if more and comm.rank == 0:
                first = next(iter(stagings.values()))
                run(CopyItem(source, first.sink(name, mode & source.mode)) for name, source in more.items())
            if check and comm.rank == 0:
                check(next(iter(stagings.values())).reopen())
            stack.close()
    return Written({str(output / name if name else output): size for output, name, size in files}, unchecked)


def _discard(stagings: Iterable[Staging]) -> None:
    for staging in stagings:
        staging.discard()
