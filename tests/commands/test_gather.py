"""`gather` and `--also`, from folders and from a real OpenSSH server."""

import json
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file

import shardwright
from shardwright.storage import shell
from shardwright.storage.addresses import locate
from tests import servers
from tests.cases import assert_identical, case, snapshot
from tests.commands.test_export_failures import flip_a_master, from_another_step
from tests.damage import make_run

ZERO3, TRAINER = case("ds0.20-z3-bf16-w3-frozen"), case("ds0.20-z2-bf16-w2-trainer")
RANK_1 = "global_step3/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
AWKWARD = "it's a $(touch hacked) `x`; [*] -run"


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    keys = tmp_path_factory.mktemp("sshd")
    with servers.ssh_server(keys) as port:
        yield keys, port


@pytest.fixture
def relay(sshd, tmp_path, monkeypatch):
    """Every host name leads to the server: "flaky" through the relay, and "down" to a closed port."""
    keys, port = sshd
    relay = servers.Relay(port)
    ports = {"down": servers.free_port(), "flaky": relay.port, "*": port}
    monkeypatch.setenv("SHARDWRIGHT_SSH", servers.ssh_command(tmp_path, keys, ports))
    monkeypatch.setattr(shell, "PAUSES", (0.0,))
    yield relay
    relay.close()


def scatter(whole, folder, nodes):
    """As a job with one rank on each node leaves it."""
    for file in (path for path in whole.rglob("*") if path.is_file()):
        rank = next((r for r in range(nodes) if f"pp_rank_{r}_" in file.name or f"state_{r}." in file.name), 0)
        copy = folder / f"node{rank}" / file.relative_to(whole)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    return [folder / f"node{rank}" for rank in range(nodes)]


def files(folder):
    return {str(path.relative_to(folder)): data for path, data in snapshot(folder).items() if data is not None}


@pytest.mark.parametrize("level", ["", "checkpoint-3", "checkpoint-3/global_step3"])
def test_from_folders_in_any_order(cli, tmp_path, level):
    nodes = scatter(TRAINER.checkpoint, tmp_path, 2)
    result = cli("gather", *(node / level for node in reversed(nodes)), tmp_path / "out")
    assert files(tmp_path / "out") == files(TRAINER.checkpoint / "checkpoint-3")
    assert "unproven" in result.stderr


def test_over_ssh_with_paths_that_stay_text(cli, tmp_path, relay, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second, third = scatter(ZERO3.checkpoint, tmp_path / AWKWARD, 3)
    cli("gather", first, f"a:{second}", f"b:{third}/", "out")
    assert files(tmp_path / "out") == files(ZERO3.checkpoint)
    cli("export", f"a:{first}", "w.safetensors", "--also", second, "--also", f"b:{third}")
    assert_identical(load_file("w.safetensors"), ZERO3.weights())
    assert "not a host name" in cli("gather", "--", "-oProxyCommand=touch hacked:/x", "other", status=2).stderr
    assert not list(tmp_path.rglob("hacked"))


def test_hosts_from_a_hostfile_or_slurm(cli, tmp_path, relay, monkeypatch):
    nodes = scatter(ZERO3.checkpoint, tmp_path, 3)
    (tmp_path / "hostfile").write_bytes(b"\xef\xbb\xbf# nodes\r\na slots=8\r\nflaky slots=8\r\n")
    cli("gather", "--hostfile", tmp_path / "hostfile", *nodes, tmp_path / "newcomer", tmp_path / "one")
    assert relay.downloaded
    monkeypatch.setenv("SLURM_JOB_NODELIST", "gpu[01-02]")
    result = json.loads(cli("gather", "--slurm", *nodes, tmp_path / "two", "--json").stdout)
    assert all(source.startswith("gpu01:") for source in result["sources"])
    assert files(tmp_path / "one") == files(tmp_path / "two") == files(ZERO3.checkpoint)


def test_an_unreachable_host(cli, tmp_path, relay):
    error = cli("gather", ZERO3.checkpoint, "down:/run", tmp_path / "out", status=1).stderr
    assert "down: cannot be reached" in error
    assert "refused" in error
    assert not list(tmp_path.glob("*out*"))


def test_a_busy_server_and_a_configuration_made_for_logging_in(tmp_path, relay):
    with (tmp_path / "ssh_config").open("a") as config:
        config.write("\n  RemoteCommand tmux\n  RequestTTY force\n")
    relay.cut_after, relay.cuts = 0, 1  # as sshd hangs up past MaxStartups
    one, other = locate(f"flaky:{ZERO3.checkpoint}"), locate(f"flaky:{tmp_path}")
    assert (one / "latest").read_bytes() == b"global_step3"
    assert (relay.cuts, one.host) == (0, other.host)


@pytest.fixture
def far_side(tmp_path, monkeypatch):
    """Every host is a shell here that greets its user, and has the programs that the test writes."""
    (tmp_path / "bin").mkdir()

    def program(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\nPATH=${{PATH#*:}}\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    program("ssh", f"echo Welcome; echo 'Lmod: no such module' >&2; PATH={tmp_path}/bin:/usr/bin:/bin exec /bin/sh")
    monkeypatch.setenv("SHARDWRIGHT_SSH", str(tmp_path / "bin/ssh"))
    return program


@pytest.mark.parametrize(
    ("name", "script", "cause"),
    [
        ("find", "echo 'find: -printf: unknown primary or operator' >&2; exit 1", "GNU find"),
        ("find", """find "$@"; case $* in *mindepth*) echo "find: 'x': Stale file handle" >&2; esac""", "Stale"),
        ("find", 'echo You have mail; find "$@"', "something else on the host"),
        ("dd", "echo 'dd: error reading: Input/output error' >&2; exit 1", "cannot be read: dd: error"),
        ("dd", 'echo; dd "$@"', "something else on the host"),
    ],
    ids=["BSD", "half a listing", "noise in a listing", "bad disk", "noise in data"],
)
def test_trouble_on_the_far_side_is_named(cli, tmp_path, far_side, name, script, cause):
    assert (locate(f"a:{ZERO3.checkpoint}") / "latest").read_bytes() == b"global_step3"
    far_side(name, script)
    assert cause in cli("gather", f"b:{ZERO3.checkpoint}", tmp_path / "out", status=1).stderr


@pytest.mark.parametrize("command", ["latest", "verify"])
def test_a_lost_link_is_not_damage(cli, tmp_path, far_side, command):
    make_run(tmp_path / "run", ZERO3.name, [1, 2])
    far_side("dd", 'case $1 in *step2*optim*) exit 1; esac; dd "$@"')
    result = cli(command, f"a:{tmp_path}/run", "--json", status=1)
    assert json.loads(result.stdout)["error"]["code"] == "host-unreachable"


def test_gathering_in_place_would_replace_this_nodes_pieces(cli, tmp_path, far_side, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "here")
    root = ZERO3.copy_to(tmp_path / "run")
    assert "is a source" in cli("gather", "--slurm", root, root, "--force", status=1).stderr


def test_a_tag_gets_past_a_garbled_latest(tmp_path):
    root = ZERO3.copy_to(tmp_path / "run")
    (root / "latest").write_text("global_step2\nglobal_step3\n")
    shardwright.gather(root, tmp_path / "out", tag="global_step3")
    assert (tmp_path / "out/latest").read_bytes() == b"global_step3"


def test_missing_ranks_are_named(cli, tmp_path):
    nodes = scatter(ZERO3.checkpoint, tmp_path, 3)
    assert "ranks 1-2" in cli("gather", nodes[0], tmp_path / "out", status=1).stderr
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize("spare", [False, True], ids=["only copy", "second copy"])
def test_pieces_of_different_saves_are_refused(cli, tmp_path, spare):
    nodes = scatter(ZERO3.checkpoint, tmp_path, 3)
    from_another_step(nodes[1] / RANK_1)
    error = cli("gather", *nodes, *[ZERO3.checkpoint] * spare, tmp_path / "out", "--json", status=1).stdout
    assert json.loads(error)["error"]["code"] == "shards-mixed"
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("damage", [flip_a_master, lambda path: path.write_bytes(path.read_bytes()[:999])])
def test_a_bad_copy_fails_or_gives_way_to_a_good_one(cli, tmp_path, damage):
    nodes = scatter(ZERO3.checkpoint, tmp_path, 3)
    damage(nodes[1] / RANK_1)
    assert f"node1/{RANK_1}" in cli("gather", *nodes, tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()
    cli("gather", *nodes, ZERO3.checkpoint, tmp_path / "out")
    assert files(tmp_path / "out") == files(ZERO3.checkpoint)


def test_a_cut_transfer_is_taken_up_again(cli, tmp_path, relay):
    whole = ZERO3.copy_to(tmp_path / "whole")
    state = torch.load(whole / RANK_1, weights_only=False)
    torch.save(state | {"ballast": torch.randn(8_000_000)}, whole / RANK_1)
    first, second, third = scatter(whole, tmp_path, 3)
    command = ("gather", first, f"flaky:{second}", third, tmp_path / "out", "--json")

    relay.cut_after = 20_000_000
    assert json.loads(cli(*command, status=1).stdout)["error"]["code"] == "host-unreachable"
    assert not (tmp_path / "out").exists()
    (kept,) = tmp_path.glob(".out*/global_step3/bf16_zero_pp_rank_2*")
    flip_a_master(kept)

    relay.cut_after, relay.cuts = relay.downloaded + relay.uploaded + 10_000_000, 1  # once is no failure
    assert json.loads(cli(*command).stdout)["reused_bytes"] > 0
    assert relay.cuts == 0
    assert files(tmp_path / "out") == files(whole)
    assert zipfile.ZipFile(tmp_path / "out" / RANK_1).testzip() is None
    assert not list(tmp_path.glob(".out*"))


def test_a_remote_file_that_changes_is_noticed(tmp_path, relay):
    (tmp_path / "file").write_bytes(bytes(100_000))
    place = locate(f"a:{tmp_path}/file")
    assert place.read(0, 10) == bytes(10)
    (tmp_path / "file").write_bytes(b"")
    with pytest.raises(shardwright.DamagedError, match="changed while"):
        place.read(50_000, 10)


def test_force_never_replaces_a_source(cli, tmp_path):
    nodes = scatter(ZERO3.checkpoint, tmp_path, 3)
    before = snapshot(tmp_path)
    assert "is a source" in cli("gather", *nodes, nodes[1], "--force", status=1).stderr
    assert snapshot(tmp_path) == before


def test_a_manifest_tells_apart_saves_that_look_alike(cli, tmp_path):
    other = ZERO3.copy_to(tmp_path / "other")
    state = torch.load(other / RANK_1, weights_only=False)
    state["optimizer_state_dict"]["fp32_flat_groups"][0].data += 1
    torch.save(state, other / RANK_1)
    for name, source in (("a", ZERO3.checkpoint), ("b", other)):
        shardwright.reshard(source, tmp_path / name, world_size=3)
    nodes = scatter(tmp_path / "a", tmp_path, 3)
    assert shardwright.gather(nodes, tmp_path / "whole").proven
    assert files(tmp_path / "whole") == files(tmp_path / "a")

    assert "another save" in cli("gather", *nodes, tmp_path / "b", tmp_path / "out", status=1).stderr
    shutil.copyfile(tmp_path / "b" / RANK_1, nodes[1] / RANK_1)
    assert "manifest" in cli("gather", *nodes, tmp_path / "out", status=1).stderr
    assert (
        "manifest" in cli("export", nodes[0], tmp_path / "out", "--also", nodes[1], "--also", nodes[2], status=1).stderr
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_checking_the_pieces_where_they_lie(cli, tmp_path, relay, command):
    first, second = scatter(TRAINER.checkpoint, tmp_path, 2)
    assert "good for resuming" in cli(command, first, "--also", f"b:{second}").stdout
