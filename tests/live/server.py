"""A fork server: imports the frameworks once, then forks a process for each rank.

It never imports Shardwright or a test module, so each rank starts from stock DeepSpeed. Some releases start CUDA
when they are imported, and no fork can use it after that. Each rank is then a new interpreter, which is slower.
"""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from tests.live import devices, rank

ROOT = Path(__file__).resolve().parents[2]

# Also what the frameworks import on first use, which every rank would otherwise pay for. Older releases lack some.
PRELOADED = (
    "pytest",
    "torch._dynamo",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "s3fs",  # Lightning tries it
    "safetensors.torch",
    "transformers.trainer",
    "transformers.models.auto.modeling_auto",
    "transformers.models.gpt2.modeling_gpt2",
)


def environment(device=devices.KIND):
    """This process's variables, less those that would make a framework see another launcher."""
    foreign = ("SLURM_", "OMPI_", "PMI_", "ACCELERATE_", "TORCHELASTIC_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return inherited | devices.environment(device) | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}


class ForkServer:
    """The test process's side. The server starts at the first fork and ends when this process does."""

    def __init__(self, log, device):
        self._log, self._device = log, device
        self._lock = threading.Lock()
        self._process = None

    def fork(self, launch):
        return Forked(self, self.ask("fork", launch))

    def ask(self, *request):
        with self._lock:
            if self._process is None:
                self._start()
            try:
                self._connection.send(request)
                return self._connection.recv()
            except (EOFError, OSError):
                raise RuntimeError(f"the fork server died:\n{self._log.read_text()}") from None

    def close(self):
        if self._process is not None:
            self._connection.close()
            self._process.wait(60)

    def _start(self):
        self._connection, theirs = Pipe()
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.live.server", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._log.parent,
                env=environment(self._device),
                start_new_session=True,
            )


class Forked:
    """One rank, with the part of ``subprocess.Popen`` that a job uses."""

    def __init__(self, server, pid):
        self._server = server
        self.pid = pid

    def poll(self):
        return self._server.ask("poll", self.pid)

    def wait(self):
        return self._server.ask("reap", self.pid)


def _poll(pid):
    # The rank stays a zombie until it is reaped, so its id cannot pass to a stranger meanwhile.
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _reap(pid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(connection):
    """Answer requests until the test process goes away. Returns a launch in each forked rank, None in the server."""
    ranks = set()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            verb, argument = connection.recv()
            if verb == "fork":
                if (answer := os.fork()) == 0:
                    os.setpgid(0, 0)
                    connection.close()
                    return argument
                with contextlib.suppress(PermissionError):  # it has done so itself, and then called exec
                    os.setpgid(answer, answer)
                ranks.add(answer)
            elif verb == "poll":
                answer = _poll(argument)
            else:
                ranks.remove(argument)
                answer = _reap(argument)
            connection.send(answer)
    for pid in ranks:
        _reap(pid)
    return None


def _forks_have_the_device():
    import torch

    if (child := os.fork()) == 0:
        try:
            torch.zeros(1, device=devices.KIND)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def start_afresh(launch):
    """Replace this process by a new interpreter that runs the launch."""
    (file := launch.files / "launch").write_bytes(pickle.dumps(launch))
    code = f"import pickle; from tests.live import devices, rank; devices.shim(); file = open({str(file)!r}, 'rb')"
    os.execv(sys.executable, [sys.executable, "-c", f"{code}; rank.main(pickle.load(file))"])


def main():
    gc.disable()
    devices.shim()
    for name in PRELOADED:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()  # DeepSpeed calls gc.collect() often; each call would walk, and so copy, every inherited page
    gc.enable()
    run = rank.main if _forks_have_the_device() else start_afresh
    launch = _serve(Connection(int(sys.argv[1])))
    if launch is not None:
        run(launch)
    os._exit(0)


if __name__ == "__main__":
    main()
