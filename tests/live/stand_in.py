"""A model with a saved case's parameters and groups, so that stock DeepSpeed can resume from any case."""

import deepspeed
import torch
from torch import nn

from tests.live.truth import differences, read_truth


class Node(nn.Module):
    def forward(self):
        own = [param.float().sin().sum() for param in self.parameters(recurse=False)]
        return sum([*own, *(child() for child in self.children())], torch.zeros(())) / 100


def stand_in(case):
    """The model, with other values than the case's, and its optimizer. The order is that of the saved state dict."""
    truth, tied = case.truth, case.facts["tied"]
    first = min(case.checkpoint.rglob("*mp_rank_00_model_states.pt"))
    model, made = Node(), {}
    for name in torch.load(first, weights_only=False)["module"]:
        *path, leaf = name.split(".")
        node = model
        for part in path:
            if not hasattr(node, part):
                node.add_module(part, Node())
            node = getattr(node, part)
        kind = next((kind for kind in ("fp32", "frozen", "buffer") if f"{kind}/{name}" in truth), None)
        if kind == "buffer":
            node.register_buffer(leaf, torch.zeros_like(truth[f"buffer/{name}"]))
            continue
        if name not in tied:
            made[name] = nn.Parameter(torch.ones(truth[f"{kind}/{name}"].shape), requires_grad=kind == "fp32")
        node.register_parameter(leaf, made[tied.get(name, name)])
    trained = [param for param in made.values() if param.requires_grad]
    groups = [[param for param in trained if param.ndim > 1], [param for param in trained if param.ndim <= 1]]
    groups = [trained] if len(case.facts["param_groups"]) == 1 else groups
    return model, torch.optim.AdamW([{"params": group} for group in groups], lr=0.5, weight_decay=0.5)


def resume(case, folder, config):
    """A job function: where the loaded engine differs from the case's truth. It then trains a step."""
    model, optimizer = stand_in(case)
    config = {"train_micro_batch_size_per_gpu": 1, **config}
    config["zero_optimization"] = {"reduce_bucket_size": 10_000, **config["zero_optimization"]}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.load_checkpoint(str(folder))
    live, facts = _truth(engine), case.facts
    found = {f"fp32/{name}": value for name, value in live.masters.items()}
    found |= {f"{key}/{name}": value for name, state in live.state.items() for key, value in state.items()}
    found |= {f"frozen/{name}": value for name, value in live.frozen.items()}
    found |= {f"buffer/{name}": value for name, value in live.buffers.items()}
    wrong = differences(found, {key: value.to(found[key].dtype) for key, value in case.truth.items()})
    wrong += differences(live.live, {name: case.truth[f"fp32/{name}"].to(t.dtype) for name, t in live.live.items()})
    steps = {"step": facts["step"], "optimizer_step": facts.get("optimizer_step", facts.get("adam_step"))}
    wrong += differences({key: live.counters[key] for key in steps}, steps)
    for key in ("lr", "weight_decay") if not case.has("elastic") else ():
        saved = facts.get(key) or [group[key] for group in facts["param_groups"]]
        wrong += differences([group[key] for group in live.groups], saved, key)
    engine.backward(engine())
    engine.step()
    moved = _truth(engine).masters
    return wrong + [f"{name} did not train" for name in moved if torch.equal(moved[name], live.masters[name])]


def _truth(engine):
    """From the elastic form DeepSpeed makes `step` a vector of one, which `read_truth` would take for a moment."""
    states = list(engine.basic_optimizer.state.values())
    steps = [state["step"] for state in states]
    for state in states:
        state["step"] = state["step"].view(())
    truth = read_truth(engine)
    for state, step in zip(states, steps, strict=True):
        state["step"] = step
    return truth
