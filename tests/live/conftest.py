from importlib.util import find_spec

import pytest


@pytest.fixture(scope="session")
def make_jobs(tmp_path_factory):
    """For fixtures wider than one test: ``with make_jobs(folder) as jobs: ...``."""
    if find_spec("deepspeed") is None:
        pytest.skip("real jobs need DeepSpeed; `make test` installs it")
    from tests.live.harness import Jobs
    from tests.live.server import ForkServer

    scratch = tmp_path_factory.mktemp("jobs")
    server = ForkServer(scratch / "server.log")
    yield lambda folder: Jobs(server, folder, scratch)
    server.close()


@pytest.fixture
def jobs(make_jobs, tmp_path):
    """Starts real multi-process jobs in ``tmp_path``: see ``tests.live.harness``."""
    with make_jobs(tmp_path) as jobs:
        yield jobs
