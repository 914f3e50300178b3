"""Which frame of a stack a hang report names."""

import sys
from pathlib import Path
from types import SimpleNamespace

import shardwright
from shardwright.monitor import stacks


def position_in(*files):
    """`files` start with the innermost frame's."""
    frames = "".join(f'  File "{file}", line 7 in call\n' for file in files)
    return stacks.dumped_position(f"Thread 0x01 (most recent call first):\n{frames}", 1)


def test_generated_code_is_not_taken_for_the_script(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    assert position_in("<string>", "/project/train.py").place == "train.py:7"


def test_a_collective_is_seen_where_torch_is_installed_beside_us(monkeypatch):
    beside = Path(shardwright.__file__).parents[1]
    for name in ("torch", "deepspeed"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=str(beside / name / "__init__.py")))
    found = position_in(beside / "torch/distributed/c10d.py", beside / "deepspeed/runtime/engine.py", "/p/train.py")
    assert found.place == "train.py:7"
    assert stacks.in_collective(found.inside)
