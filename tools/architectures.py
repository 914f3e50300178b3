"""Write huggingface/architectures.json by running the installed transformers: `make architectures`."""

import inspect
import json
import warnings
from collections import defaultdict
from pathlib import Path

import msgspec
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, conversion_mapping
from transformers.models.auto import modeling_auto

from shardwright.huggingface import rules
from tools.tiny import configs, default_config, skeletons

TABLE = Path(rules.__file__).with_name("architectures.json")
#: The Auto classes through which a model makes a part of whatever type its config names.
ROLES = ("MODEL", "MODEL_FOR_CAUSAL_LM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM", "MODEL_FOR_BACKBONE")


def model_classes():
    found = defaultdict(list)
    for name in sorted(dir(transformers)):
        if name[0].isupper() and not name.endswith(("PreTrainedModel", "Config", "Pil")) and "Processor" not in name:
            try:
                value = getattr(transformers, name)
                if issubclass(value, PreTrainedModel) and value.config_class.model_type and value.__name__ == name:
                    found[value.config_class.model_type].append(value)
            except Exception:  # it is no class, or needs a package that is not installed
                continue
    return found


def roles_of(model_type):
    named = {role: getattr(modeling_auto, f"{role}_MAPPING_NAMES").get(model_type) for role in ROLES}
    return {role: name if isinstance(name, str) else name[0] for role, name in named.items() if name}


def config_path(config, wanted):
    """The keys that lead from a config to one inside it. A model may hold a copy of it, or one of its own making."""
    if wanted is config:
        return []
    inner = {key: value for key, value in vars(config).items() if isinstance(value, PreTrainedConfig)}
    for same in (lambda each: each is wanted, lambda each: type(each) is type(wanted)):
        if key := next((key for key, value in inner.items() if same(value)), None):
            return [key]
    return next(([key, *path] for key, value in inner.items() if (path := config_path(value, wanted))), [])


def inner_models(module, prefix=""):
    for name, child in module.named_children():
        if isinstance(child, PreTrainedModel):
            yield prefix + name, child
        else:
            yield from inner_models(child, f"{prefix}{name}.")


def weight_name(model, side):
    try:
        layer = getattr(model, f"get_{side}_embeddings")()
        return next(f"{name}.weight" for name, each in model.named_modules() if each is layer and each.weight.ndim == 2)
    except Exception:  # it has none
        return None


def text_config(config):
    try:
        return config.get_text_config()
    except ValueError:  # it has several
        return None


def class_facts(model, model_class):
    facts = {
        "prefix": model_class.base_model_prefix,
        "ties": dict((model or model_class)._tied_weights_keys or {}),
        "unsaved": sorted((model or model_class)._keys_to_ignore_on_save or ()),
        "scales_if_tied": "tie_word_embeddings" in inspect.unwrap(model_class.forward).__code__.co_names,
    }
    if model is not None:
        names, text = list(model.state_dict()), text_config(model.config)
        embedding = weight_name(model, "input")
        facts |= {"roots": sorted({name.partition(".")[0] for name in names}), "embedding": embedding}
        facts |= {"head": weight_name(model, "output"), "first": next(iter(names), None)}
        if embedding and len(model.get_parameter(embedding)) == getattr(text, "vocab_size", None):
            facts["vocabulary"] = [*config_path(model.config, text), "vocab_size"]
        facts["parts"] = [part_facts(model, path, part) for path, part in inner_models(model)]
    return {key: value for key, value in facts.items() if value}


def part_facts(model, path, part):
    kind, name = part.config.model_type, type(part).__name__
    role = next((role for role, each in roles_of(kind).items() if each == name), "MODEL")
    return [path, kind, name, config_path(model.config, part.config), role]


def family_facts(config_class):
    try:
        config = default_config(config_class)
        untied = config_class(**config.to_dict() | {"tie_word_embeddings": False})
    except Exception:
        return {}
    facts = {"tied": config, "always_tied": untied}
    return {key: True for key, each in facts.items() if getattr(each, "tie_word_embeddings", False)}


def families():
    table = defaultdict(lambda: {"classes": {}})

    def add(model, model_class, kind):
        family = table[kind]
        known = family["classes"].get(model_class.__name__)
        if not family["classes"]:
            family |= family_facts(type(model.config) if model else model_class.config_class)
            family["roles"] = roles_of(kind)
        if known is None or (model is not None and "roots" not in known):
            family["classes"][model_class.__name__] = class_facts(model, model_class)
        for _, part in inner_models(model) if model is not None else ():
            add(part, type(part), part.config.model_type)

    for kind, classes in model_classes().items():
        candidates = {}
        for model_class in classes:
            try:
                if model_class.config_class not in candidates:
                    candidates[model_class.config_class] = list(configs(model_class.config_class))
                model = next(skeletons(model_class, candidates[model_class.config_class]), None)
            except Exception:
                model = None
            if model is None:
                print(f"{model_class.__name__} cannot be built: only its class is read", flush=True)
            add(model, model_class, kind)
    return table


def all_rules():
    conversion_mapping.get_checkpoint_conversion_mapping("legacy")
    mapping = conversion_mapping._checkpoint_conversion_mapping_cache
    return {key: [rule_facts(transform) for transform in transforms] for key, transforms in mapping.items()}


def rule_facts(transform):
    facts = msgspec.to_builtins(rules.describe(transform))
    del facts["scopes"]
    return facts | {way: {key: value for key, value in facts[way].items() if value} for way in ("load", "save")}


def lines(entries):
    """One entry to a line, so that a new release's changes can be read."""
    compact = {key: json.dumps(value, separators=(",", ":"), sort_keys=True) for key, value in sorted(entries.items())}
    return "{\n" + ",\n".join(f"{json.dumps(key)}:{text}" for key, text in compact.items()) + "\n}"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    version = json.dumps(transformers.__version__)
    TABLE.write_text(f'{{"transformers":{version},\n"rules":{lines(all_rules())},\n"families":{lines(families())}}}\n')


if __name__ == "__main__":
    main()
