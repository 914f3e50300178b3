"""Commands under a launcher: the same bytes as from one process, and the same error on every rank."""

import contextlib
import io
import json
import os

import pytest

from tests.cases import case
from tests.commands.test_export_failures import flip_a_master
from tests.commands.test_gather import RANK_1, files

SOURCES = ["ds0.20-z2-bf16-w3-frozen", "ds0.20-z3-bf16-w3-frozen"]
SMALL_FILES = ("--max-shard-size", "1500", "--optimizer")


def shardwright(*args, slurm=False):
    """The command line in a rank. Returns its exit status and what it printed."""
    from shardwright.cli.main import cli

    if slurm:
        step = {"SLURM_PROCID": os.environ.pop("RANK"), "SLURM_STEP_NUM_TASKS": os.environ.pop("WORLD_SIZE")}
        os.environ.update(step, SLURM_STEP_ID="0", SLURM_STEP_NODELIST=os.environ.pop("MASTER_ADDR"))
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), pytest.raises(SystemExit) as end:
        cli([str(arg) for arg in args])
    return end.value.code, printed.getvalue()


def team(jobs, size, *args, slurm=False, **options):
    return jobs.run(lambda: shardwright(*args, slurm=slurm), size, join_group=False, **options)


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize(("size", "slurm"), [(2, True), (3, False)])
def test_export(jobs, cli, tmp_path, name, size, slurm):
    cli("export", case(name).checkpoint, tmp_path / "alone", *SMALL_FILES)
    first, *others = team(jobs, size, "export", case(name).checkpoint, "team", *SMALL_FILES, slurm=slurm)
    assert (first[0], "Wrote team" in first[1], "unchecked" in first[1]) == (0, True, False)
    assert others == [(0, "")] * (size - 1)
    assert files(tmp_path / "team") == files(tmp_path / "alone")


@pytest.mark.parametrize("name", SOURCES)
def test_a_flipped_bit_in_a_record_that_no_rank_reads_whole(jobs, tmp_path, name):
    flip_a_master(case(name).copy_to(tmp_path / "run") / RANK_1)
    results = team(jobs, 3, "export", "run", "out", *SMALL_FILES)
    assert results == [results[0]] * 3
    assert (results[0][0], "was altered" in results[0][1]) == (1, True)
    assert not list(tmp_path.glob("*out*"))


def test_to_an_object_store(jobs, cli, bucket, tmp_path):
    source = case(SOURCES[1]).checkpoint
    cli("export", source, tmp_path / "alone", *SMALL_FILES)
    results = team(jobs, 2, "export", source, f"{bucket.url}/team", *SMALL_FILES, env=bucket.environment)
    assert [status for status, _ in results] == [0, 0]
    assert bucket.contents("team") == files(tmp_path / "alone")


@pytest.mark.parametrize("to", ["native", "dcp"])
@pytest.mark.parametrize("store", [False, True], ids=["disk", "object store"])
def test_reshard(jobs, cli, request, tmp_path, to, store):
    source, options = case("ds0.20-z3-bf16-w2-trainer").checkpoint, ("--world-size", 4, "--to", to)
    bucket = request.getfixturevalue("bucket") if store else None
    cli("reshard", source, tmp_path / "alone", *options)
    out = f"{bucket.url}/team" if store else tmp_path / "team"
    results = team(jobs, 2, "reshard", source, out, *options, env=bucket.environment if store else None)
    assert [status for status, _ in results] == [0, 0]
    written = [bucket.contents("team") if store else files(out), files(tmp_path / "alone")]
    if to == "native":  # a manifest has an id and a time of its own
        manifests = [json.loads(each.pop("global_step3/shardwright.json")) for each in written]
        assert (manifests[0]["files"], manifests[0]["beside"]) == (manifests[1]["files"], manifests[1]["beside"])
    assert written[0] == written[1]


def test_the_processes_listen_where_they_reach_the_first_node(jobs):
    """gloo's own choice is the address of the host's name, which other nodes may be unable to reach."""

    def listening():
        import psutil

        from shardwright.cli.launcher import launched_together
        from shardwright.cluster import network

        del os.environ["GLOO_SOCKET_IFNAME"]
        network._source_address = lambda host: "127.0.0.7"
        with launched_together() as team:
            assert team.share("x" * team.rank) == ["", "x"]
            return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    assert jobs.run(listening, 2, join_group=False)[1] == {"127.0.0.7"}
