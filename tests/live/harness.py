"""Real multi-process jobs, at about a second each. Tests get a ``Jobs`` from the ``jobs`` fixture.

    def test_sum(jobs):
        def add(start):                      # runs in every rank, the group already joined
            total = torch.tensor(start + dist.get_rank())
            dist.all_reduce(total)
            return int(total)

        assert jobs.run(add, 2, 10) == [21, 21]

    def test_resume(jobs):
        recipe = Recipe("trainer", stage=3, steps=2, save_at=(2,))       # tests.live.recipe
        saved = jobs.run(train, 2, recipe)[0]                            # tests.live.runs
        resumed = jobs.run(train, 2, recipe.but(resume=True, steps=4))[0]
        assert resumed.start.differences(saved.end) == []                # tests.live.truth

``run`` returns each rank's value, or raises with each rank's traceback. ``attempt`` never raises, and returns each
rank's ``Outcome`` (status, value, error, stdout, stderr). ``start`` returns a ``Job``, to watch output and send
signals. ``torchrun`` starts the real launcher, which costs ten seconds or more: for most scripts use
``jobs.run(as_main, 2, "train.py", ...)`` instead, with ``as_main`` from ``tests.live.rank``.

Ranks are forked from a server that has imported torch, DeepSpeed, transformers, Accelerate and Lightning and applied
the shims of ``tests.live.devices``, which chooses between the CPU and GPUs. It has not imported Shardwright. So:

- Functions, arguments and results travel by cloudpickle; lambdas and nested functions work. A module-level function
  makes each rank import its module. Monkeypatches in the test process do not reach the ranks.
- ``env`` comes too late for variables that those libraries read at import.
- A rank exits as Python does (threads joined, ``atexit`` run), but objects are not finalised.
- Ranks start in the test's ``tmp_path``, which is ``jobs.folder``. Whatever is left running is killed with the test.
"""

import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle

from tests.live import devices
from tests.live.job import Job
from tests.live.rank import Launch
from tests.live.server import environment

HOST = "127.0.0.1"


class Jobs:
    """Starts jobs in ``folder``, and keeps their captured output apart, in ``scratch``."""

    def __init__(self, server, folder, scratch, device=devices.KIND):
        self.folder = folder
        self._device = device
        self._server = server
        self._scratch = scratch
        self._started = []

    def run(self, function, world_size, /, *args, **options):
        """Each rank's return value; ``JobFailed`` if any rank fails or hangs. Options as for ``start``."""
        __tracebackhide__ = True
        return self.start(function, world_size, *args, **options).results()

    def attempt(self, function, world_size, /, *args, **options):
        """Each rank's ``Outcome``, however it ends. Options as for ``start``."""
        return self.start(function, world_size, *args, **options).wait()

    def start(
        self,
        function,
        world_size,
        /,
        *args,
        timeout=120,
        nodes=None,
        ranks_per_node=None,
        env=None,
        join_group=True,
        group_timeout=60,
        **kwargs,
    ):
        """Call ``function(*args, **kwargs)`` in each of ``world_size`` new processes.

        ``nodes`` gives each simulated node's working directory, relative to ``folder`` and made if absent. Ranks are
        spread evenly unless ``ranks_per_node`` lists a count for each. ``join_group=False`` leaves starting the process
        group to the function; ``group_timeout`` is how long a collective waits.
        """
        call = cloudpickle.dumps((function, args, kwargs))
        layout = self._layout(world_size, nodes, ranks_per_node)
        port = reserve_port()
        processes, folders = [], []
        for node, (cwd, size) in enumerate(layout):
            for local_rank in range(size):
                place = {
                    "MASTER_ADDR": HOST,
                    "MASTER_PORT": port.getsockname()[1],
                    "RANK": len(processes),
                    "WORLD_SIZE": world_size,
                    "LOCAL_RANK": local_rank,
                    "LOCAL_WORLD_SIZE": size,
                    "GROUP_RANK": node,
                    "GROUP_WORLD_SIZE": len(layout),
                }
                folders.append(self._new_folder())
                launch = Launch(call, folders[-1], cwd, _text(place | (env or {})), sys.path, join_group, group_timeout)
                processes.append(self._server.fork(launch))
        return self._keep(Job(processes, folders, port, timeout, forked=True))

    def torchrun(
        self, argv, world_size, *, timeout=240, nodes=None, ranks_per_node=None, env=None, wrap=None, hosts=None
    ):
        """Start ``torchrun ... ARGV`` once for each node; the job's processes are these launchers.

        The script calls ``tests.live.devices.start()`` first. ``wrap(node, command)`` may return a longer command,
        and ``hosts`` gives each node's address where that puts it on another network.
        """
        layout = self._layout(world_size, nodes, ranks_per_node)
        port = reserve_port()
        commands, hosts = [], hosts or [HOST] * len(layout)
        for node, (cwd, size) in enumerate(layout):
            command = [
                *(sys.executable, "-m", "torch.distributed.run"),
                *(f"--master-addr={hosts[0]}", f"--master-port={port.getsockname()[1]}", f"--local-addr={hosts[node]}"),
                *(f"--nnodes={len(layout)}", f"--node-rank={node}", f"--nproc-per-node={size}"),
                *map(str, argv),
            ]
            commands.append((wrap(node, command) if wrap else command, cwd))
        return self.launch(commands, port, timeout=timeout, env=env)

    def launch(self, commands, port, *, timeout=240, env=None):
        """Start each (command, working directory) as one job, which keeps the ``reserve_port()`` that it is given."""
        processes, folders = [], []
        for command, cwd in commands:
            folders.append(self._new_folder())
            with (folders[-1] / "stdout").open("wb") as stdout, (folders[-1] / "stderr").open("wb") as stderr:
                process = subprocess.Popen(
                    command,
                    cwd=cwd,
                    env=environment(self._device) | _text(env or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                )
            processes.append(process)
        return self._keep(Job(processes, folders, port, timeout, forked=False))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for job in self._started:
            job.stop()

    def _layout(self, world_size, nodes, ranks_per_node):
        folders = [self.folder / node for node in nodes or ["."]]
        sizes = ranks_per_node or [world_size // len(folders)] * len(folders)
        if sum(sizes) != world_size:
            raise ValueError(f"{world_size} ranks do not make nodes of {sizes}")
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        return list(zip(folders, sizes, strict=True))

    def _new_folder(self):
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def _keep(self, job):
        self._started.append(job)
        return job


def reserve_port():
    """A socket bound to a free loopback port. It never listens, so a server that sets SO_REUSEADDR can, while the
    system hands the port to nobody else until the socket is closed."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((HOST, 0))
    return holder


def _text(variables):
    return {name: str(value) for name, value in variables.items()}
