"""``-m benchmarks.support.slow_mount FOLDER MOUNT``: a read-only FUSE mount of a folder, as slow as the mock store."""

import os
import sys

import mfusepy

from benchmarks.support.slow_store import wait


class SlowMount(mfusepy.Operations):
    """Each lookup, listing, open and read is a request. The kernel keeps no data, and asks for 1 MiB at the most."""

    use_ns = True

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def getattr(self, path, fh=None):
        wait()
        status = os.stat(self.folder + path)
        return {"st_mode": status.st_mode, "st_size": status.st_size, "st_nlink": 1, "st_mtime": status.st_mtime_ns}

    def readdir(self, path, fh):
        wait()
        return [".", "..", *os.listdir(self.folder + path)]

    def open(self, path, flags):
        wait()
        return os.open(self.folder + path, os.O_RDONLY)

    def read(self, path, size, offset, fh):
        data = os.pread(fh, size, offset)
        wait(len(data))
        return data

    def release(self, path, fh):
        os.close(fh)
        return 0


if __name__ == "__main__":
    options = {"ro": True, "direct_io": True, "attr_timeout": 60, "entry_timeout": 60, "max_threads": 256}
    mfusepy.FUSE(SlowMount(sys.argv[1]), sys.argv[2], foreground=True, **options)
