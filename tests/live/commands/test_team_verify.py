"""`verify` under a launcher finds what one process finds."""

import json

import pytest
import torch

from tests.cases import case
from tests.commands.test_export_failures import flip_a_master
from tests.commands.test_gather import RANK_1
from tests.live.commands.test_team import SOURCES, team


@pytest.mark.parametrize("name", SOURCES)
def test_the_same_findings(jobs, cli, tmp_path, name):
    root = case(name).copy_to(tmp_path / "run")
    assert [status for status, _ in team(jobs, 3, "verify", root)] == [0] * 3

    flip_a_master(root / RANK_1)
    other = root / RANK_1.replace("rank_1", "rank_0")
    state = torch.load(other, weights_only=False)
    wrapper = state["optimizer_state_dict"]
    wrapper.get("optimizer_state_dict", wrapper.get("base_optimizer_state"))["state"][0]["exp_avg"][:] = float("nan")
    torch.save(state, other)
    alone = json.loads(cli("verify", root, "--json", status=1).stdout)
    assert {"checksum-mismatch", "non-finite"} <= {finding["code"] for finding in alone["findings"]}
    first, *others = team(jobs, 3, "verify", root, "--json")
    assert (first[0], json.loads(first[1])) == (1, alone)
    assert others == [(1, "")] * 2
