"""The files of a tag folder, as an unmodified DeepSpeed job loads them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.files import model_file_name, optimizer_file_name
from shardwright.formats.deepspeed.model_file import ENGINE_KEYS
from shardwright.formats.deepspeed.optimizer_files import FLAT_MASTERS, ZERO3_MASTERS
from shardwright.formats.deepspeed.optimizers import rank_files
from shardwright.formats.deepspeed.rank_state import RankModels
from shardwright.formats.deepspeed.writing.buffers import GroupBuffer, buffers_for
from shardwright.formats.deepspeed.writing.groups import MASTER, parameter_types, precision_of
from shardwright.formats.deepspeed.writing.module import Module
from shardwright.formats.deepspeed.writing.placement import Placement
from shardwright.formats.deepspeed.writing.target import is_dynamic
from shardwright.serialization import pickler
from shardwright.serialization.inert import Call, Storage, ordered_dict
from shardwright.serialization.pickled_tensors import as_number, pickled_shape, pickled_tensor
from shardwright.serialization.torch_writer import torch_zip
from shardwright.storage.paths import StoragePath
from shardwright.tensors import BF16, FP16, DType, Source, Tensor
from shardwright.transfer.sources import Slice

Pickled = tuple[bytes, list[Storage]]

#: Entries of the model file that describe the old layout.
_STALE = frozenset(
    (
        *("frozen_param_shapes", "frozen_param_fragments", "num_experts", "ds_autoep_layers"),
        *("checkpoint_parallel_dimensions", "universal_checkpoint_info"),
    )
)


class NativeFiles:
    """The files of one "mp" rank, which for plain ZeRO are the whole save.

    Args:
        folder: The source's tag folder.
        scaler: The loss scaler to save.
        replaced: Entries of the model file that get another value.
        keep_clipping: Save the old gradient clipping, which below stage 3 overrides the job's config.
    """

    def __init__(
        self,
        placement: Placement,
        mp_rank: int,
        folder: StoragePath,
        *,
        scaler: Call,
        replaced: Mapping[str, Any],
        keep_clipping: bool,
    ) -> None:
        (contents, placed), job = placement.held(mp_rank), placement.job
        self._placement, self._mp_rank, self._contents, self._job = placement, mp_rank, contents, job
        self._groups = [each.shares[0] for each in placed]
        self._settings = {each.number: each.shares[0].settings for each in placed}
        self._scaler, self._replaced, self._keep_clipping = scaler, replaced, keep_clipping
        self.elastic = any(not group.settings.keys() - {"step"} for group in self._groups)
        self._refuse_impossible()
        dtypes = self._types()
        self.buffers = buffers_for(placed, job, dtypes)
        self.module = Module(contents, job, dtypes)
        # Readers go by the release, and before 0.6 it stands for another layout than this one.
        self._version = contents.model.version if contents.model.release >= (0, 6) else "0.6.0"
        self._rank_models = RankModels(contents, folder)
        self.ranks_differ = any(map(self._rank_models.first_alike, range(contents.world_size)))
        self._rank_settings: list[list[dict[str, Any]]] = []
        if contents.optimizer.rank_setting:
            self._rank_settings = [[each for each, _ in file.groups] for file in rank_files(contents, folder)]

    @property
    def same_cut(self) -> bool:
        """Whether each rank gets the very elements that it had."""
        contents, job = self._contents, self._job
        if job.world_size != contents.world_size or (job.stage == 3) != (contents.stage == 3):
            return False
        if contents.kinds or self._placement.kinds:
            return False
        if job.stage == 3:  # each parameter is cut by itself
            return True
        flat = [buffer.layout for buffer in self.buffers if isinstance(buffer, GroupBuffer)]
        old = contents.optimizer
        gaps = old.wrapper.get("param_alignment_paddings") or [[0] * len(group.shapes) for group in old.groups]
        return [(list(each.shapes), any(each.gaps)) for each in flat] == [
            (list(group.shapes), any(gap)) for group, gap in zip(old.groups, gaps, strict=False)
        ]

    def files(self) -> dict[str, Callable[[], Source]]:
        """By name. A file is laid out when it is called for, so that a thousand ranks take little memory."""
        job, ranks, mp_rank = self._job, range(self._job.world_size), self._mp_rank
        pickled = lru_cache(16)(lambda rank: pickler.dumps(self._model_file(rank)))  # one for each GPU of a node
        makers: dict[str, Callable[[], Pickled]] = {
            model_file_name(rank, mp_rank): partial(pickled, self._first_alike(rank or 0))
            for rank in (ranks if job.stage == 3 else [None])
        }
        for rank in ranks:
            name = optimizer_file_name(rank, job.precision == BF16, mp_rank)
            makers[name] = partial(self._pickled_optimizer_file, rank)
        for name, value in self._placement.other_files(mp_rank, self.module.state_dict).items():
            makers[name] = partial(pickler.dumps, value)
        return {name: partial(_file, name, make) for name, make in makers.items()}

    def _first_alike(self, rank: int) -> int:
        """Without frozen pieces, ranks that have the same state have the same model file."""
        return rank if self.module.frozen or self._placement.own_model_files else self._rank_models.first_alike(rank)

    def _pickled_optimizer_file(self, rank: int) -> Pickled:
        return pickler.dumps(self._placement.optimizer_file(self._mp_rank, rank, self._optimizer_file(rank)))

    def _refuse_impossible(self) -> None:
        job, path = self._job, self._contents.model.path.parent
        if self.elastic and (job.stage == 3 or job.bf16_optimizer):
            raise UnsupportedError(
                "is an elastic save, with no learning rate or other optimizer settings, and "
                f"{'stage 3' if job.stage == 3 else 'BF16_Optimizer'} cannot load a checkpoint without them",
                file=path,
                advice="Reshard it to stage 2, resume without elastic_checkpoint, and reshard that job's next save.",
            )
        for number, group in enumerate(self._groups):
            if not group.shapes and job.stage < 3:
                advice = "Keep stage 3: at stages 1 and 2 DeepSpeed cannot start with such a group."
                raise UnsupportedError(
                    f"its optimizer group {number} has only frozen parameters", file=path, advice=advice
                )
            if any(len(found) != len(group.shapes) for found in group.tensors.values()):
                cause = f"only some parameters of its optimizer group {number} have state"
                raise UnsupportedError(cause, file=path, advice="Use a save made after every parameter has stepped.")

    def _types(self) -> dict[str, DType]:
        """Only at stage 3, and while the precision stays, can a parameter keep a type of its own."""
        contents, types = self._contents, parameter_types(self._contents)
        stays = self._job.stage == 3 and self._job.precision == precision_of(contents)
        mixed_group = any(len({types[name] for name in group.shapes.keys() & types}) > 1 for group in self._groups)
        if mixed_group and not stays:
            raise UnsupportedError(
                "has parameters of several types in one group; ZeRO-3 sorts those by type, so their order is lost",
                file=contents.model.path,
                advice="Keep stage 3 and the precision.",
            )
        return {
            name: types.get(name, self._job.precision) if stays else self._job.precision
            for name in contents.optimizer.masters
        }

    def _model_file(self, rank: int) -> dict[Any, Any]:
        first = self._contents.model
        own = self._rank_models.of(self._rank_models.first_alike(rank))
        buffers = {name: own.module[name] for name in first.buffer_names & own.module.keys() if own is not first}
        shapes = [ordered_dict({n: pickled_shape(s) for n, s in buffer.shapes.items()}) for buffer in self.buffers]
        common = {key: value for key, value in first.state.items() if key in ENGINE_KEYS}
        state = first.state if own is first else common | own.client_state
        state = {
            **{key: value for key, value in state.items() if key not in _STALE},
            **self.module.entries(rank, buffers),
            **{"optimizer": None, "param_shapes": shapes, "dp_world_size": self._job.world_size},
            "mp_world_size": self._placement.parallel.model_ranks,
            **{"ds_config": self._job.config, "ds_version": self._version},
            **self._replaced,
        }
        return self._placement.model_file(self._mp_rank, rank, state)

    def _optimizer_file(self, rank: int) -> dict[str, Any]:
        job, saved = self._job, self._contents.optimizer.wrapper
        wrapper: dict[str, Any] = {
            "zero_stage": job.stage,  # BF16_Optimizer saves none and ignores this, but zero_to_fp32.py needs it
            "loss_scaler": self._scaler,
            "dynamic_loss_scale": is_dynamic(self._scaler),
            # Only fp16 looks for overflow again. Any other job would keep the flag, and skip every step.
            "overflow": job.precision == FP16 and saved.get("overflow") is True,
        }
        masters = [buffer.part(MASTER, rank) for buffer in self.buffers]
        if job.stage == 3:
            wrapper |= {"partition_count": job.world_size, "optimizer_state_dict": self._inner(rank)}
            wrapper[ZERO3_MASTERS] = [pickled_tensor(master) for master in masters]
            wrapper |= self._placement.sub_group_entries([buffer.placed for buffer in self.buffers], rank)
        else:
            wrapper |= self._flat_entries(rank, masters)
            if self._keep_clipping and "clip_grad" in saved:
                wrapper["clip_grad"] = saved["clip_grad"]
        return {"optimizer_state_dict": wrapper, "ds_config": job.config, "ds_version": self._version}

    def _flat_entries(self, rank: int, masters: list[Tensor]) -> dict[str, Any]:
        buffers = [buffer for buffer in self.buffers if isinstance(buffer, GroupBuffer)]
        # With the elastic form, DeepSpeed adds `group_paddings` to every tensor of the state, `step` included.
        kept = [buffer.layout.partition if self.elastic else buffer.used(rank) for buffer in buffers]
        entries: dict[str, Any] = {
            "base_optimizer_state": self._inner(rank),
            FLAT_MASTERS: [pickled_tensor(_head(master, numel)) for master, numel in zip(masters, kept, strict=True)],
            "group_paddings": [master.numel - numel for master, numel in zip(masters, kept, strict=True)],
            "partition_count": [buffer.placed.ranks for buffer in buffers],
            "ds_version": self._version,
        }
        if self.elastic:
            group = self._groups[0]
            step = group.settings.get("step", as_number(group.scalars.get("step")) or 0)
            entries["base_optimizer_state"] = self._states(rank)
            entries["base_optimizer_state_step"] = int(step) if isinstance(step, float) else step
        # Without the entry, a job loads the files whichever setting it has, but cannot convert Muon's momentum.
        if self._job.aligned or any(buffer.whole_momentum for buffer in buffers):
            entries["param_alignment_paddings"] = [list(buffer.layout.gaps) for buffer in buffers]
        if self._contents.model.release >= (0, 7, 4):  # earlier releases lack the class, and could not load the file
            entries["param_slice_mappings"] = [buffer.slice_map(rank) for buffer in buffers]
        return entries

    def _inner(self, rank: int) -> dict[str, Any]:
        """The state dict of the optimizer that DeepSpeed wraps. Its parameters are the flat buffers."""
        return {
            "state": {index: state for index, state in enumerate(self._states(rank)) if state},
            "param_groups": [
                settings
                | (self._rank_settings[rank][number] if self._rank_settings else {})
                | {"params": [i for i, buffer in enumerate(self.buffers) if buffer.placed.number == number]}
                for number, settings in self._settings.items()
            ],
        }

    def _states(self, rank: int) -> list[dict[str, Any]]:
        return [
            buffer.group.own_scalars() | {key: pickled_tensor(part) for key, part in buffer.state(rank).items()}
            for buffer in self.buffers
        ]


def _file(name: str, make: Callable[[], Pickled]) -> Source:
    pickle, storages = make()
    return torch_zip(pickle, [storage.open() for storage in storages], name.removesuffix(".pt"))


def _head(tensor: Tensor, numel: int) -> Tensor:
    return Tensor(tensor.dtype, (numel,), Slice(tensor.source, 0, numel * tensor.dtype.itemsize))
