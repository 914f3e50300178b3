import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from shardwright.cli.main import cli as command_line
from tests import servers

pytest.register_assert_rewrite("tests.cases")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
