"""16 ranks under `torchrun` on four machines with no shared disk. `make test-cluster` runs it."""

import os
import pickle
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.live import devices
from tests.live.network import INTERFACE, machines
from tests.live.recipe import Recipe

pytestmark = [
    pytest.mark.skipif(not os.environ.get("SHARDWRIGHT_TEST_CLUSTER"), reason="starts 28 interpreters"),
    pytest.mark.on_cpu,
]

RECIPE = Recipe(stage=3, features=("tied", "frozen"), global_batch=48, steps=6, out="unbroken", save_at=(2, 4, 6))
NAMES = ["node0", "node1", "node2", "node3"]
VICTIM = 9


def keep(name, result):
    if os.environ["RANK"] == "0":
        Path(name).write_bytes(pickle.dumps(result))


def until_killed():
    """An unbroken run, and then the same with Shardwright, until a rank is killed as it writes its last save."""
    import shardwright
    from shardwright.runs.commit import name_of_staged
    from shardwright.storage import disk
    from tests.live.runs import train

    keep("unbroken.pickle", train(RECIPE))
    create = disk.create

    def create_or_die(path, *mode):
        descriptor = create(path, *mode)
        last = "global_step6" in map(name_of_staged, path.parents)
        if last and "optim_states" in path.name and os.environ["RANK"] == str(VICTIM):
            os.kill(os.getpid(), signal.SIGKILL)
        return descriptor

    disk.create = create_or_die
    train(RECIPE.but(out="run"), before=lambda engine: shardwright.attach(engine, background=True, replicas=2))
    shardwright.wait()


def resumed():
    import shardwright
    from tests.live.runs import train

    recipe = RECIPE.but(stage=2, out="run", resume=True, save_at=(6,))
    keep("resumed.pickle", train(recipe, before=lambda engine: shardwright.attach(engine, replicas=2)))


def test_a_killed_job_goes_on_without_one_of_its_machines(jobs, cli):
    from safetensors.torch import load_file

    from tests.live.truth import differences

    top = jobs.folder
    with machines(top, NAMES) as cluster:

        def launch(function, names):
            return jobs.torchrun(
                ["-m", __name__, function.__name__],
                4 * len(names),
                nodes=names,
                hosts=[cluster[name].address for name in names],
                wrap=lambda node, command: cluster[names[node]].command(*command),
                env={"GLOO_SOCKET_IFNAME": INTERFACE},
                timeout=900,
            )

        outcomes = launch(until_killed, NAMES).wait()
        assert "SIGKILL" in outcomes[VICTIM // 4].stderr, outcomes[VICTIM // 4].describe()
        assert all(each.status and not each.stopped for each in outcomes), [each.describe() for each in outcomes]
        unbroken = pickle.loads((top / "node0/unbroken.pickle").read_bytes())
        for name in NAMES:
            assert len(list((top / name / "run/global_step4").glob("*optim_states.pt"))) == 8
        shutil.rmtree(top / "node0/run")
        launch(resumed, NAMES[:0:-1]).results()

    after = pickle.loads((top / "node3/resumed.pickle").read_bytes())
    assert after.start.differences(unbroken.saved[4]) == []
    assert after.losses == pytest.approx({step: unbroken.losses[step] for step in (5, 6)}, rel=1e-5)
    disks = [top / "node1/run", "--also", top / "node2/run"]  # any two of the three have every file
    cli("verify", *disks)
    cli("export", disks[0], top / "model", *disks[1:])
    found = load_file(top / "model/model.safetensors")
    assert differences({name: found[name] for name in after.end.masters}, after.end.masters) == []


if __name__ == "__main__":
    devices.start(frameworks=False, timeout=600)
    globals()[sys.argv[1]]()
