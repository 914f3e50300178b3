"""`torch.save` files, with torch itself as the oracle in both directions."""

import argparse
import collections
import enum
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardwright import DamagedError, LazyTensor, UnsupportedError
from shardwright.serialization import torch_writer, unpickler
from shardwright.serialization.inert import Global
from shardwright.serialization.torch_reader import open_torch_file
from shardwright.serialization.weights import read_weights
from shardwright.storage.paths import LocalPath
from shardwright.storage.sinks import FileSink
from shardwright.transfer.executor import CopyItem, run
from shardwright.transfer.verifier import ChecksumVerifier
from tests.cases import assert_identical

both_containers = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def ours(path, verifier=None):
    return {
        name: LazyTensor(t, verifier or ChecksumVerifier()).torch() for name, t in read_weights(LocalPath(path)).items()
    }


def rewrite(path):
    copy = path.with_suffix(".copy")
    run([CopyItem(torch_writer.torch_file(open_torch_file(LocalPath(path)).value), FileSink(copy, copy))])
    return copy


def with_pickle(path, data):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", data)
    return LocalPath(path)


def zoo():
    base = torch.randn(6, 5, 4)
    big = torch.randn(1100, 1000)  # several windows
    tensors = {"base": base, "row": base[2], "permuted": base.permute(2, 0, 1), "stepped": base[1:, ::2, 1]}
    tensors |= {"expanded": torch.arange(4).expand(3, 4), "scalar": base[1, 1, 1], "empty": torch.empty(0, 3)}
    tensors |= {"big": big, "big_transposed": big.T, "big_column": big[:, 7], "parameter": torch.nn.Parameter(base + 1)}
    for dtype in (torch.bfloat16, torch.half, torch.double, torch.int8, torch.int32, torch.bool, torch.complex128):
        tensors[str(dtype)] = (base * 9).to(dtype).mT
    return tensors


@both_containers
@pytest.mark.parametrize("protocol", [2, 5])
def test_views_strides_and_types(tmp_path, zipped, protocol):
    tensors = zoo() | ({"fp8": torch.randn(5).to(torch.float8_e4m3fn)} if zipped else {})
    torch.save(tensors, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    assert_identical(ours(tmp_path / "a.pt"), tensors)
    copy = rewrite(tmp_path / "a.pt")
    assert zipfile.ZipFile(copy).testzip() is None
    assert_identical(torch.load(copy, weights_only=True, mmap=True), tensors)


@both_containers
def test_storages_saved_on_a_gpu(tmp_path, monkeypatch, zipped):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    tensors = {"w": torch.randn(7)}
    torch.save(tensors, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert b"cuda:3" in (tmp_path / "a.pt").read_bytes()
    assert_identical(ours(tmp_path / "a.pt"), tensors)


def test_zip64_headers(tmp_path, monkeypatch):
    tensors = {"a": torch.randn(300), "b": torch.randn(3)}
    torch.save(tensors, tmp_path / "a.pt")
    monkeypatch.setattr(torch_writer, "_ZIP64_FROM", 100)
    copy = rewrite(tmp_path / "a.pt")
    assert_identical(torch.load(copy), tensors)
    assert_identical(ours(copy), tensors)


def test_a_zip_without_checksums_is_read_and_called_unchecked(tmp_path):
    tensors, verifier = {"w": torch.randn(7)}, ChecksumVerifier()
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tensors, tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_identical(ours(tmp_path / "a.pt", verifier), tensors)
    assert verifier.unchecked_files() == [str(tmp_path / "a.pt")]


class Colour(enum.Enum):
    RED = 1


class Outer:
    class Inner(list):
        pass


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_unknown_classes_are_written_back_unchanged(tmp_path, protocol):
    loop = argparse.Namespace(items=Outer.Inner([1, 2]))
    loop.me = (loop,)
    plain = [Colour.RED, {1, 2}, frozenset("a"), b"\xff\0", bytearray(b"x"), -(2**70), 2**31, 1.5, "é\udc80", tmp_path]
    plain += [collections.defaultdict(list, a=[1]), {(1, 2): None}, torch.Size([2]), torch.bfloat16, range(3)]
    torch.save([plain, loop.me, np.arange(4)], tmp_path / "a.pt", pickle_protocol=protocol)
    found, (cycle,), array = torch.load(rewrite(tmp_path / "a.pt"), weights_only=False)
    assert [(type(x), x) for x in found] == [(type(x), x) for x in plain]
    assert cycle.me[0] is cycle
    assert (type(cycle.items), cycle.items) == (Outer.Inner, [1, 2])
    assert array.tolist() == [0, 1, 2, 3]


def test_nothing_in_a_pickle_is_called(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(Maker(), tmp_path / "a.pt")
    assert open_torch_file(LocalPath(tmp_path / "a.pt")).value.target == Global("posix", "mkdir")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "body",
    [b"]" * 5000 + b"a" * 4999, b")" + b"\x85" * 100_000, b"(" * 100_000, b"})" + b"q\0h\0\x86" * 60 + b"Ns"],
    ids=["lists", "tuples", "marks", "key that doubles"],
)
def test_deep_pickles_are_refused(tmp_path, body):
    with pytest.raises(UnsupportedError, match="past the limit"):
        open_torch_file(with_pickle(tmp_path / "a.pt", b"\x80\x02" + body + b"."))


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_OPERATIONS"])
def test_long_pickles_are_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(unpickler, limit, 1000)
    with pytest.raises(UnsupportedError, match="past the limit"):
        open_torch_file(with_pickle(tmp_path / "a.pt", pickle.dumps([1.5] * 2000)))


def test_a_view_that_passes_the_end_of_its_storage_is_refused(tmp_path):
    torch.save({"w": torch.zeros(7)}, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes().replace(b"K\x07\x85", b"K\x09\x85"))
    with pytest.raises(DamagedError, match="outside"):
        ours(tmp_path / "a.pt")


@given(st.data())
def test_slices_equal_torchs(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("slices") / "a.pt"
    whole = torch.arange(5 * 6 * 7.0).reshape(5, 6, 7).permute(data.draw(st.permutations(range(3))))
    torch.save({"w": whole}, path)
    bound = st.none() | st.integers(-8, 8)
    index = st.integers(-5, 4) | st.builds(slice, bound, bound, st.none() | st.integers(1, 3))
    key = data.draw(st.lists(index, max_size=3))
    if data.draw(st.booleans()):
        key.insert(data.draw(st.integers(0, len(key))), ...)
    lazy = LazyTensor(read_weights(LocalPath(path))["w"], ChecksumVerifier())
    assert lazy[tuple(key)].torch().equal(whole[tuple(key)])


def test_a_slice_reads_only_its_bytes(tmp_path, monkeypatch):
    whole = torch.randn(2000, 500)
    torch.save({"w": whole}, tmp_path / "a.pt")
    lazy = LazyTensor(read_weights(LocalPath(tmp_path / "a.pt"))["w"], ChecksumVerifier())
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    assert lazy[100:103].torch().equal(whole[100:103])
    assert sum(counts) == 3 * 500 * 4
