"""Ways to damage a copy of a real checkpoint. They use `zipfile` and the truth files, never our own reader."""

import os
import shutil
import struct
import zipfile

import pytest

from tests.cases import case

#: Three ranks each, and frozen parameters.
STAGES = {1: "ds0.20-z1-bf16-w3-frozen", 2: "ds0.20-z2-bf16-w3-frozen", 3: "ds0.20-z3-bf16-w3-frozen"}


def optimizer_file(root, rank):
    return next(root.rglob(f"*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"))


def model_file(root):
    return min(root.rglob("*mp_rank_00_model_states.pt"))


def codes(result, severity=None):
    return sorted({each.code for each in result.findings if severity in (None, each.severity)})


def only(result, code):
    (found,) = [each for each in result.findings if each.code == code]
    return found


def largest_record(file):
    """Where a zip's largest tensor record starts, and its size."""
    with zipfile.ZipFile(file) as archive:
        member = max((m for m in archive.infolist() if "/data/" in m.filename), key=lambda m: m.file_size)
    lengths = struct.unpack_from("<HH", file.read_bytes(), member.header_offset + 26)
    return member.header_offset + 30 + sum(lengths), member.file_size


def overwrite(file, offset, data):
    with file.open("r+b") as stream:
        stream.seek(offset)
        stream.write(data)


def flip_bit(file, offset=None, bit=0):
    """By default the lowest bit of a number in the middle of the largest tensor."""
    if offset is None:
        start, size = largest_record(file)
        offset = start + size // 8 * 4
    overwrite(file, offset, bytes([file.read_bytes()[offset] ^ 1 << bit]))


def resave(file, change):
    """Pass each record through `change(name, data)`, with new checksums: as if the job had saved that."""
    with zipfile.ZipFile(file) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    changed = {name: change(name.partition("/")[2], data) for name, data in records.items()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in changed.items():
            archive.writestr(name, data)
    return changed != records


def as_bytes(tensor):
    return tensor.contiguous().view(pytest.importorskip("torch").uint8).numpy().tobytes()


def poke(files, tensor, value):
    """Save `value` in place of the first element of `tensor`, which is found by its first three."""
    old = tensor.flatten()[:3]
    new = old.clone()
    new[0] = value
    assert any([resave(file, lambda _, data: data.replace(as_bytes(old), as_bytes(new))) for file in files])  # noqa: C419


def set_step(file, step):
    """Make a file of step 3 claim another."""

    def change(name, data):
        if name == "data.pkl" and (key := data.find(b"global_steps")) > 0:
            at = data.index(b"K\x03", key)
            return data[: at + 1] + bytes([step]) + data[at + 2 :]
        return struct.pack("<f", step) if data == struct.pack("<f", 3) else data

    assert resave(file, change)


def make_run(folder, name, steps):
    """A run with a copy of one real save at each step. Returns each step's checkpoint."""
    source = case(name).checkpoint
    trainer = (source / "checkpoint-3").is_dir()
    made = {}
    for step in steps:
        root = folder / f"checkpoint-{step}" if trainer else folder
        shutil.copytree(
            source / "checkpoint-3" if trainer else source, root, copy_function=shutil.copyfile, dirs_exist_ok=True
        )
        for path in (root, root / "global_step3"):
            path.chmod(0o755)
        tag = (root / "global_step3").rename(root / "unnamed")
        for file in tag.iterdir():
            set_step(file, step)
        tag = tag.rename(root / f"global_step{step}")
        (root / "latest").write_text(tag.name)
        made[step] = root if trainer else tag
    return made


def age(folder, seconds=3600):
    for path in folder.rglob("*"):
        then = path.stat().st_mtime - seconds
        os.utime(path, (then, then))
