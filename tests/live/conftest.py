from importlib.util import find_spec

import pytest

from tests.live import devices


@pytest.fixture(scope="session")
def make_jobs(tmp_path_factory):
    """For fixtures wider than one test: ``with make_jobs(folder) as jobs: ...``."""
    if find_spec("deepspeed") is None:
        pytest.skip("real jobs need DeepSpeed; `make test` installs it")
    from tests.live.harness import Jobs
    from tests.live.server import ForkServer

    scratch = tmp_path_factory.mktemp("jobs")
    servers = {kind: ForkServer(scratch / f"server-{kind}.log", kind) for kind in devices.KINDS}
    yield lambda folder, device=devices.KIND: Jobs(servers[device], folder, scratch, device)
    for server in servers.values():
        server.close()


@pytest.fixture
def jobs(make_jobs, tmp_path, request):
    """Starts real multi-process jobs in ``tmp_path``: see ``tests.live.harness``."""
    with make_jobs(tmp_path, "cpu" if request.node.get_closest_marker("on_cpu") else devices.KIND) as jobs:
        yield jobs
