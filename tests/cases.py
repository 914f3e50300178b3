"""Real checkpoints, each with the truth that was read from the live engine."""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
SHARED = ROOT.parent / "shared"
WEIGHT_KINDS = ("fp32", "frozen", "buffer")


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def name(self):
        return self.folder.name

    @property
    def checkpoint(self):
        return self.folder / "checkpoint"

    @cached_property
    def facts(self):
        return json.loads((self.folder / "truth.json").read_text())

    @cached_property
    def truth(self):
        pytest.importorskip("torch")
        from safetensors.torch import load_file

        return load_file(self.folder / "truth.safetensors")

    def has(self, *words):
        return any(word in self.name for word in words)

    @property
    def lacks_frozen(self):
        return not self.facts.get("frozen_saved", True) or self.name == "ds0.8.3-z3-fp16-w2-frozen"

    def weights(self, dtype=None):
        """The state dict that the files hold, aliases included."""
        dtype = dtype or pytest.importorskip("torch").float32
        kinds = ("fp32", "buffer") if self.lacks_frozen else WEIGHT_KINDS
        found = {key.partition("/")[2]: value for key, value in self.truth.items() if key.partition("/")[0] in kinds}
        found |= {alias: found[owner] for alias, owner in self.facts["tied"].items() if owner in found}
        return {name: value.to(dtype) if value.is_floating_point() else value for name, value in found.items()}

    def state(self):
        return {key: value for key, value in self.truth.items() if key.partition("/")[0] not in WEIGHT_KINDS}

    def copy_to(self, destination):
        """A copy of the checkpoint that a test may change."""
        shutil.copytree(self.checkpoint, destination, copy_function=shutil.copyfile)
        for folder in (destination, *(path for path in destination.rglob("*") if path.is_dir())):
            folder.chmod(0o755)
        return destination


def all_cases():
    """Those in the repository, and the larger set beside it if that is there."""
    folders = [*(SHARED / "checkpoints").glob("ds*"), *DATA.glob("ds*")]
    return [Case(folder) for _, folder in sorted({folder.name: folder for folder in folders}.items())]


def case(name):
    for parent in (DATA, SHARED / "checkpoints", SHARED / "damaged"):
        if (parent / name).is_dir():
            return Case(parent / name)
    pytest.skip(f"{name} is in the larger set of checkpoints, which is not here")


def each_case(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def assert_identical(found, expected):
    """The same names, types, shapes and bits."""
    torch = pytest.importorskip("torch")
    assert sorted(found) == sorted(expected)
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        assert torch.equal(*(t.contiguous().reshape(-1).view(torch.uint8) for t in (found[name], value))), name


def snapshot(folder):
    """Everything below a folder, to show that nothing changed."""
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}
