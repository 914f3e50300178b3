"""Each rank's model file keeps its own state through a reshard, and files that are alike are interpreted once."""

import pytest
import torch

import shardwright
from shardwright.checkpoint import manifest
from shardwright.formats.deepspeed import rank_state
from shardwright.formats.deepspeed.model_file import ENGINE_KEYS, ModelFile
from tests.cases import case

RANKS = 12  # from rank 10 on, the names and so the files are longer


def model_file(root, rank):
    (found,) = root.glob(f"*/zero_pp_rank_{rank}_*model_states.pt")
    return found


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("state_of", "most"),
    [
        (lambda rank: None, 1),
        (lambda rank: 7, 1),
        (lambda rank: 1 if rank == 10 else None, 4),
        (lambda rank: None if rank == 3 else 1, 3),
        (lambda rank: torch.tensor(rank % 2), 3),
    ],
    ids=["none", "alike", "one has some", "one has none", "in tensors"],
)
@pytest.mark.sample(4)
def test_client_state_stays_with_its_rank(tmp_path, monkeypatch, state_of, most, zipped):
    old, new = tmp_path / "old", tmp_path / "new"
    shardwright.reshard(case("ds0.20-z3-bf16-w4-tinygroup").checkpoint, old, world_size=RANKS)
    (listed,) = old.glob(f"*/{manifest.NAME}")
    listed.unlink()
    for rank in range(RANKS):
        saved = torch.load(model_file(old, rank), weights_only=False)
        saved = {key: value for key, value in saved.items() if key in ENGINE_KEYS} | {"buffer_names": []}
        own = {} if state_of(rank) is None else {"x": state_of(rank)}
        torch.save(saved | own, model_file(old, rank), _use_new_zipfile_serialization=zipped)
    opened = []
    monkeypatch.setattr(rank_state, "ModelFile", lambda path: opened.append(path) or ModelFile(path))
    shardwright.reshard(old, new, world_size=RANKS + 3)
    for rank in range(RANKS + 3):
        assert torch.load(model_file(new, rank), weights_only=False).get("x") == state_of(rank % RANKS)
    assert not zipped or len(set(opened)) <= most
