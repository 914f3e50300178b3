"""The commit protocol on an object store, which cannot rename: data first, and the files that readers look for last."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from shardwright.errors import OutputError
from shardwright.storage.leases import LEASE_NAME, Lease
from shardwright.storage.objects import ObjectPath
from shardwright.storage.sinks import Sink
from shardwright.storage.staging import Staging, already_exists, is_marker, wrong_kind
from shardwright.storage.union import in_parallel

_MIN_PART, _MAX_PARTS = 8 << 20, 9_000  # S3 takes parts from 5 MiB, and 10,000 of them


def part_size(size: int) -> int:
    return max(_MIN_PART, -(-size // _MAX_PARTS))


class _Upload(Sink):
    """An object that is not visible until `commit`. With `eager`, closing commits."""

    ordered = True

    def __init__(self, path: ObjectPath, eager: bool, allowed: Callable[[], None]) -> None:
        self.path, self._eager, self._allowed = path, eager, allowed
        self.committed = False
        self._file: Any = None

    def overhead(self, size: int) -> int:
        return min(size, _MIN_PART)

    def open(self, size: int) -> None:
        fs, path = self.path.fs, self.path.path
        self.distant = size <= _MIN_PART  # a longer one has one thread at a time
        self._file = self.path.call(lambda: fs.open(path, "wb", block_size=part_size(size), autocommit=False))

    def write(self, offset: int, data: memoryview) -> None:
        self.path.call(lambda: self._file.write(data), retry=False)  # the driver retries each part

    def close(self) -> None:
        if self._eager:
            self.commit()
        else:
            self.path.call(self._send_the_rest, retry=False)

    def _send_the_rest(self) -> None:
        """S3's driver keeps a closed file back when told to. Azure's publishes it, so the others' stay open."""
        from fsspec.spec import AbstractBufferedFile

        file = self._file
        if type(file).__module__.startswith("s3fs.") or not isinstance(file, AbstractBufferedFile):
            file.close()
        elif rest := file.buffer.tell():
            file.blocksize = rest  # a driver sends nothing less than a block
            file.flush()

    def commit(self) -> None:
        if self._file is not None:
            self._allowed()
            self.committed = True  # even a request that fails may have arrived
            self.path.call(self._file.close, retry=False)
            self.path.call(self._file.commit, retry=False)
            self._file = None

    def abort(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(Exception):
                file.discard()
            file.closed = True  # or collecting it would upload the rest


class _S3Upload(_Upload):
    """The driver sends one part after another. Here, whichever thread completes a part sends it."""

    ordered = False

    def overhead(self, size: int) -> int:
        """The client and its socket each copy a part."""
        return 3 * min(size, part_size(size))

    def open(self, size: int) -> None:
        self._size, self._part = size, part_size(size)
        self._filling: dict[int, tuple[io.BytesIO, int]] = {}  # by number: the part, and how much of it is missing
        self._lock = threading.Lock()
        if size > self._part:
            self._file = self.path.call(lambda: _Multipart(self.path))
        else:
            super().open(size)
        self.distant = True

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            number, within = divmod(offset, self._part)
            piece, data = data[: self._part - within], data[self._part - within :]
            offset += len(piece)
            if (part := self._add(number, within, piece)) is None:
                continue
            if isinstance(self._file, _Multipart):
                self.path.call(partial(self._file.send, number + 1, part))
            else:
                super().write(0, memoryview(part))

    def _add(self, number: int, within: int, piece: memoryview) -> bytes | None:
        """Returns the part, once it is complete."""
        size = min(self._part, self._size - number * self._part)
        with self._lock:
            part, missing = self._filling.pop(number) if number in self._filling else (io.BytesIO(bytes(size)), size)
            part.seek(within)
            if missing := missing - part.write(piece):
                self._filling[number] = part, missing
        return None if missing else part.getvalue()

    def abort(self) -> None:
        self._filling = {}
        super().abort()


class _Multipart:
    """One of S3's multipart uploads. It ends as a driver's file does, by `commit` or `discard`."""

    def __init__(self, path: ObjectPath) -> None:
        bucket, key, _ = path.fs.split_path(path.path)
        self._call = partial(path.fs.call_s3, Bucket=bucket, Key=key)
        self._id = self._call("create_multipart_upload")["UploadId"]
        self._parts: dict[int, dict[str, Any]] = {}

    def send(self, number: int, data: bytes) -> None:
        reply = self._call("upload_part", UploadId=self._id, PartNumber=number, Body=data)
        self._parts[number] = {key: reply[key] for key in ("ETag", "ChecksumSHA256") if key in reply}

    def close(self) -> None:
        """Each part has been sent already."""

    def commit(self) -> None:
        parts = [{"PartNumber": number, **part} for number, part in sorted(self._parts.items())]
        self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})

    def discard(self) -> None:
        self._call("abort_multipart_upload", UploadId=self._id)


class ObjectStaging(Staging):
    def __init__(self, output: ObjectPath, old: list[str], allowed: Callable[[], None] = lambda: None) -> None:
        """`allowed` raises if the output has become another writer's."""
        self._output, self._old, self._allowed = output, old, allowed
        self._uploads: list[_Upload] = []
        # One object is replaced in one step. Whichever of the two is there after a failure, it is whole.
        self._replaced_file = output.path if output.path in old else None

    @property
    def ticket(self) -> str:
        return "replacing" if self._old else "new"

    def sink(self, name: str | None = None, mode: int = 0o666) -> Sink:
        path = self._output if name is None else self._output / self._inside(name, self._output)
        # What is being replaced stays whole until all of the new data has been sent.
        kind = _S3Upload if hasattr(path.fs, "call_s3") else _Upload
        upload = kind(path, eager=name is not None and not self._old and not is_marker(name), allowed=self._allowed)
        self._uploads.append(upload)
        return upload

    def reopen(self) -> ObjectPath:
        """Commits the data. The markers are still held back, so they cannot be read."""
        self._remove([path for path in self._old if is_marker(path) and path != self._output.path])
        in_parallel(_Upload.commit, [each for each in self._uploads if not is_marker(each.path.name)])
        new = {upload.path.path for upload in self._uploads}
        self._remove([path for path in self._old if path not in new])
        self._old = []
        return self._output.at(self._output.path)

    def publish(self) -> None:
        self.reopen()
        for upload in sorted(self._uploads, key=lambda upload: upload.path.name == "latest"):
            upload.commit()
        self._allowed()

    def discard(self) -> None:
        for upload in self._uploads:
            upload.abort()
        with contextlib.suppress(Exception):
            paths = [upload.path.path for upload in reversed(self._uploads) if upload.committed]
            self._remove([path for path in paths if path != self._replaced_file])

    def _remove(self, paths: list[str]) -> None:
        if paths:
            self._allowed()

        def remove(path: str) -> None:  # one by one, because `rm` would take brackets in a name for a pattern
            self._output.call(lambda: self._output.fs.rm_file(path), absent=lambda: None)

        for path in filter(is_marker, paths):
            remove(path)
        in_parallel(remove, [path for path in paths if not is_marker(path)])


def check_upload(output: ObjectPath, *, folder: bool, force: bool) -> list[str]:
    """Refuse an output that cannot work. Returns the paths of the objects that it would replace."""
    if "/" not in output.path.strip("/"):
        raise OutputError("is a whole bucket", file=output, advice="Name a folder or a file inside it.")
    found: list[str] = output.call(lambda: output.fs.find(output.path), absent=list)
    # Consoles and mounts mark a folder with an object whose name ends in a slash.
    old = [path for path in found if not path.endswith(("/", LEASE_NAME))]
    if old and (old == [output.path]) == folder:
        raise wrong_kind(output, folder)
    if old and not force:
        raise already_exists(output)
    return old


@contextlib.contextmanager
def uploading(output: ObjectPath, *, folder: bool, force: bool) -> Iterator[Staging]:
    staging = ObjectStaging(output, check_upload(output, folder=folder, force=force))
    with contextlib.ExitStack() as stack:
        if folder or not force:  # one object that may replace another needs no lease
            lease = Lease(output, folder=folder)
            stack.enter_context(lease.held())
            staging = ObjectStaging(output, check_upload(output, folder=folder, force=force), lease.require)
        try:
            yield staging
            staging.publish()
        except BaseException:
            staging.discard()
            raise


def join_upload(output: ObjectPath, ticket: str) -> Staging:
    if ticket != "new":
        cause = "exists, and several processes cannot replace objects safely"
        raise OutputError(cause, file=output, advice="Delete it first, or choose another name.", code="output-exists")
    return ObjectStaging(output, [])
