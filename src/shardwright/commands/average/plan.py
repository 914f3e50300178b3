"""The plan of an average: the sources become one source whose tensors are their means, and that is exported.

Checkpoints are matched by the live model's names. Where those will not do, as beside a model folder or with LoRA to
merge, each source is first planned as its own export, and they are matched by the names in that.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from shardwright.checkpoint.names import own_names
from shardwright.checkpoint.state import OptimizerState, Weights
from shardwright.commands.average.matching import Member, means
from shardwright.commands.export.model import model_config
from shardwright.commands.export.options import ExportOptions
from shardwright.commands.export.plan import ExportPlan, plan_export
from shardwright.commands.export.selection import Patterns, select
from shardwright.commands.export.source import ExportSource
from shardwright.commands.export.weights import model_state, notes_on
from shardwright.errors import MissingWeightsError, ModelMismatchError, NotFoundError, UnsupportedError
from shardwright.huggingface.adapters import is_peft_run
from shardwright.huggingface.files import read_config
from shardwright.huggingface.folder import stock_loader
from shardwright.huggingface.record import ModelRecord
from shardwright.storage.paths import StoragePath
from shardwright.tensors import FP32, Source, Tensor
from shardwright.transfer.executor import read

_FACTOR = re.compile(r"(?<![^.])lora_")


def plan_average(options: ExportOptions, sources: Sequence[ExportSource], coefficients: Sequence[float]) -> ExportPlan:
    if not options.merge_lora and (adapted := next(filter(_has_adapter, sources), None)):
        cause = "holds an adapter, and the mean of its factors would not be the mean of the models"
        advice = "Add --merge-lora, to average the merged models. If the base was not saved, add --base MODEL too."
        raise UnsupportedError(cause, file=adapted.state.folder, advice=advice, code="adapter-average")
    average = _Average(options, sources, coefficients)
    if options.merge_lora:
        return average.of_exports()
    mixed = len({source.published for source in sources if not _is_bare(source)}) > 1
    first, second = (average.of_exports, average.of_saves) if mixed else (average.of_saves, average.of_exports)
    try:
        return first()
    except ModelMismatchError:
        with contextlib.suppress(UnsupportedError, MissingWeightsError, NotFoundError):  # then the names do differ
            return second()
        raise


def _has_adapter(source: ExportSource) -> bool:
    weights = source.state.weights
    return (
        bool(source.record and source.record.adapters)
        or (source.published and weights.frozen_saved is False)
        or is_peft_run(weights.tensors, source.around)
        or any(_FACTOR.search(name) for name in weights.tensors if name not in weights.frozen)
    )


def _is_bare(source: ExportSource) -> bool:
    """Whether it is a file that says nothing of its model."""
    return list(source.files) == [source.state.folder]


class _Average:
    """The output takes its names, config and tokenizer from the `model`: the last source that is no bare file."""

    def __init__(self, options: ExportOptions, sources: Sequence[ExportSource], coefficients: Sequence[float]) -> None:
        self.options, self.sources, self.coefficients = options, sources, coefficients
        self.model = max(range(len(sources)), key=lambda index: (not _is_bare(sources[index]), index))
        folders = (folder for each in sorted(sources, key=lambda s: s.published)[::-1] for folder in each.around)
        self.like: StoragePath | None = next((folder for folder in folders if read_config([folder])), None)

    def of_saves(self) -> ExportPlan:
        options, states, tensors, notes = self.options, [], [], []
        for source in self.sources:
            states.append(state := model_state(source.state, source.record, options.weights))
            selection = select(state, None)
            selection = replace(selection, outside=dict(source.outside), trained={*selection.trained, *source.outside})
            selection = selection.converted(FP32, options.allow_nonfinite, state.folder)
            tensors.append(selection.tensors | selection.outside)
            notes += notes_on(state)
        source, state = self.sources[self.model], states[self.model]
        start = f"{options.patterns.prefix.rstrip('.')}." if options.patterns.prefix else ""
        found = self._means(
            tensors, source, lambda name: name.startswith(start) and options.patterns.wants(name.removeprefix(start))
        )
        own = own_names(state)
        averaged = {name: found[own[name]] for name in state.weights.tensors}
        state = replace(
            state,
            weights=replace(state.weights, tensors=averaged, working={}, renamed={}, rounded_to=None),
            optimizer=OptimizerState(),
            defects=(),
        )
        source = replace(source, state=state, outside={name: found[name] for name in source.outside})
        plan = plan_export(replace(options, weights="masters"), source, self._like(source))
        return replace(plan, selection=plan.selection.noted(*dict.fromkeys(notes)))

    def of_exports(self) -> ExportPlan:
        options, source = self.options, self.sources[self.model]
        model = self._export(source)
        plans = [model if each is source else self._export(each, model) for each in self.sources]
        if not isinstance(model.weights, Source) and (config := model.weights.get("config.json")):
            record = source.record or ModelRecord()
            files = record.files | {"config.json": json.dumps(json.loads(read(config)))}
            source = replace(source, record=ModelRecord(files=files, code=record.code))
        else:
            source = replace(source, record=None)
        found = self._means([plan.named for plan in plans], source, lambda _name: True)
        selection = model.selection
        inside = {name: found[name] for name in model.named if name not in selection.outside}
        owners = {tensor: name for name, tensor in reversed(inside.items())}
        weights = Weights(
            inside,
            tied={name: owners[tensor] for name, tensor in inside.items() if owners[tensor] != name},
            frozen=set(inside),  # each source's plan looks for values that are not finite
            buffers=selection.buffers & inside.keys(),
            frozen_saved=True,
            buffers_known=selection.buffers_known,
        )
        state = replace(source.state, weights=weights, optimizer=OptimizerState(), defects=())
        outside = {name: found[name] for name in selection.outside}
        source = replace(source, state=state, around=model.around, published=True, outside=outside)
        rest = replace(
            options, patterns=Patterns((), (), ""), merge_lora=False, base=None, weights="masters", allow_missing=True
        )
        plan = plan_export(rest, source)
        notes = (*(each for plan in plans for each in plan.selection.notes), *plan.selection.notes)
        told = replace(
            plan.selection, notes=tuple(dict.fromkeys(notes)), missing=selection.missing, partial=selection.partial
        )
        kind = "merged" if options.merge_lora else plan.kind
        return replace(plan, kind=kind, selection=told, sources=[path for each in plans for path in each.sources])

    def _export(self, source: ExportSource, model: ExportPlan | None = None) -> ExportPlan:
        """In fp32. A bare file may have the live names or the saved ones, and gets those that are the `model`'s."""
        options, prefix = self.options, self.options.patterns.prefix
        names = own_names(source.state).values()
        if prefix and model and not any(name.startswith(f"{prefix.rstrip('.')}.") for name in names):
            options = replace(options, patterns=replace(options.patterns, prefix=None))
        live = options.suffix and options.merge_lora and not any(each.published for each in self.sources)
        options = replace(
            options,
            suffix=options.suffix if live else None,
            precision=FP32,
            tied=options.tied or ("copy" if options.suffix else None),
            merge_lora=options.merge_lora and (_has_adapter(source) or not any(map(_has_adapter, self.sources))),
        )
        if model and _is_bare(source) and set(names) <= model.named.keys():
            source = replace(source, published=True)
        return plan_export(options, source, self._like(source))

    def _like(self, source: ExportSource) -> StoragePath | None:
        return None if self.like in source.around else self.like

    def _means(
        self, tensors: Sequence[Mapping[str, Tensor]], model: ExportSource, wanted: Callable[[str], bool]
    ) -> dict[str, Tensor]:
        members = [*map(Member, (source.state.folder for source in self.sources), tensors, self.coefficients)]
        names = {name for each in tensors for name in each}
        ties: Mapping[str, str] = {}
        if any(len(each) < len(names) for each in tensors):
            ties = stock_loader(model_config(model, [*model.around, *filter(None, [self.like])]), names).ties
        return means(members, ties, wanted, self.options.precision != FP32)
