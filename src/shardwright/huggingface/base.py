"""Take the weights that a checkpoint left out from the model that training started with."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from shardwright.errors import MissingWeightsError
from shardwright.huggingface.architectures import architecture_of
from shardwright.huggingface.files import read_config
from shardwright.huggingface.names import ADAPTER, plain_name
from shardwright.huggingface.spellings import PRETRAINING_HEAD, TASK_HEAD, respell
from shardwright.serialization.weights import read_weights, weight_files
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Tensor
from shardwright.text import abbreviate
from shardwright.transfer.executor import read
from shardwright.transfer.sources import Slice

# Buffers that old releases saved. Those that a live model does save are in its checkpoint.
_STALE = re.compile(r"\.(masked_bias|causal_mask|inv_freq|position_ids)$")
_MASK = re.compile(r"\.(attn|attention|crossattention)\.bias$")
_NEW_PART = re.compile(r"(?<![^.])(pooler|v_head|value_head)\.")
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|embeddings|wte|shared)\.weight$")
_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")
_LAYER = re.compile(r"(?<![^.])(h|layers?|blocks?)\.\d+\.")
_SAMPLE = 64 << 10


def fill_from_base(
    weights: Mapping[str, Tensor],
    missing: Collection[str],
    open_ended: bool,
    tied: Mapping[str, str],
    base: StoragePath,
    optional: Collection[str] = (),
) -> dict[str, Tensor]:
    """The tensors to add to `weights`, under live names. It is an error if one of `missing` cannot be had.

    Args:
        missing: Names that the checkpoint is known to lack.
        open_ended: Weights were left out without their names, so whatever only the base model has is wanted too.
        tied: The live model's ties, as alias -> owner.
        optional: Those of `missing` that the caller can do without.
    """
    wanted = {*missing, *tied, *tied.values()} - weights.keys()
    if not wanted and not open_ended:
        return {}
    config = read_config([base]) or {}
    if config.get("quantization_config"):
        raise _refusal(base, "is quantized, so its tensors cannot stand in for the ones that were not saved")
    ties = model.declared_ties() if (model := architecture_of(config)) else {}
    stored = {name: tensor for name, tensor in read_weights(base).items() if not _is_stale(name, tensor)}
    live = {plain_name(name) for name in (*weights, *wanted)}
    live |= {name.removesuffix(a) + ties[a] for name in live for a in ties if f".{name}".endswith(f".{a}")}
    published = respell(stored, live, config)
    if not published:
        raise _refusal(
            base, f"shares no name with the checkpoint: it has {abbreviate(stored)}, against {abbreviate(weights)}"
        )

    added = {}
    for name in sorted(wanted):
        group = [other for other in (*tied, *tied.values()) if tied.get(other, other) == tied.get(name, name)]
        twins = _twins(plain_name(name), ties, published)
        # A tied tensor's value in the checkpoint comes first: the base model's predates training.
        found = [weights.get(other) for other in (*group, *(twins if name in missing else ()))]
        found += [published.get(plain_name(other)) for other in (*group, name, *twins)]
        if tensor := next(filter(None, found), None):
            added[name] = tensor
    if absent := sorted(set(missing) - weights.keys() - added.keys() - set(optional)):
        raise _refusal(base, f"does not have {abbreviate(absent)}, which the checkpoint lacks too")
    if open_ended:
        added = _the_rest(weights, wanted, published) | added
        # DeepSpeed leaves out a frozen tensor's first name only, and the base model's files hold just that one.
        plain = {name: plain_name(name) for name in weights if plain_name(name) not in published}
        aliases = {name for name, own in plain.items() if published.keys() & _twins(own, ties, published)}
        others = {name: tensor for name, tensor in weights.items() if name not in aliases}
        _refuse_unknown_names(others, tied, published, added, base)
    _refuse_other_shapes(weights, published, added, base)
    return added


def perhaps_left_out(weights: Mapping[str, Tensor], tied: Mapping[str, str], base: StoragePath) -> dict[str, Tensor]:
    """As `fill_from_base`, for files that do not say whether they left anything out. Most such saves are complete."""
    if not weight_files(base):
        return {}
    try:
        added = fill_from_base(weights, (), True, tied, base)
    except MissingWeightsError:
        needed = (t for name, t in read_weights(base).items() if not _is_optional(name) and not _is_stale(name, t))
        if sum(tensor.numel for tensor in needed) > sum(tensor.numel for tensor in weights.values()):
            raise
        return {}
    return (
        {}
        if all(name not in tied and (_NEW_PART.search(name) or "seq_relationship." in name) for name in added)
        else added
    )


def _is_optional(name: str) -> bool:
    return bool(_NEW_PART.search(name) or PRETRAINING_HEAD.search(name))


def _refusal(base: StoragePath, cause: str) -> MissingWeightsError:
    advice = (
        "Give --base the model that training started from. If this is it, load it in transformers and "
        "save a copy with save_pretrained(FOLDER, save_original_format=False)."
    )
    return MissingWeightsError(cause, file=base, advice=advice, code="base-mismatch")


def _is_stale(name: str, tensor: Tensor) -> bool:
    return bool(_STALE.search(name) or (len(tensor.shape) == 4 and _MASK.search(name)))


def _twins(name: str, ties: Mapping[str, str], published: Mapping[str, Tensor]) -> list[str]:
    """The names that the base model ties to `name`, unless its files hold different values for them."""
    for member in (*ties, *ties.values()):
        if name == member or name.endswith(f".{member}"):
            prefix, source = name.removesuffix(member), ties.get(member, member)
            group = [prefix + other for other in (source, *ties) if ties.get(other, other) == source]
            mine = published.get(prefix + source) or published.get(name)
            if not _agree(mine, published.get(name)):
                return []
            return [other for other in group if other != name and _agree(mine, published.get(other))]
    return []


def _agree(one: Tensor | None, other: Tensor | None) -> bool:
    """Flan-T5's config ties a head that its files keep apart. The first rows tell a copy from another matrix."""
    if one is None or other is None:
        return True
    size = min(one.nbytes, _SAMPLE)
    same_kind = (one.dtype, one.shape) == (other.dtype, other.shape)
    return same_kind and read(Slice(one.source, 0, size)) == read(Slice(other.source, 0, size))


def _the_rest(weights: Mapping[str, Tensor], wanted: set[str], published: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What only the base model has, less the head that a task's own head replaced."""
    known = {plain_name(name) for name in (*weights, *wanted) if not ADAPTER.search(name)}
    replaced = any(TASK_HEAD.search(name) and name not in published for name in weights)
    adapted = {
        name[: match.start()]: "original_module" if "modules_to_save" in match[0] else "base_layer"
        for name in weights
        if (match := ADAPTER.search(name))
    }
    rest = {}
    for name, tensor in published.items():
        if name not in known and not (replaced and PRETRAINING_HEAD.search(name)):
            module, _, leaf = name.rpartition(".")
            rest[f"{module}.{adapted[module]}.{leaf}" if module in adapted else name] = tensor
    return rest


def _refuse_unknown_names(
    weights: Mapping[str, Tensor],
    tied: Mapping[str, str],
    published: Mapping[str, Tensor],
    added: Mapping[str, Tensor],
    base: StoragePath,
) -> None:
    """A trained tensor may be in the base model under a name that we do not know.

    Its old value would then be added beside it, and `from_pretrained` would rename that and load it instead.
    """
    patterns = {_NUMBER.sub("N", name) for name in published}
    layers = {match[0] for name in added if (match := _NUMBER.search(name))}
    placed = {tied.get(name, name) for name in (*weights, *added) if plain_name(name) in published}
    modules = {name.rpartition(".")[0] for name in published}
    for name, tensor in weights.items():
        if ADAPTER.search(name) and plain_name(name).removesuffix(".weight") in modules:  # as on fused experts
            continue
        if plain_name(name) in published or tied.get(name, name) in placed or _is_stale(name, tensor):
            continue
        if TASK_HEAD.search(name) or _NEW_PART.search(name):
            continue
        layer, head = _NUMBER.search(name), PRETRAINING_HEAD.search(name)
        in_a_layer = layer and (layer[0] in layers or _NUMBER.sub("N", plain_name(name)) in patterns)
        if in_a_layer or any(
            rival.numel == tensor.numel and not _LAYER.search(other) and not (head and _EMBEDDING.search(other))
            for other, rival in added.items()
        ):
            raise _refusal(base, f"has no tensor named {name}, so it is another model or names its tensors differently")


def _refuse_other_shapes(
    weights: Mapping[str, Tensor], published: Mapping[str, Tensor], added: Mapping[str, Tensor], base: StoragePath
) -> None:
    """Only a task's head may differ, and a vocabulary that was resized in every tensor that spans it."""
    for name, tensor in weights.items():
        old = published.get(plain_name(name))
        if old is None or old.shape == tensor.shape or TASK_HEAD.search(name):
            continue
        if ADAPTER.search(name):
            fits = ".lora_A." not in name or len(old.shape) != 2 or tensor.shape[-1] in old.shape
        else:
            vocabulary = _EMBEDDING.search(plain_name(name)) or PRETRAINING_HEAD.search(name)
            stale = any(
                left.shape[:1] == old.shape[:1] and left is published.get(plain_name(other))
                for other, left in added.items()
                if _EMBEDDING.search(other) or PRETRAINING_HEAD.search(other)
            )
            fits = bool(vocabulary) and old.shape[1:] == tensor.shape[1:] and not stale
        if not fits:
            cause = f"is another model: its {plain_name(name)} is {list(old.shape)}, and the checkpoint's {name} is "
            raise _refusal(base, f"{cause}{list(tensor.shape)}")
