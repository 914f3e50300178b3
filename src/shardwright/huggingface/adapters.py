"""PEFT adapters: which tensors of a live model are an adapter's, and what its files call them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwright.errors import DamagedError, MissingWeightsError, NotFoundError, UnsupportedError
from shardwright.storage.documents import parse_json
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Tensor

CONFIG = "adapter_config.json"
PREFIX = "base_model.model."

#: The methods whose saved tensors are their live ones. Others, such as AdaLoRA and VeRA, convert them on saving.
METHODS = ("LORA", "IA3", "LOHA", "LOKR", "PROMPT_TUNING")

#: A module's name, the dict in which PEFT keeps something for each adapter, the adapter's name, and the rest.
PART = re.compile(
    r"(?P<module>(?:.+?\.)?)(?P<holder>lora_\w+|ia3_l|hada_\w+|lokr_\w+|trainable_tokens_delta|modules_to_save"
    r"|prompt_encoder)\.(?P<adapter>(?!weight$|bias$)[^.]+)(?P<rest>\..+)?"
)
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")  # these move in a frozen module too
_PEFT_MODEL = re.compile(rf"(?<![^.])(?:{re.escape(PREFIX)}|(?=prompt_encoder\.))")


@dataclass(frozen=True)
class Adapter:
    """`config` is the content of `file`, its adapter_config.json."""

    name: str
    config: dict[str, Any]
    file: StoragePath

    @property
    def method(self) -> str:
        return str(self.config.get("peft_type"))

    def config_file(self, base: str | None) -> bytes:
        named = {"base_model_name_or_path": base} if base else {}
        return (json.dumps(self.config | named | {"inference_mode": True}, indent=2) + "\n").encode()

    def scale(self, module: str, rank: int) -> float:
        """LoRA's factor for a module, by its name in the base model. `rank` is what its tensors show."""
        stated, alpha = self._setting("r", "rank_pattern", module), self._setting("lora_alpha", "alpha_pattern", module)
        if stated != rank or not rank:
            raise DamagedError(
                f"gives {module} the rank {stated:g}, but the checkpoint's tensors have rank {rank}",
                file=self.file,
                advice="Put this run's own adapter_config.json there.",
                code="config-mismatch",
            )
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _setting(self, key: str, patterns: str, module: str) -> float:
        try:
            by_pattern = self.config.get(patterns) or {}
            pattern = next((each for each in by_pattern if re.match(rf"(.*\.)?({each})$", module)), module)
            return float(by_pattern.get(pattern, self.config[key]))
        except (re.error, KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"has no usable {key} or {patterns}: {error}"
            raise DamagedError(cause, file=self.file, advice="Repair it.", code="file-corrupt") from error


def adapter_names(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(match["adapter"] for match in map(PART.fullmatch, names) if match))


def is_peft_run(names: Collection[str], folders: Sequence[StoragePath]) -> bool:
    """Some models have LoRA layers of their own, so the names must show PEFT's wrapper, or its config be there."""
    adapters = adapter_names(names)
    if any(_PEFT_MODEL.search(name) and PREFIX in name for name in names):
        return True
    return any(_config_file(name, folders) for name in adapters)


def read_adapter(name: str, folders: Sequence[StoragePath]) -> Adapter:
    file = _config_file(name, folders)
    if file is None:
        raise NotFoundError(
            f"holds a PEFT adapter but no {CONFIG}, and the tensors do not show settings such as lora_alpha",
            file=folders[0],
            advice=f"Write it with the run's own LoraConfig: config.save_pretrained({str(folders[1])!r}). "
            "For the bare tensors, export to a .safetensors file.",
            code="config-missing",
        )
    config = parse_json(file.read_bytes(), file)
    if not isinstance(config, dict) or not config.get("peft_type"):
        raise DamagedError("does not name a peft_type", file=file, advice="Repair it.", code="file-corrupt")
    return Adapter(name, config, file)


def _config_file(name: str, folders: Sequence[StoragePath]) -> StoragePath | None:
    """PEFT keeps any adapter but "default" in a folder of its name."""
    own = [folder / name / CONFIG for folder in folders if re.fullmatch(r"[\w-]+", name)]
    return next((file for file in (*own, *(folder / CONFIG for folder in folders)) if file.is_file()), None)


def wrapper_of(names: Iterable[str]) -> str:
    """What stands before the PEFT model's own names, when it was trained inside another module."""
    found = {name[: match.start()] for name in names if PART.fullmatch(name) and (match := _PEFT_MODEL.search(name))}
    if len(found) > 1:
        first, second, *_ = sorted(found)
        cause = f"the checkpoint holds several PEFT models, under {first!r} and {second!r}"
        raise UnsupportedError(cause, advice="Choose one with --strip-prefix.")
    return found.pop() if found else ""


def inner_name(name: str, wrapper: str) -> str:
    """As the base model would give it, but for PEFT's layers."""
    return name.removeprefix(wrapper).removeprefix(PREFIX)


def beside_adapters(names: Iterable[str], trained: Collection[str], buffers: Collection[str]) -> list[str]:
    """The tensors that training changed although no adapter owns them, such as a projector's."""
    modules = {name.rpartition(".")[0] for name in trained}
    return [
        name
        for name in names
        if not PART.fullmatch(name) and ".original_module." not in name
        if name in trained or name.endswith(_STATISTICS) or (name in buffers and name.rpartition(".")[0] in modules)
    ]


def refuse_merged(names: Iterable[str], merged: Collection[str]) -> None:
    """`names` go into an adapter's file beside its own tensors, and `merged` are the layers that have it merged in."""
    for name in names:
        if name.partition(".base_layer.")[0] in merged:
            cause = f"{name} has the adapter merged in, so loading the two together would apply it twice"
            raise UnsupportedError(cause, advice="Call unmerge_adapter() before the save, or export with --merge-lora.")


def loaded_name(name: str) -> str:
    """The name under which PEFT loads such a tensor from an adapter's file: its own, in the PEFT model."""
    return name if name.startswith("base_model.") else PREFIX + name


def saved_names(adapter: Adapter, tensors: Mapping[str, Tensor], trained: Collection[str]) -> dict[str, str]:
    """For each live name that belongs in the adapter's file, its name there."""
    if adapter.method not in METHODS:
        advice = "Export to a .safetensors file, and load that into the PEFT model with load_state_dict."
        cause = f"is for {adapter.method}, whose adapter files Shardwright cannot write"
        raise UnsupportedError(cause, file=adapter.file, advice=advice)
    wrapper, names = wrapper_of(tensors), {}
    for name, tensor in tensors.items():
        inner = inner_name(name, wrapper)
        part = PART.fullmatch(inner)
        if part is None:
            biases = adapter.config.get("bias", "none") != "none"
            if biases and name in trained and name.startswith(wrapper) and name.endswith(".bias"):
                names[name] = PREFIX + inner
        elif part["adapter"] == adapter.name:
            names[name] = _saved_name(part)
            if adapter.method == "LORA" and part["holder"] in ("lora_A", "lora_B", "lora_embedding_A"):
                _check_pair(adapter, name, part, tensor, tensors)
    return names


def live_name(saved: str, adapter: Adapter) -> str:
    """The name in a live LoRA model of a tensor in its adapter's file."""
    module, _, leaf = saved.rpartition(".")
    for target in adapter.config.get("modules_to_save") or ():
        if copied := re.match(rf"(.*?\.{re.escape(target)})\.(.+)", saved):
            return f"{copied[1]}.modules_to_save.{adapter.name}.{copied[2]}"
    if leaf == "lora_magnitude_vector":
        return f"{saved}.{adapter.name}.weight"
    if module.rpartition(".")[2].startswith("lora_"):
        return f"{module}.{adapter.name}.{leaf}"
    return f"{saved}.{adapter.name}" if leaf.startswith(("lora_", "trainable_tokens_delta")) else saved


def _saved_name(part: re.Match[str]) -> str:
    module, holder, rest = part["module"], part["holder"], part["rest"] or ""
    if holder == "prompt_encoder":
        return "prompt_embeddings"
    if holder == "modules_to_save":
        return f"{PREFIX}{module}{rest[1:]}"
    return f"{PREFIX}{module}{holder}{'' if holder == 'lora_magnitude_vector' else rest}"


def _check_pair(
    adapter: Adapter, name: str, part: re.Match[str], tensor: Tensor, tensors: Mapping[str, Tensor]
) -> None:
    """PEFT would keep its random start for a factor that the file lacks."""
    holder, start = part["holder"], name.removesuffix(part[0])
    other = f"{start}{part['module']}{holder[:-1]}{'B' if holder[-1] == 'A' else 'A'}.{adapter.name}"
    if other not in tensors and f"{other}.weight" not in tensors:
        raise MissingWeightsError(
            f"the checkpoint has {name} but not the other factor, which was frozen and left out",
            advice="Export to a .safetensors file with --allow-missing for what there is.",
        )
    plain = not any(adapter.config.get(key) for key in ("target_parameters", "use_bdlora"))
    if holder[-1] == "A" and plain:
        adapter.scale(part["module"][:-1], tensor.shape[0])
