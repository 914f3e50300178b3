"""Sees the status with which `sys.exit` ends the process. Python hands it to no hook and to no exit handler."""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Callable
from typing import NoReturn


def watch(note: Callable[[object], None]) -> None:
    """Call `note` with the code of a SystemExit that nothing has caught.

    The interpreter reads `code` from that exception once the last frame has gone, so the attribute is given a getter.
    A wrapper around `sys.exit` alone would miss `raise SystemExit(1)`, and would count exits that the script catches.
    """
    slot = vars(SystemExit)["code"]

    def read(request: SystemExit) -> object:
        code = slot.__get__(request)
        if sys._getframe().f_back is None:
            note(code)
        return code

    gc.get_referents(vars(SystemExit))[0]["code"] = property(read, slot.__set__, slot.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))

    if sys.version_info < (3, 12):
        sys.exit = _exit


def _exit(status: object = None, /) -> NoReturn:
    """`sys.exit`, which before Python 3.12 makes no exception object unless a handler needs one."""
    raise SystemExit(status)
