"""The names of what DeepSpeed and the frameworks write beside shards. Any other file is the user's."""

from __future__ import annotations

import re

from shardwright.huggingface.files import is_companion

#: Beside exported weights.
OPTIMIZER_FILE = "optimizer.safetensors"

_WEIGHTS = re.compile(
    r"(model|(diffusion_)?pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_FOR_RESUMING = re.compile(
    r"latest(_universal)?|zero_to_(fp32|torch)\.py|trainer_state\.json|training_args\.bin"
    r"|(rng_state|random_states|scheduler|scaler|sampler|custom_checkpoint|dl_state_dict)(_\d+)?\.(pt|pth|pkl|bin)"
)


def is_model_file(name: str) -> bool:
    return name == "adapter_config.json" or bool(_WEIGHTS.fullmatch(name)) or is_companion(name)


def is_checkpoint_file(name: str) -> bool:
    return is_model_file(name) or bool(_FOR_RESUMING.fullmatch(name))
