"""What import-linter cannot see: names in strings and attributes that belong to one package."""

import re

import pytest

from tests.cases import ROOT

SOURCE = ROOT / "src" / "shardwright"


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (r"zero_pp|mp_rank_|optim_states|model_states|offloaded_tensors", ("formats/deepspeed", "backends/deepspeed")),
        (
            r"ds_numel|ds_shape|ds_tensor|_zero3_|_get_zero_|bit16_groups|basic_optimizer|\._config\b",
            ("backends/deepspeed",),
        ),
        (r"\.tagged\b|formats\.(ONE_FILE|DEFAULT)\b", ("formats/", "runs/", "training/resuming/converting.py")),
        (r"distcp", ("formats/dcp",)),
        (r"rng_state_|random_states", ("checkpoint/conventions.py",)),
        (r"\bin \w+\.(cause|advice)\b|\.(cause|advice)\.(startswith|endswith)", ()),
    ],
)
def test_a_name_stays_in_its_package(pattern, homes):
    files = {path.relative_to(SOURCE).as_posix(): path.read_text() for path in SOURCE.rglob("*.py")}
    assert [name for name, text in files.items() if re.search(pattern, text) and not name.startswith(homes)] == []
