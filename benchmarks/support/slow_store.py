"""``slow://``, a read-only object store over local files, on which each request waits as it does on a real one."""

import os
import time

import fsspec
from fsspec.implementations.local import LocalFileSystem

LATENCY = 0.030  # seconds for each request
RATE = 50e6  # bytes a second on each connection
_PAGE = 1000  # names in one reply


def wait(size: int = 0) -> None:
    time.sleep(LATENCY + size / RATE)


class SlowStore(fsspec.AbstractFileSystem):
    protocol, root_marker = "slow", "/"
    _disk = LocalFileSystem()

    def info(self, path, **_):
        wait()
        return self._disk.info(self._strip_protocol(path))

    def ls(self, path, detail=True, **_):
        found = self._disk.ls(self._strip_protocol(path), detail=detail)
        for _page in range(0, len(found) + 1, _PAGE):
            wait()
        return found

    def cat_file(self, path, start=None, end=None, **_):
        start = start or 0
        with open(self._strip_protocol(path), "rb", buffering=0) as file:
            size = (os.fstat(file.fileno()).st_size if end is None else end) - start
            wait()
            data = os.pread(file.fileno(), size, start)
        time.sleep(len(data) / RATE)
        return data


fsspec.register_implementation(SlowStore.protocol, SlowStore)
