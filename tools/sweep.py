"""Compare exports with `save_pretrained` for transformers' text, vision-language and speech families: `make sweep`.

Each family's tiny model goes into a real engine, and through every way to a folder. Arguments name some families.
"""

import os
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import deepspeed
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

import shardwright
from tools.tiny import tiny

TASKS = (
    *("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"),
    *("CTC", "AUDIO_CLASSIFICATION", "TEXT_TO_WAVEFORM", "TEXT_TO_SPECTROGRAM", "SEQUENCE_CLASSIFICATION"),
    *("ZERO_SHOT_IMAGE_CLASSIFICATION", "VISUAL_QUESTION_ANSWERING"),
)
SETTINGS = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000, "allgather_bucket_size": 1_000_000},
}


def families():
    """Each model type, with its class for the first task that it has one for."""
    found = {}
    for task in TASKS:
        for kind, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}).items():
            found.setdefault(kind, name if isinstance(name, str) else name[0])
    return found


def tensors_in(folder):
    return {name: value for file in folder.glob("model*.safetensors") for name, value in load_file(file).items()}


def verdict(write, out, expected):
    try:
        write(out)
    except shardwright.ShardwrightError as error:
        return f"refused: {error.cause}"
    found = tensors_in(out)
    if odd := sorted(found.keys() ^ expected.keys()):
        return f"differs: {len(odd)} names are on one side only, as {odd[0]}"
    odd = [name for name, value in expected.items() if not torch.equal(found[name].double(), value.double())]
    return f"differs: in the values of {odd[0]}" if odd else "equal"


def compare(class_name, folder):
    """For each way to a folder, "equal" or why not. None if transformers cannot build and save a tiny such model."""
    torch.manual_seed(0)
    try:
        model = tiny(getattr(transformers, class_name)).float()
        model.save_pretrained(folder / "expected")
    except Exception:
        return None
    expected = tensors_in(folder / "expected")
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= ".0." not in name
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad])
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=SETTINGS)[0]
    engine.save_checkpoint(folder / "stock")
    shutil.copy(folder / "expected/config.json", folder / "stock")
    shardwright.attach(engine)
    engine.save_checkpoint(folder / "lean", exclude_frozen_parameters=True)
    engine.save_checkpoint(folder / "attached")
    ways = {
        "stock": lambda out: shardwright.export(folder / "stock", out),
        "attached": lambda out: shardwright.export(folder / "attached", out),
        "base": lambda out: shardwright.export(folder / "lean", out, base=folder / "expected"),
        "save_model": lambda out: shardwright.save_model(engine, out),
    }
    verdicts = {way: verdict(write, folder / f"{way}-out", expected) for way, write in ways.items()}
    engine.destroy()
    return verdicts


def sweep(kinds):
    """Call it in a job of one rank."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    deepspeed.utils.logger.setLevel("ERROR")
    transformers.logging.disable_progress_bar()
    named = families()
    for kind in kinds or named:
        with tempfile.TemporaryDirectory() as folder:
            yield kind, compare(named[kind], Path(folder))


def main():
    from tests.live import cpu
    from tests.live.harness import HOST, reserve_port

    port = reserve_port()
    os.environ.update(MASTER_ADDR=HOST, MASTER_PORT=str(port.getsockname()[1]))
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0"))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"), "1"))
    cpu.start(frameworks=False)
    counts = Counter()
    for kind, verdicts in sweep(sys.argv[1:]):
        words = {each.partition(":")[0] for each in (verdicts or {}).values()}
        counts[worst := next((word for word in ("differs", "refused", "equal") if word in words), "not built")] += 1
        if worst != "equal":
            odd = {way: each for way, each in (verdicts or {}).items() if each != "equal"}
            print(f"{kind}: {odd or worst}", flush=True)
    built = counts.total() - counts["not built"]
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int(counts["differs"] > 0 or counts["equal"] < 0.95 * built)


if __name__ == "__main__":
    sys.exit(main())
