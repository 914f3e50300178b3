"""Simulated machines, each with its own network stack, host name and disk. They reach each other and nothing else."""

import contextlib
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.servers import need

INTERFACE = "eth0"


@dataclass(frozen=True)
class Machine:
    address: str
    pid: int  # of the process that holds its namespaces
    folder: Path  # where it mounts its disk

    def command(self, *command):
        """The command, as run on this machine from the top of its disk."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={self.folder}", *map(str, command)]

    def run(self, script):
        subprocess.run(self.command("sh", "-ec", script), check=True)


@contextlib.contextmanager
def machines(top, names):
    """A `Machine` for each name. Its disk is the folder top/NAME, which it sees at top/disk."""
    ip, mounted = need("ip"), top / "disk"
    addresses = {name: f"192.0.2.{number}" for number, name in enumerate(names, 1)}
    (top / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{a} {name}\n" for name, a in addresses.items()))
    mounted.mkdir()
    with contextlib.ExitStack() as stack:

        def start(address):
            # It ends when its input closes, so also if this process is killed.
            hold = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo ready; exec cat"]
            holder = stack.enter_context(subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout.readline() == b"ready\n", "namespaces need root"
            return Machine(address, holder.pid, mounted)

        switch, made = start(""), {}
        switch.run(f"{ip} link add switch up type bridge")
        for name, address in addresses.items():
            made[name] = machine = start(address)
            (top / name).mkdir()
            switch.run(f"{ip} link add {name} up master switch type veth peer name {INTERFACE} netns {machine.pid}")
            machine.run(
                f"{ip} link set lo up; {ip} address add {address}/24 dev {INTERFACE}; {ip} link set {INTERFACE} up;"
                f"hostname {name}; mount --bind ../hosts /etc/hosts; mount --bind ../{name} ../disk"
            )
        yield made
