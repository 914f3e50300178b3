"""Wrapped models, weights that a save leaves out, odd entries of a state dict, and folders as sources."""

import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardwright
from shardwright.errors import MissingWeightsError, OutputError
from tests.live.trained import Holder, ValueHead, assert_gives, base, load, logits, steps, tensors_in, train
from tests.live.truth import differences

RAW = torch.arange(16, dtype=torch.uint8).view(2, 8)
NARROW = {"eight": torch.float8_e4m3fnuz, "other": torch.float8_e5m2fnuz, "four": torch.float4_e2m1fn_x2}


def with_reference(model):
    wrapper = Holder(model)
    wrapper.reference = type(model)(model.config).requires_grad_(False)
    return wrapper


def checkpointed(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model.model.layers[0].mlp = checkpoint_wrapper(model.model.layers[0].mlp)
    return model


# name: wrapper, stage, attached
WRAPPED = {
    "head-1": (ValueHead, 1, False),
    "head-2": (ValueHead, 2, True),
    "head-3": (ValueHead, 3, False),
    "holder": (Holder, 3, False),
    "reference": (with_reference, 2, False),
    "checkpointed": (checkpointed, 2, True),
}


class Counter(torch.nn.Module):
    def __init__(self, length):
        super().__init__()
        self.length = length

    def get_extra_state(self):
        return torch.arange(self.length, dtype=torch.float32)

    def set_extra_state(self, state):
        self.length = len(state)


def train_all():
    found = {}
    for name, (wrapper, stage, attach) in WRAPPED.items():
        model = base(name, tie_word_embeddings=True)
        model.model.norm.requires_grad_(False)
        engine = train(wrapper(model), stage, attach=attach)
        engine.save_checkpoint(f"{name}/run")
        if dist.get_rank() == 0 and not attach:
            model.config.save_pretrained(f"{name}/run")
        shardwright.save_model(engine, f"{name}/final")
        found[name] = logits(engine)

    model = base("lean", "mixtral", num_local_experts=2)
    model.model.layers[0].mlp.requires_grad_(False)
    engine = train(Holder(model), 1, attach=True)
    engine.save_checkpoint("lean/run", exclude_frozen_parameters=True)
    engine.save_checkpoint("lean/whole")
    found["lean"] = logits(engine)
    steps(engine.train() or engine, 1).save_checkpoint("lean/run", exclude_frozen_parameters=True)
    engine.save_checkpoint("lean/whole")

    model = base("odd")
    model.some, model.none = Counter(3), Counter(0)
    for name, dtype in NARROW.items():
        model.register_buffer(name, RAW.clone().view(dtype))
    engine = train(model, 3)
    engine.save_checkpoint("odd/run")
    shardwright.save_model(engine, "odd/final")
    return found


@pytest.fixture(scope="module")
def runs(make_jobs, tmp_path_factory):
    with make_jobs(tmp_path_factory.mktemp("wrappers")) as jobs:
        return jobs.folder, jobs.run(train_all, 2, timeout=300)[0]


@pytest.mark.parametrize("name", WRAPPED)
def test_the_inner_model_is_written_and_the_rest_kept(runs, name, tmp_path):
    folder, live = runs[0] / name, runs[1][name]
    shardwright.export(folder / "run", tmp_path / "out")
    shardwright.export(tmp_path / "out", tmp_path / "again", max_shard_size=2000)
    for each in (tmp_path / "out", tmp_path / "again", folder / "final"):
        assert_gives(load(each), live)
        assert tensors_in(each).keys() == tensors_in(folder / "base").keys()
        assert (each / "wrapper.safetensors").exists() == (name not in ("holder", "checkpointed"))
        assert shardwright.diff(folder / "run", each).same


def test_an_attached_save_knows_what_it_left_out(runs, tmp_path):
    folder, live = runs[0] / "lean", runs[1]["lean"]
    with pytest.raises(MissingWeightsError, match=r"layers\.0\.mlp"):
        shardwright.export(folder / "run", tmp_path / "out")
    shardwright.export(folder / "run/global_step2", tmp_path / "out", base=folder / "base")
    assert_gives(load(tmp_path / "out"), live)
    assert tensors_in(tmp_path / "out").keys() == tensors_in(folder / "base").keys()


def test_a_thinned_save_exports_as_it_did_before(runs, tmp_path):
    folder = shutil.copytree(runs[0] / "lean", tmp_path / "lean")
    for run in ("run", "whole"):
        shardwright.prune(folder / run, keep=1, thin=True, dry_run=False)
        assert not list((folder / run / "global_step2").glob("*optim_states.pt"))
    with pytest.raises(MissingWeightsError, match=r"layers\.0\.mlp"):
        shardwright.export(folder / "run/global_step2", tmp_path / "out")
    shardwright.export(folder / "run/global_step2", tmp_path / "filled", base=folder / "base")
    shardwright.export(folder / "whole/global_step2", tmp_path / "out")
    for each in ("filled", "out"):
        assert_gives(load(tmp_path / each), runs[1]["lean"])
    assert shardwright.diff(folder / "whole/global_step2", tmp_path / "out").same

    (file,) = (folder / "whole/global_step2").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(shardwright.DamagedError):
        shardwright.export(folder / "whole/global_step2", tmp_path / "damaged")


def test_an_exported_folder_is_cast_and_verified(runs, tmp_path):
    shardwright.export(runs[0] / "lean/whole", tmp_path / "out", max_shard_size=2000)
    shardwright.export(tmp_path / "out", tmp_path / "cast", dtype="bf16")
    rounded = {name: value.bfloat16() for name, value in tensors_in(tmp_path / "out").items()}
    assert differences(tensors_in(tmp_path / "cast"), rounded) == []
    result = shardwright.verify(tmp_path / "out")
    assert (result.ok, result.good_for) == (True, "weights")
    with pytest.raises(OutputError, match="is a source"):
        shardwright.export(tmp_path / "out", tmp_path / "out", force=True)

    file = min((tmp_path / "out").glob("model-*"))
    for damaged in (file.read_bytes()[:-4] + b"\xff" * 4, file.read_bytes()[:-4]):
        file.write_bytes(damaged)
        assert not shardwright.verify(tmp_path / "out").ok
        with pytest.raises(shardwright.ShardwrightError):
            shardwright.export(tmp_path / "out", tmp_path / "again")


def test_extra_state_and_narrow_buffers_keep_their_bytes(runs, tmp_path):
    folder = runs[0] / "odd"
    shardwright.reshard(folder / "run", tmp_path / "three", world_size=3)
    assert shardwright.verify(tmp_path / "three").ok
    shardwright.export(tmp_path / "three", tmp_path / "out.safetensors")
    for found in (load_file(tmp_path / "out.safetensors"), tensors_in(folder / "final")):
        assert [found[f"{name}._extra_state"].tolist() for name in ("some", "none")] == [[0, 1, 2], []]
        assert {name: found[name].dtype for name in NARROW} == NARROW
        assert all(torch.equal(found[name].view(torch.uint8), RAW) for name in NARROW)


OWN_CODE = """
import torch
import transformers


class OwnConfig(transformers.PretrainedConfig):
    model_type = "own"


class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.llm = torch.nn.Embedding(48, 4)
        self.post_init()
"""


def test_an_attached_save_of_a_model_with_its_own_code_loads_with_no_flag(jobs):
    def script():
        import os
        import sys

        import transformers

        sys.path.insert(0, ".")
        from own_code import OwnConfig, OwnModel

        OwnConfig.register_for_auto_class()
        OwnModel.register_for_auto_class("AutoModel")
        model = OwnModel(OwnConfig())
        train(model, 2, attach=True, count=0).save_checkpoint("run")
        shardwright.export("run", "out")
        transformers.dynamic_module_utils.HF_MODULES_CACHE = os.path.abspath("modules")
        loaded = transformers.AutoModel.from_pretrained("out", trust_remote_code=True)
        return differences(dict(loaded.state_dict()), dict(model.state_dict()))

    (jobs.folder / "own_code.py").write_text(OWN_CODE)
    assert jobs.run(script, 1) == [[]]
