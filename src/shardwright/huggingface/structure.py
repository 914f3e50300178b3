"""Whether a config builds the model that the tensors are of. A training script may have changed the model alone."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from shardwright.errors import UnsupportedError
from shardwright.huggingface.architectures import Architecture, Config, architecture_of, architectures_of, within
from shardwright.huggingface.conversions import ONE_FILE
from shardwright.huggingface.names import without_torch_wrappers
from shardwright.tensors import Tensor

MISMATCH = "config-mismatch"

_REPARAMETRIZED = re.compile(r"\.(parametrizations\.\w+\.original\d?|weight_orig|weight_v)$")
_CLASSIFIERS = ("classifier.out_proj.weight", "classifier.weight", "score.weight")
_TASKS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
# With any of these, num_hidden_layers is not the length of the stack.
_OTHER_COUNTS = re.compile(r"decoder_layers|^num_layers$|^num_blocks$|layers_per_stack|recurrent_layers|nextn|mtp")


def names_its_class(config: Config | None) -> bool:
    """Whether it is for one of transformers' own classes, and not for a script's."""
    return any(each.name in (each.config.get("architectures") or ()) for each in architectures_of(config))


def refuse_other_structure(tensors: Mapping[str, Tensor], config: Config) -> None:
    """`from_pretrained` would ignore some of these tensors, or start others afresh."""
    live = {without_torch_wrappers(name): tensor for name, tensor in tensors.items()}
    if (model := architecture_of(config, live)) is None:
        return
    # Some of transformers' own convolutions have a weight norm, but no matrix has.
    if odd := next((n for n, tensor in live.items() if len(tensor.shape) == 2 and _REPARAMETRIZED.search(n)), None):
        cause = f"{odd} belongs to a parametrization or a pruning mask, which from_pretrained would ignore"
        advice = f"Remove it in the job before the save, as remove_parametrizations and prune.remove do. Or: {ONE_FILE}"
        raise UnsupportedError(cause, advice=advice, code=MISMATCH)
    _refuse_other_depth(live, model)


def _refuse_other_depth(live: Mapping[str, Tensor], model: Architecture) -> None:
    if not model.embedding or not model.vocabulary:
        return
    text = within(model.config, list(model.vocabulary)[:-1])
    key = next((key for key in ("num_hidden_layers", "n_layer") if isinstance(text.get(key), int)), None)
    beside = re.sub(r"(embeddings\.)?\w+\.weight$", "", model.embedding)
    stack = re.compile(rf"{re.escape(beside)}(?:layers|h|encoder\.layer)\.(\d{{1,4}})\.")
    depth = max((int(layer[1]) + 1 for layer in map(stack.match, live) if layer), default=0)
    if key and depth and depth != text[key] and not any(_OTHER_COUNTS.search(name) for name in text):
        raise UnsupportedError(
            f"config.json has a {key} of {text[key]}, but the model has {depth}",
            advice=f"Set {key} in the model's config in the job. For a save made without attach, put the right "
            f"config.json in its folder, or give --base MODEL if frozen layers were left out. "
            "To write the folder and correct its config.json yourself, add --allow-missing.",
            code=MISMATCH,
        )


def with_task_head(config: Config, tensors: Mapping[str, Tensor], task: object = None) -> dict[str, Any]:
    """A base model's config with the labels that a classifier's head has, and the class for PEFT's `task`."""
    head = next((tensors[name] for name in _CLASSIFIERS if name in tensors and len(tensors[name].shape) == 2), None)
    classes = [each.name for each in architectures_of(config) if each.name.endswith(tuple(_TASKS.values()))]
    stated = config.get("architectures") or ()
    if head is None or not classes or any(str(name).endswith("ForMultipleChoice") for name in stated):
        return dict(config)
    result = dict(config)
    if fitting := [name for name in classes if task in _TASKS and name.endswith(_TASKS[str(task)])]:
        result["architectures"] = [name for name in fitting if name in stated][:1] or fitting[:1]
    if (rows := head.shape[0]) != config.get("num_labels", len(config.get("id2label") or ()) or 2):
        result.pop("num_labels", None)
        result["id2label"] = {str(index): f"LABEL_{index}" for index in range(rows)}
        result["label2id"] = {f"LABEL_{index}": index for index in range(rows)}
    return result
