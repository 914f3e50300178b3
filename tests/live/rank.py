"""The life of one forked rank."""

import atexit
import faulthandler
import os
import pickle
import runpy
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from tests.live import devices

DUMP_STACKS = signal.SIGXCPU  # a signal that neither the frameworks nor Shardwright use


@dataclass(frozen=True)
class Launch:
    call: bytes  # unpickled only in the rank, since that imports the test's module
    files: Path  # the rank's stdout, stderr, result and error go in this folder
    cwd: Path
    env: dict
    path: list
    join_group: bool
    group_timeout: float


class _HostPickler(cloudpickle.Pickler):
    """Takes tensors off the GPU."""

    def reducer_override(self, value):
        if isinstance(value, sys.modules["torch"].Tensor) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(self.proto)
        return super().reducer_override(value)


def as_main(*argv):
    """A job function that acts as ``python ARGV``: a script and its arguments, or ``-m MODULE`` and its arguments."""
    argv = [str(word) for word in argv]
    if argv[0] == "-m":
        sys.argv = argv[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = argv
        sys.path.insert(0, str(Path(argv[0]).resolve().parent))
        runpy.run_path(argv[0], run_name="__main__")


def main(launch):
    status = 0
    try:
        _enter(launch)
        function, args, kwargs = pickle.loads(launch.call)
        if launch.join_group:
            devices.join_group(launch.group_timeout)
        result = function(*args, **kwargs)
        with (launch.files / "result.part").open("wb") as file:
            _HostPickler(file).dump(result)
        (launch.files / "result.part").rename(launch.files / "result")
    except SystemExit as request:
        status = request.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        status = 1
        sys.excepthook(*sys.exc_info())
        (launch.files / "error").write_text(traceback.format_exc())
    finally:
        _leave(status)


def _enter(launch):
    from lightning.pytorch.utilities import rank_zero_only

    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with (launch.files / name).open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored if pytest runs in the background
    os.chdir(launch.cwd)
    os.environ.update(launch.env)
    sys.path[:] = launch.path
    sys.argv = ["train.py"]
    rank_zero_only.rank = int(os.environ["RANK"])  # Lightning read it at import


def _leave(status):
    """The interpreter's exit sequence, less the teardown of modules, which takes longer than most jobs."""
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
