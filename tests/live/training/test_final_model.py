"""`save_model` and Trainer's, against the live engine's weights and the real loaders."""

import errno
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardwright
from tests.live.recipe import Recipe
from tests.live.releases import DEEPSPEED
from tests.live.runs import build
from tests.live.truth import differences

GATHER = {"stage3_gather_16bit_weights_on_model_save": True}
TWO_NODES = {"nodes": ["a", "b"], "ranks_per_node": [2, 1]}


def trained(recipe, attach=True):
    run = build(recipe.but(steps=1))
    if attach:
        shardwright.attach(run.target)
    run.train()
    return run


def live_weights(truth, prefix=""):
    weights = truth.live | truth.frozen | truth.buffers
    weights |= {alias: weights[name] for alias, name in truth.tied.items()}
    return {name.removeprefix(prefix): value for name, value in weights.items()}


def files_in(folder):
    return {
        name: tensor for file in Path(folder).glob("model*.safetensors") for name, tensor in load_file(file).items()
    }


def from_pretrained(folder):
    """Call it in a rank, where transformers is imported already."""
    from transformers import AutoModelForCausalLM
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    dtype = json.loads(Path(folder, "config.json").read_text())
    return model.to(getattr(torch, dtype.get("dtype") or dtype["torch_dtype"])).state_dict()


def no_gather(engine):
    engine._zero3_consolidated_16bit_state_dict = engine.save_checkpoint = lambda *a, **k: pytest.fail("stock's way")


def hidden(folder):
    return [path.name for path in folder.rglob(".*")]


@pytest.mark.parametrize(
    ("stage", "zero", "place"),
    [
        (1, {}, {}),
        (2, {"round_robin_gradients": True}, {}),
        (2, {}, TWO_NODES),
        (3, {}, {}),
        (3, {}, TWO_NODES),
    ],
)
@pytest.mark.sample(2)
def test_every_tensor_is_exact_on_every_disk(jobs, stage, zero, place):
    def script():
        run = trained(Recipe(stage=stage, dtype="bf16", zero=zero, features=("tied", "frozen", "scalar")), attach=False)
        truth = run.truth()
        if not place:
            dist.all_reduce, reduce = None, dist.all_reduce  # on one machine nothing is sent
        shardwright.save_model(run.engine, "live", max_shard_size=1500)
        if not place:
            dist.all_reduce = reduce
        shardwright.save_model(
            run.engine, "../shared/fp32" if place else "shared/fp32", dtype="fp32", max_shard_size=3000
        )
        assert run.truth().differences(truth) == []
        run.train_step()
        return truth

    truth = jobs.run(script, 3, **place)[0]
    for node in place.get("nodes", "."):
        assert differences(files_in(jobs.folder / node / "live"), live_weights(truth)) == []
    assert len(list((jobs.folder / node / "live").glob("model-*"))) > 2
    masters = {name: value.float() if value.is_floating_point() else value for name, value in truth.weights.items()}
    assert differences(files_in(jobs.folder / "shared" / "fp32"), masters) == []
    assert hidden(jobs.folder) == []


@pytest.mark.parametrize(("framework", "stage"), [("accelerate", 3), ("lightning", 3), ("trainer", 2)])
def test_wrapped_model_loads_with_from_pretrained(jobs, framework, stage):
    def script():
        run = trained(Recipe(framework, stage, "bf16", model="gpt2", features=("tied", "frozen", "wrapped")))
        shardwright.save_model(run.target, "final")
        return differences(from_pretrained("final"), live_weights(run.truth(), "lm."))

    assert jobs.run(script, 2) == [[], []]
    assert "lm_head.weight" not in files_in(jobs.folder / "final")


def test_wrapper_with_weights_of_its_own_and_split_experts(jobs):
    def script():
        import deepspeed
        from transformers import MixtralConfig, MixtralForCausalLM

        from tests.live.truth import _live_values

        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 7, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = MixtralConfig(vocab_size=11, num_hidden_layers=1, num_local_experts=3, **sizes)
        model = torch.nn.ModuleDict({"lm": MixtralForCausalLM(config), "value": torch.nn.Linear(8, 1)})
        optimizer = torch.optim.AdamW(model.parameters())
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=Recipe(stage=3).deepspeed_config(2))[0]
        shardwright.save_model(engine, "auto", max_shard_size=500)
        shardwright.save_model(engine, "told", strip_prefix="lm")
        with pytest.raises(shardwright.ShardwrightError, match=r"no tensor's name starts with 'llm'"):
            shardwright.save_model(engine, "typo", strip_prefix="llm")
        for folder in ("auto", "told"):
            loaded = {f"lm.{name}": value for name, value in from_pretrained(folder).items()}
            assert differences(loaded | load_file("auto/wrapper.safetensors"), _live_values(model)) == []

    jobs.run(script, 2)
    assert sorted(path.name for path in jobs.folder.iterdir()) == ["auto", "told"]
    assert not (jobs.folder / "told" / "wrapper.safetensors").exists()


@pytest.mark.parametrize(("features", "zero"), [(("tied",), {}), (("tied", "wrapped"), GATHER)])
def test_trainer_writes_beside_its_checkpoints_on_every_node(jobs, features, zero):
    def script():
        from tokenizers import Tokenizer, models
        from transformers import PreTrainedTokenizerFast

        run = trained(Recipe("trainer", 3, "bf16", zero, model="gpt2", features=features, save_at=(1,)))
        run.target.processing_class = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a"))
        )
        no_gather(run.engine)
        for name in ("model-00001-of-00002.safetensors", "adapter_model.safetensors", "adapter_config.json"):
            Path("run", name).write_text("from an earlier run")
        dist.barrier()
        run.target.save_model()
        assert differences(from_pretrained("run"), live_weights(run.truth(), "lm.")) == []
        if zero:
            assert differences(files_in("run/checkpoint-1"), live_weights(run.saved[1])) == []

    outcomes = jobs.attempt(script, 2, nodes=["a", "b"])
    assert [outcome.error for outcome in outcomes] == ["", ""]
    assert "Saved the model to run (" in outcomes[0].stderr
    for run in (jobs.folder / "a" / "run", jobs.folder / "b" / "run"):
        assert [path.name for path in run.glob("*.safetensors")] == ["model.safetensors"]
        assert (run / "tokenizer.json").exists()
        assert (run / "checkpoint-1" / "global_step1").is_dir()
        assert (run / "checkpoint-1" / "model.safetensors").exists() == bool(zero)
    assert (jobs.folder / "a" / "run" / "training_args.bin").exists()
    assert hidden(jobs.folder) == []


def test_overrides_of_save_and_save_model_still_run(jobs):
    def script():
        from transformers import Trainer

        from tests.live.runs.trainer import FrameworkRun

        class Mine(Trainer):
            def save_model(self, output_dir=None, _internal_call=False):
                super().save_model(f"{output_dir}/inner", _internal_call)

            def _save(self, output_dir=None, state_dict=None):
                if not self.args.should_save:
                    return
                style = Path(output_dir).parent.name
                if style == "adds":
                    super()._save(output_dir, state_dict)
                    Path(output_dir, "note.txt").write_text(str(state_dict["lm.transformer.wte.weight"].shape))
                elif style == "strips":
                    inner = {name.removeprefix("lm."): value for name, value in state_dict.items()}
                    inner["transformer.ln_f.bias"] += 1
                    self.model.lm.save_pretrained(output_dir, state_dict=inner)
                elif style == "filters":
                    super()._save(output_dir, {name: value for name, value in state_dict.items() if "ln_f" in name})
                else:  # the mistake that leaves a model of empty tensors
                    self.model.lm.save_pretrained(output_dir)

        FrameworkRun.trainer_class = Mine
        run = trained(Recipe("trainer", 3, model="gpt2", features=("tied", "wrapped")))
        no_gather(run.engine)
        for style in ("adds", "strips", "filters", "forgets"):
            run.target.save_model(style)
        weights = live_weights(run.truth(), "lm.")
        assert differences(from_pretrained("adds/inner"), weights) == []
        assert differences(from_pretrained("forgets/inner"), weights) == []
        assert differences(files_in("filters/inner"), {f"lm.{n}": v for n, v in weights.items() if "ln_f" in n}) == []
        weights["transformer.ln_f.bias"] += 1
        assert differences(from_pretrained("strips/inner"), weights) == []

    jobs.run(script, 2)
    assert (jobs.folder / "adds" / "inner" / "note.txt").read_text() == "torch.Size([37, 10])"
    assert hidden(jobs.folder) == []


def test_peft_adapter_on_every_node(jobs):
    def script():
        from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, load_peft_weights

        from tests.live import models
        from tests.live.runs.trainer import FrameworkRun

        def make(kind, features):
            # DeepSpeed 0.16 and 0.18 cannot train a whole module beside LoRA, nor 0.16 a group that is empty.
            extra = {"modules_to_save": ["ln_f"]} if DEEPSPEED >= (0, 20) else {"bias": "all"}
            lora = LoraConfig(r=3, target_modules=["c_attn"], fan_in_fan_out=True, **extra)
            return get_peft_model(models.gpt2(features), lora)

        build_model = FrameworkRun.build_model
        FrameworkRun.build_model = lambda self: build_model(self, make)
        run = trained(Recipe("trainer", 3, model="gpt2"))
        no_gather(run.engine)
        run.target.save_model("adapter")
        expected = get_peft_model_state_dict(run.model, live_weights(run.truth()))
        assert any(value.any() for name, value in expected.items() if "lora_B" in name)
        assert differences(dict(load_peft_weights("adapter")), expected) == []
        return sorted(os.listdir("adapter"))

    for listing in jobs.run(script, 2, nodes=["a", "b"]):
        assert "adapter_config.json" in listing
        assert "model.safetensors" not in listing


def test_other_kinds_of_model_and_optimizer(jobs):
    """A diffusers model, an adapter loaded by transformers itself, BF16_Optimizer's masters, and a refusal."""

    def script():
        import deepspeed
        from diffusers import AutoencoderTiny
        from peft import LoraConfig

        from tests.live import models
        from tests.live.truth import _live_values

        def engine_for(model, stage):
            optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad])
            return deepspeed.initialize(
                model=model, optimizer=optimizer, config=Recipe(stage=stage).deepspeed_config(2)
            )[0]

        blocks = {"encoder_block_out_channels": (4,), "decoder_block_out_channels": (4,)}
        painter = AutoencoderTiny(num_encoder_blocks=(1,), num_decoder_blocks=(1,), **blocks)
        shardwright.save_model(engine_for(painter, 3), "painter")
        assert differences(dict(AutoencoderTiny.from_pretrained("painter").state_dict()), _live_values(painter)) == []

        adapted = models.gpt2()
        adapted.add_adapter(LoraConfig(r=3, target_modules=["c_attn"], fan_in_fan_out=True))
        shardwright.save_model(engine_for(adapted, 3), "adapted")
        lora = {
            f"base_model.model.{n}".replace(".default", ""): v for n, v in _live_values(adapted).items() if "lora" in n
        }
        assert differences(load_file("adapted/adapter_model.safetensors"), lora) == []

        run = trained(Recipe(stage=1, dtype="bf16", config={"data_types": {"grad_accum_dtype": "fp32"}}), attach=False)
        shardwright.save_model(run.engine, "masters", dtype="fp32")
        masters = run.truth().masters
        assert differences({name: files_in("masters")[name] for name in masters}, masters) == []

    jobs.run(script, 2, nodes=["a", "b"])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_elements_are_cast_on_their_way_from_the_device(device):
    from shardwright.tensors import FP16
    from shardwright.training.final_model.writing import Elements
    from shardwright.transfer.executor import read

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    values, overflows = torch.linspace(-7e4, 1, 3_000_001, device=device), []
    assert read(Elements(values, FP16, lambda: overflows.append(True))) == values.half().cpu().numpy().tobytes()
    assert overflows


def test_a_failure_anywhere_is_raised_everywhere_and_keeps_the_old_model(jobs):
    """Fails rank 1's first few disk calls, and then each of rank 0's but its writes: it is rank 0 that publishes."""

    def script():
        from shardwright.storage import disk

        run = trained(Recipe(stage=3), attach=False)
        shardwright.save_model(run.engine, "out", dtype="bf16", max_shard_size=4000)
        old, left, failures = files_in("out"), [0], 0

        def failing(call):
            def wrapper(*args):
                left[0] -= 1
                if left[0] == 0:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return call(*args)

            return wrapper

        for name in ("create", "reserve", "sync", "sync_folder", "rename"):
            setattr(disk, name, failing(getattr(disk, name)))
        if run.rank == 1:
            disk.write = failing(disk.write)
        for victim in (1, 0):
            for count in range(1, 6 if victim else 200):
                dist.barrier()
                left[0] = count if run.rank == victim else 0
                try:
                    shardwright.save_model(run.engine, "out", max_shard_size=8000)
                    break
                except shardwright.ShardwrightError as error:
                    cause, failures = str(error), failures + 1
                assert "No space left on device" in cause, cause
                assert differences(files_in("out"), old) == []
        assert differences(files_in("out"), live_weights(run.truth())) == []
        return failures

    job = jobs.start(script, 2)
    first, second = job.results()
    assert first == second > 15
    assert job.output(0).count("Saved the model") == 2
    assert hidden(jobs.folder) == []


def test_a_mount_that_reports_no_size_is_written_to(jobs):
    """Many FUSE filesystems answer statfs with zeros."""

    def save():
        run = trained(Recipe())
        with mock.patch("os.statvfs", return_value=os.statvfs_result((4096, 4096, 0, 0, 0, 0, 0, 0, 0, 255))):
            shardwright.save_model(run.target, "model")

    jobs.run(save, 1)
    assert (jobs.folder / "model/model.safetensors").stat().st_size > 10_000
