"""Nodes whose different disks have the same path. Lightning broadcasts an absolute one, so its tests need this."""

import ctypes
import os
import shutil
import subprocess

import pytest


def require_mounts(common):
    """Make the folder `common`, and skip unless ranks may mount on it."""
    common.mkdir(exist_ok=True)
    probe = ["unshare", "--mount", "mount", "--bind", common.parent, common]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True, check=False).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("private mount namespaces need root")


def private_mount(common):
    """A function after which the calling rank sees its node's folder at the path `common`."""

    def enter():
        libc, new_namespace, recursive_private, bind = ctypes.CDLL(None, use_errno=True), 0x20000, 0x44000, 0x1000
        assert libc.unshare(new_namespace) == 0
        assert libc.mount(None, b"/", None, recursive_private, None) == 0
        assert libc.mount(os.fsencode(os.getcwd()), os.fsencode(common), None, bind, None) == 0
        os.chdir(common)

    return enter
