"""Give a published model's tensors the names that they had in the live model.

Files on the Hub keep the names of the release that wrote them. The checkpoint's own names are
the evidence for which of the known differences apply.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import Any

from shardwright.errors import UnsupportedError
from shardwright.huggingface.architectures import architecture_of
from shardwright.huggingface.conversions import as_loaded
from shardwright.tensors import Tensor

Weights = dict[str, Tensor]
Rules = tuple[tuple[str, str], ...]

TASK_HEAD = re.compile(r"(?<![^.])(?<!_head\.)(classifier|pre_classifier|classification_head|score|qa_outputs)\.")
PRETRAINING_HEAD = re.compile(
    r"(?<![^.])(lm_head|embed_out|cls|predictions|discriminator_predictions|vocab_(transform|layer_norm|projector))\."
)

_LEGACY: Rules = (
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
)
_WEIGHT_NORM: Rules = (
    (r"\.weight_g$", ".parametrizations.weight.original0"),
    (r"\.weight_v$", ".parametrizations.weight.original1"),
)
_NEOX: Rules = ((r"^embed_out\.", "lm_head."),)
# Since 4.52 a multimodal model keeps everything but its head under `model`.
_LLAVA: Rules = (
    (r"^language_model\.model\.", "model.language_model."),
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^(?=vision_|multi_modal_projector\.|image_newline|(audio|image|video)_tower\.)", "model."),
)
_QWEN_VL: Rules = (
    (r"^model\.(?!language_model\.|visual\.)", "model.language_model."),
    (r"^visual\.", "model.visual."),
)
_FLAT_TOWER: Rules = ((r"(^|_tower\.)vision_model\.", r"\1"),)


def respell(base: Weights, live: Collection[str], config: Mapping[str, Any]) -> Weights:
    """`base` in the spelling that shares most names with `live`; empty if none shares any."""
    best: Weights = {}
    score, rivals = (0, False), []
    for spelled in _spellings(_renamed(_LEGACY, base), config):
        ranked = _shifts(spelled, live)
        if ranked and (ranked[0][0], not ranked[0][1]) > score:
            most, strip, add = ranked[0]
            score, best = (most, not strip), _shifted(spelled, strip, add)
            rivals = [other for count, cut, other in ranked if (count, cut) == (most, strip)]
            if score == (len(live), True):
                break
    if len(rivals) > 1:
        cause = f"the base model fits the checkpoint under both {rivals[0]!r} and {rivals[1]!r}"
        raise UnsupportedError(cause, advice="Choose one with --strip-prefix.", code="base-mismatch")
    return best


def _shifted(weights: Weights, strip: str, add: str) -> Weights:
    """Swap the prefix. A head outside it is dropped, since the live model holds only the backbone."""
    outside = {name: tensor for name, tensor in weights.items() if not name.startswith(strip)}
    kept = {name: outside[name] for name in outside if not PRETRAINING_HEAD.match(name) and not TASK_HEAD.match(name)}
    return kept | {add + name.removeprefix(strip): weights[name] for name in weights if name not in outside}


def _renamed(rules: Rules, weights: Weights) -> Weights:
    for pattern, replacement in rules:
        rule = re.compile(pattern)
        weights = {rule.sub(replacement, name): tensor for name, tensor in weights.items()}
    return weights


def _spellings(base: Weights, config: Mapping[str, Any]) -> Iterator[Weights]:
    """As transformers 5 loads it, and then as earlier releases may have."""
    if model := architecture_of(config):
        yield (loaded := as_loaded(base, model.rules(), config))
        yield _renamed(_WEIGHT_NORM, loaded)
    rules = [_WEIGHT_NORM, _NEOX, _FLAT_TOWER]
    if any(name.startswith("language_model.model.") for name in base):
        rules.append(_LLAVA)
    if any(name.startswith("visual.") for name in base):
        rules.append(_QWEN_VL)
    changes = [change for change in rules if _renamed(change, base).keys() != base.keys()]
    for choice in product((False, True), repeat=len(changes)):
        spelled = base
        for taken, change in zip(choice, changes, strict=True):
            spelled = _renamed(change, spelled) if taken else spelled
        yield spelled


def _shifts(base: Collection[str], live: Collection[str]) -> list[tuple[int, str, str]]:
    """Each way to swap a prefix of the base's names for one of the live names, best first.

    That covers a file saved without its head (gpt2), a live model without one, and wrappers.
    An entry is the count of names that then agree, the prefix to strip and the one to add.
    """
    firsts = Counter(name.partition(".")[0] for name in base)
    strips = ["", *(f"{first}." for first, count in firsts.items() if 2 * count > len(base))]
    votes: Counter[tuple[str, str]] = Counter()
    for name in live:
        for cut in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            votes.update((strip, name[:cut]) for strip in strips if strip + name[cut:] in base)
    ranked = [(count, strip, add) for (strip, add), count in votes.items()]
    return sorted(ranked, key=lambda shift: (-shift[0], len(shift[1]), len(shift[2])))
