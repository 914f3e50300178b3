"""Names and layouts against `save_pretrained`. `make sweep` does the same for every family."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

import shardwright
from tests.live.trained import tensors_in, train
from tests.live.truth import differences
from tools.architectures import TABLE

TWENTY = (
    *("llama", "gpt_neox", "t5", "bert", "marian", "mixtral", "qwen3_next", "deepseek_v3", "granitemoe", "nomic_bert"),
    *("llava", "gemma3", "qwen2_5_vl", "qwen3_vl_moe", "paligemma", "vision-encoder-decoder"),
    *("whisper", "wav2vec2", "qwen2_audio", "voxtral"),
)
current = pytest.mark.skipif(
    json.loads(TABLE.read_text())["transformers"] != transformers.__version__, reason="the table is another release's"
)


@current
@pytest.mark.slow
def test_varied_families_are_written_as_save_pretrained_writes_them(jobs):
    def script():
        from tools.sweep import sweep

        return dict(sweep(TWENTY))

    (found,) = jobs.run(script, 1, timeout=300)
    assert sorted(found) == sorted(TWENTY)
    assert [(kind, *each) for kind, ways in found.items() for each in ways.items() if each[1] != "equal"] == []


@current
@pytest.mark.parametrize("place", [{}, {"nodes": ["a", "b"]}])
@pytest.mark.sample(1)
def test_save_model_writes_tensors_whose_elements_change_places(jobs, place):
    def script():
        from tools.sweep import families
        from tools.tiny import tiny

        for kind in ("kimi_k25",):
            torch.manual_seed(0)
            model = tiny(getattr(transformers, families()[kind]))
            model.should_save_on_this_rank = lambda *_: True
            model.save_pretrained(f"{kind}/expected{dist.get_rank()}")
            shardwright.save_model(train(model, 3, count=0), f"{kind}/out", max_shard_size=50_000)

    jobs.run(script, 2, **place)
    for expected in jobs.folder.rglob("expected*"):
        assert differences(tensors_in(expected.parent / "out"), tensors_in(expected)) == []
    assert expected


@current
def test_the_spelling_of_the_folder_that_was_loaded_is_kept(jobs):
    """Published LLaVA models have `vision_model` in their tower's names. This one has experts inside, too."""

    def script():
        from tests.live.trained import TEXT

        tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlavaConfig(
            text_config=transformers.MixtralConfig(**TEXT, num_local_experts=2),
            vision_config=transformers.SiglipVisionConfig(**tower, image_size=8, patch_size=4),
        )
        transformers.LlavaForConditionalGeneration(config).save_pretrained("base")
        file = "base/model.safetensors"
        save_file(
            {n.replace("vision_tower.", "vision_tower.vision_model."): t for n, t in load_file(file).items()}, file
        )
        engine = train(model := transformers.LlavaForConditionalGeneration.from_pretrained("base"), 2)
        model.save_pretrained("expected")
        engine.save_checkpoint("stock")
        shardwright.attach(engine)
        engine.save_checkpoint("attached")

    jobs.run(script, 1)
    folder, expected = jobs.folder, tensors_in(jobs.folder / "expected")
    assert any(".vision_model." in name for name in expected)
    shardwright.reshard(folder / "attached", folder / "resharded", world_size=3)
    for source, options in (("stock", {"base": folder / "base"}), ("attached", {}), ("resharded", {})):
        shardwright.export(folder / source, folder / "out", force=True, **options)
        assert differences(tensors_in(folder / "out"), expected) == []
        assert shardwright.diff(folder / source, folder / "out").same
