"""Write huggingface/tensor_plans.json by asking the installed transformers and DeepSpeed: `make architectures`."""

import json
import warnings
from pathlib import Path

import deepspeed
import transformers
from deepspeed.module_inject.layers import VocabParallelEmbedding
from deepspeed.module_inject.tp_plan_converter import SUPPORTED_STYLES
from deepspeed.runtime.tensor_parallel.config import _get_hf_tp_plan
from deepspeed.sequence.cross_entropy import validate_vocab_parallel_loss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardwright import huggingface
from tools.architectures import lines
from tools.tiny import configs, skeletons

TABLE = Path(huggingface.__file__).with_name("tensor_plans.json")


def splits_vocabulary(model):
    """Whether DeepSpeed cuts a tied embedding of its own accord."""
    try:
        VocabParallelEmbedding.validate_embedding(model.get_input_embeddings())
        validate_vocab_parallel_loss(model)
    except (ValueError, NotImplementedError):
        return False
    return "embedding_rowwise" in _get_hf_tp_plan(model).values()


def plan_of(model_class):
    """None for a class that AutoTP refuses or cuts by its own guesses, and for one whose plan is not for the blocks."""
    config = next(configs(model_class.config_class))
    config = type(config)(**config.to_dict() | {"tie_word_embeddings": True})
    model = next(skeletons(model_class, [config]), None) if config.base_model_tp_plan else None
    plan = model and _get_hf_tp_plan(model)
    if not plan or not set(plan.values()) <= SUPPORTED_STYLES:
        return None
    return {"styles": [*plan.items()], "splits_tied": splits_vocabulary(model)}


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    plans = {}
    for name in sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())):
        try:
            plans[name] = plan_of(getattr(transformers, name))
        except Exception as error:
            print(f"{name} cannot be built: {error!r:.100}", flush=True)
    versions = json.dumps({"transformers": transformers.__version__, "deepspeed": deepspeed.__version__})
    TABLE.write_text(f'{{"versions":{versions},\n"plans":{lines({n: p for n, p in plans.items() if p})}}}\n')


if __name__ == "__main__":
    main()
