"""A real OpenSSH server and a real S3 server on loopback, and a relay that can cut their links."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest

LOOPBACK = "127.0.0.1"


def need(program):
    """The path of a system program. CI installs them all, and there a missing one is a failure."""
    found = shutil.which(program, path=os.environ["PATH"] + ":/usr/sbin")
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return found


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def serving(command, port, log):
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError), socket.create_connection((LOOPBACK, port)):
                break
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def ssh_server(folder):
    """Yields its port. It lets in the current user, with the key `folder/user`."""
    sshd, port = need("sshd"), free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "home").mkdir()
    settings = [f"ListenAddress {LOOPBACK}:{port}", f"HostKey {folder}/host", f"AuthorizedKeysFile {folder}/user.pub"]
    settings += ["StrictModes no", "PasswordAuthentication no", "PidFile none", "MaxStartups 100"]
    settings += [f"SetEnv HOME={folder}/home"]  # so that the user's own start-up files are not run
    (folder / "sshd_config").write_text("\n".join(settings))
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    with serving([sshd, "-D", "-e", "-f", folder / "sshd_config"], port, folder / "log"):
        yield port


def ssh_command(folder, keys, ports):
    """An `ssh` for which every name is on loopback. `ports` has each name's; "*" is the rest."""
    lines = [f"Host {name}\n  Port {port}" for name, port in ports.items()]
    lines += [f"Host *\n  HostName {LOOPBACK}\n  User {getpass.getuser()}\n  IdentityFile {keys}/user"]
    lines += ["  StrictHostKeyChecking no\n  UserKnownHostsFile /dev/null\n  LogLevel ERROR"]
    (folder / "ssh_config").write_text("\n".join(lines))
    return f"ssh -F {folder}/ssh_config"


@contextlib.contextmanager
def s3_server(folder):
    port = free_port()
    with serving([sys.executable, "-m", "moto.server", "-H", LOOPBACK, "-p", str(port)], port, folder / "log"):
        yield port


def s3_environment(port):
    """Made-up keys, and no looking anywhere else for real ones."""
    return {
        "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{port}",
        "AWS_ACCESS_KEY_ID": "made-up-key-id",
        "AWS_SECRET_ACCESS_KEY": "made-up-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": LOOPBACK,
    }


class Bucket:
    """A new bucket. `environment` is what another process needs to reach it."""

    def __init__(self, port):
        import s3fs

        self.port, self.environment = port, s3_environment(port)
        self.url = f"s3://b{uuid.uuid4().hex}"
        self.fs = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        self.fs.mkdir(self.url)

    def put(self, folder, name):
        for file in folder.rglob("*"):
            if file.is_file():
                self.fs.pipe_file(f"{self.url}/{name}/{file.relative_to(folder)}", file.read_bytes())
        return f"{self.url}/{name}"

    def contents(self, name=""):
        start = f"{self.url}/{name}".removeprefix("s3://").rstrip("/")
        return {path.removeprefix(f"{start}/"): self.fs.cat_file(path) for path in self.fs.find(start)}

    def unfinished_uploads(self):
        return self.fs.list_multipart_uploads(self.url.removeprefix("s3://"))


class Relay:
    """Passes connections on to `port`, counting bytes. Past `cut_after` bytes it drops `cuts` of them."""

    def __init__(self, port):
        self.downloaded = self.uploaded = 0
        self.cut_after, self.cuts = float("inf"), float("inf")
        self._target, self._server = port, socket.create_server((LOOPBACK, 0))
        self.port = self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._server.accept()[0]
                server = socket.create_connection((LOOPBACK, self._target))
                for ends in ((client, server, "uploaded"), (server, client, "downloaded")):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small reply waits 40 ms
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, counter):
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                setattr(self, counter, getattr(self, counter) + len(data))
                if self.downloaded + self.uploaded > self.cut_after and self.cuts > 0:
                    self.cuts -= 1
                    break
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
