"""Our own checkpoints, cut and altered anywhere: the right tensors or a clear error, and nothing else."""

import io
import pickletools
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from shardwright import DamagedError, ShardwrightError, export, inspect, verify
from shardwright.serialization.torch_reader import check_ends
from shardwright.storage.paths import LocalPath
from tests import damage
from tests.cases import assert_identical, case
from tests.damage import STAGES

LEGACY = "ds0.20-z3-bf16-w2-fastwriter-legacy"


@pytest.fixture(scope="module", params=[*STAGES.values(), LEGACY])
def saved(request, tmp_path_factory):
    real = case(request.param)
    root = real.copy_to(tmp_path_factory.mktemp("fuzzed") / "run")
    return real, root, {file: file.read_bytes() for file in sorted(root.rglob("*_states.pt*"))}


def choose_file(data, originals):
    for file, content in originals.items():
        file.write_bytes(content)
    return data.draw(st.sampled_from(list(originals)))


@settings(max_examples=25)
@given(data=st.data())
def test_a_change_anywhere_gives_the_right_tensors_or_an_error(saved, data):
    real, root, originals = saved
    file = choose_file(data, originals)
    random = data.draw(st.randoms(use_true_random=True))
    random.seed(data.draw(st.integers()))
    size = len(originals[file])
    offset = random.choice([random.randrange(size), size - 1 - random.randrange(1500)])  # the directory is at the end
    kind = "cut" if real.name == LEGACY else random.choice(["cut", "flip", "flip", "zeros"])  # legacy has no checksums
    if kind == "cut":
        file.write_bytes(originals[file][:offset])
    elif kind == "flip":
        damage.flip_bit(file, offset, random.randrange(8))
    else:
        damage.overwrite(file, offset, bytes(min(random.choice([4, 512]), size - offset)))

    result = verify(root)
    inspect(root)
    assert not (result.ok and kind == "cut")
    out = root.parent / "weights.safetensors"
    try:
        export(root, out, optimizer=True, force=True)
    except ShardwrightError:
        assert not result.ok
    else:
        assert_identical(load_file(out), real.weights())
        assert_identical(load_file(out.with_name("optimizer.safetensors")), real.state())


@settings(max_examples=15)
@given(data=st.data())
def test_a_pickle_with_a_value_of_the_wrong_type_never_gives_a_traceback(saved, data):
    """With good checksums, so that the value reaches the code that uses it."""
    real, root, originals = saved
    file = choose_file(data, originals)
    if real.name == LEGACY:
        damage.flip_bit(file, data.draw(st.integers(0, 1500)), data.draw(st.integers(0, 7)))
    else:
        archive = zipfile.ZipFile(io.BytesIO(originals[file]))
        pickle = archive.read(archive.namelist()[0])
        operations = list(pickletools.genops(pickle))
        values = [i for i, (code, _, _) in enumerate(operations) if code.name.startswith(("BININT", "BINUNI", "NONE"))]
        index = data.draw(st.sampled_from(values))
        other = data.draw(st.sampled_from([b"N", b"]", b"}", b"K\x00", b"J\xff\xff\xff\xff", b"G\x7f\xf8" + bytes(6)]))
        altered = pickle[: operations[index][2]] + other + pickle[operations[index + 1][2] :]
        damage.resave(file, lambda name, old: altered if name == "data.pkl" else old)
    assert verify(root).good_for in ("resuming", "weights", "nothing")
    assert inspect(root, tensors=True).disk.total


def test_a_zip_that_claims_several_disks_is_damage(tmp_path):
    file = damage.optimizer_file(case(STAGES[3]).copy_to(tmp_path / "run"), 1)
    damage.flip_bit(file, file.read_bytes().rindex(b"PK\x06\x07") + 16, 1)
    with pytest.raises(DamagedError):
        check_ends(LocalPath(file))
