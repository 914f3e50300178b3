"""ZeRO-3 checkpoints of any size: a real one's files, saved again by torch with other parameters in them."""

import math
import sys
import tempfile
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch

from benchmarks.support.checkpoints import WORLD_SIZE, checkpoint, resharded

MANY_TENSORS = {f"layers.{number}.weight": (256, 255 + number % 3) for number in range(1000)}

_BLOCK = 1 << 24
_PERIOD = 1_000_003  # a prime, so that no misplaced stretch has the right values


def values(rank: int, start: int, stop: int) -> np.ndarray:
    """What a rank's flat buffers hold at these positions."""
    return ((np.arange(start, stop) + 1000 * rank) % _PERIOD + 1).astype(np.float32)


def write_checkpoint(folder: Path, real: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
    tag = (real / "latest").read_text()
    (folder / tag).mkdir(parents=True)
    (folder / "latest").write_text(tag)
    length = sum(-(-math.prod(shape) // WORLD_SIZE) for shape in shapes.values())
    for rank in range(WORLD_SIZE):
        (model_file,) = (real / tag).glob(f"*pp_rank_{rank}_*model_states.pt")
        model = torch.load(model_file, weights_only=False)
        model["module"] = {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes}
        model["param_shapes"] = [{name: torch.Size(shape) for name, shape in shapes.items()}]
        torch.save(model | {"buffer_names": [], "shared_params": {}}, folder / tag / model_file.name)

        (optimizer_file,) = (real / tag).glob(f"*pp_rank_{rank}_*optim_states.pt")
        with redirect_stdout(sys.stderr):  # this imports DeepSpeed, whose warnings would land in the Markdown
            saved = torch.load(optimizer_file, weights_only=False, mmap=True)
        with tempfile.NamedTemporaryFile(dir=folder) as backing:  # mapped three times, to fit in memory
            period = values(rank, 0, _PERIOD + _BLOCK)
            for start in range(0, length, _BLOCK):
                backing.write(period[start % _PERIOD :][: min(_BLOCK, length - start)])
            backing.flush()
            masters, first, second = (torch.from_file(backing.name, size=length, dtype=torch.float32) for _ in range(3))
            wrapper = saved["optimizer_state_dict"]
            inner = wrapper["optimizer_state_dict"]
            wrapper["fp32_flat_groups"] = [masters]
            inner["state"] = {0: inner["state"][0] | {"exp_avg": first, "exp_avg_sq": second}}
            inner["param_groups"] = [inner["param_groups"][0] | {"params": [0]}]
            torch.save(saved, folder / tag / optimizer_file.name)


def many_ranks(work: Path) -> Path:
    """`MANY_TENSORS` on 1,024 ranks, kept in the work folder."""
    if not (folder := work / "many-tensors").exists():
        real = checkpoint(work, 3)
        with tempfile.TemporaryDirectory(dir=work) as name:
            write_checkpoint(Path(name, "run"), real, MANY_TENSORS)
            Path(name, "run").rename(folder)
    return resharded(folder, 1024)


def check_export(folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Both ends of each rank's piece of each tensor, as the safetensors library reads them."""
    from safetensors import safe_open

    files = [safe_open(path, "np") for path in folder.glob("*.safetensors")]
    slices = {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118 (not a mapping)
    offset = 0
    for name, (rows, columns) in shapes.items():
        piece = rows * columns // WORLD_SIZE
        for row in (0, rows // WORLD_SIZE - 1, rows // WORLD_SIZE, rows - 1):
            rank, start = divmod(row * columns, piece)
            if not np.array_equal(
                slices[name][row : row + 1][0], values(rank, offset + start, offset + start + columns)
            ):
                raise RuntimeError(f"row {row} of {name} is wrong in {folder}")
        offset += piece
