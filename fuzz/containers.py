"""Fuzzes the parsers with atheris: `pip install atheris`, then `python fuzz/containers.py TARGET [LIBFUZZER FLAGS]`.

TARGET is torch, safetensors, pickle, or save (verify and inspect, on a save with one altered pickle).
A parser may refuse its input. Any other exception, a hang, or a large
allocation is a fault: libFuzzer saves the input under build/fuzz/, and its kind belongs in
tests/serialization/test_fuzzed.py.
"""

import contextlib
import io
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["shardwright"], enable_loader_override=False):
    from shardwright import inspect, verify
    from shardwright.errors import ShardwrightError
    from shardwright.serialization import pickler, unpickler
    from shardwright.serialization.inert import parts_of
    from shardwright.serialization.pickled_tensors import as_view
    from shardwright.serialization.safetensors import read_safetensors
    from shardwright.serialization.torch_reader import check_ends, interpreting, open_torch_file
    from shardwright.storage.paths import LocalPath
    from shardwright.transfer.executor import read
    from shardwright.transfer.sources import Slice

ROOT = Path(__file__).parents[1]
SEED_CASES = ("ds0.20-z3-bf16-w2-fastwriter-legacy", "ds0.20-z3-bf16-w4-tinygroup", "ds0.5.10-z3-fp16-w2")
SAVE_CASES = ("ds0.20-z0-bf16-w2", "ds0.20-z2-bf16-w2-lightning", "ds0.20-z3-bf16-w3-frozen")
SHARDS = [path for name in SAVE_CASES for path in sorted((ROOT / "tests" / "data" / name).rglob("*_states.pt"))]
MAX_READ = 1 << 16


class InMemory(LocalPath):
    def __init__(self, data):
        super().__init__("input")
        self.data = data

    def size(self):
        return len(self.data)

    def read_into(self, offset, out):
        if offset < 0 or offset + len(out) > len(self.data):
            raise ShardwrightError("is cut short")
        out[:] = self.data[offset : offset + len(out)]


def sample(tensor):
    read(Slice(tensor.source, 0, min(tensor.nbytes, MAX_READ)))


def fuzz_torch(data):
    place = InMemory(data)
    with contextlib.suppress(ShardwrightError):
        check_ends(place)
    with contextlib.suppress(ShardwrightError):
        file = open_torch_file(place)
        list(file.records())
        values, seen = [file.value], set()
        for value in values:
            if id(value) not in seen:
                seen.add(id(value))
                with interpreting(place):
                    tensor = (view := as_view(value)) and view.tensor()
                if tensor:
                    sample(tensor)
                else:
                    values += parts_of(value)


def fuzz_safetensors(data):
    with contextlib.suppress(ShardwrightError):
        for tensor in read_safetensors(InMemory(data)).values():
            sample(tensor)


def fuzz_pickle(data):
    """What is read must also be written back."""
    try:
        value, _ = unpickler.loads(data, lambda saved: saved)
    except (unpickler.PickleError, unpickler.PickleLimitError):
        return
    with contextlib.suppress(ShardwrightError):
        pickler.dumps(value)


def fuzz_save(data):
    """The first byte chooses the shard, and the rest takes the place of its pickle."""
    shard = SHARDS[data[0] % len(SHARDS)] if data else SHARDS[0]
    with tempfile.TemporaryDirectory() as name:
        folder = shutil.copytree(shard.parent, Path(name, shard.parent.name), copy_function=shutil.copyfile)
        with zipfile.ZipFile(shard) as old, zipfile.ZipFile(folder / shard.name, "w") as new:
            for member in old.namelist():
                new.writestr(member, data[1:] if member.endswith("/data.pkl") else old.read(member))
        verify(folder)
        inspect(folder, tensors=True)


def without_checksums(data):
    """Otherwise nearly every change to the pickle would stop at its CRC."""
    for member in zipfile.ZipFile(io.BytesIO(data)).infolist():
        data = data.replace(member.CRC.to_bytes(4, "little"), bytes(4))
    return data


def seeds(target):
    for number, shard in enumerate(SHARDS if target == "save" else ()):
        with zipfile.ZipFile(shard) as archive:
            yield bytes([number]) + archive.read(archive.namelist()[0])
    for name in SEED_CASES if target != "save" else ():
        case = ROOT / "tests" / "data" / name
        if target == "safetensors":
            yield (case / "truth.safetensors").read_bytes()
            continue
        for path in case.rglob("*rank_0_*_states.pt*"):
            data = path.read_bytes()
            if target == "torch":
                yield data
            if zipfile.is_zipfile(path):
                archive = zipfile.ZipFile(path)
                yield without_checksums(data) if target == "torch" else archive.read(archive.namelist()[0])


def main():
    targets = {"torch": fuzz_torch, "safetensors": fuzz_safetensors, "pickle": fuzz_pickle, "save": fuzz_save}
    if len(sys.argv) < 2 or sys.argv[1] not in targets:
        sys.exit(__doc__)
    corpus = ROOT / "build" / "fuzz" / sys.argv[1]
    corpus.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(seeds(sys.argv[1])):
        (corpus / f"seed-{number}").write_bytes(data)
    defaults = ["-max_total_time=120", "-timeout=20", "-rss_limit_mb=1024", f"-artifact_prefix={corpus}-"]
    atheris.Setup([sys.argv[0], str(corpus), *defaults, *sys.argv[2:]], targets[sys.argv[1]])
    atheris.Fuzz()


if __name__ == "__main__":
    main()
