import re
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from shardwright.cli.main import cli as command_line
from tests import servers
from tests.live import devices

ROOT = Path(__file__).parents[1]

pytest.register_assert_rewrite("tests.cases")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-torch", action="store_true", help="run only the tests that need no torch, and hide it")


def pytest_configure(config):
    if config.getoption("--no-torch"):
        sys.modules["torch"] = None
    elif obstacle := devices.obstacle():
        raise pytest.UsageError(obstacle)
    if devices.KIND != "cpu" and not find_spec("deepspeed"):
        raise pytest.UsageError(f"{devices.SWITCH} is {devices.KIND}, but DeepSpeed is not installed.")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    cases = defaultdict(list)
    for item in items:
        if (sample := item.get_closest_marker("sample")) and not item.get_closest_marker("wide"):
            cases[item.function, sample.args[0]].append(item)
    for (_, count), group in cases.items():
        kept = {turn * (len(group) - 1) // max(count - 1, 1) for turn in range(count)}
        for index, item in enumerate(group):
            if index not in kept:
                item.add_marker("slow")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--no-torch") and (collection_path.name == "live" or _needs_torch(collection_path)):
        return True
    return None


def _needs_torch(path):
    """By its own imports, and by those of the test modules that it takes helpers from."""
    text = path.read_text() if path.suffix == ".py" else ""
    helpers = re.findall(r"^from (tests[.\w]*\.test_\w+) import", text, re.MULTILINE)
    direct = re.search(r"^(import|from) (torch|safetensors\.torch|transformers)\b", text, re.MULTILINE)
    return bool(direct) or any(_needs_torch(ROOT / f"{name.replace('.', '/')}.py") for name in helpers)


@pytest.fixture
def cli():
    """Runs `shardwright ARGS` in this process. An exception that would be a traceback fails the test."""

    def run(*args, status=0, input=None):
        result = CliRunner().invoke(command_line, [str(arg) for arg in args], input=input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def bucket(s3_port, monkeypatch):
    for name, value in servers.s3_environment(s3_port).items():
        monkeypatch.setenv(name, value)
    return servers.Bucket(s3_port)
