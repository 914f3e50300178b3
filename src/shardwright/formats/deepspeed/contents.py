"""What DeepSpeed's files are read into, with all that only its own writer and loader need."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from shardwright.checkpoint.degrees import Parallel
from shardwright.checkpoint.state import OptimizerState, Weights
from shardwright.errors import DamagedError
from shardwright.formats.deepspeed.expert_layers import ExpertLayers
from shardwright.formats.deepspeed.model_file import ModelFile
from shardwright.formats.deepspeed.splits import Split
from shardwright.formats.deepspeed.stages import SavedPipeline

#: "zero12" is stages 1 and 2, "bf16" is BF16_Optimizer, and "plain" is no ZeRO at all.
Layout = Literal["zero12", "bf16", "zero3", "plain"]


#: The ways in which a save can be more than plain ZeRO.
Kind = Literal["tensor-parallel", "pipeline", "experts", "autoep", "sequence-parallel", "nvme", "universal"]


@dataclass
class ZeroOptimizerState(OptimizerState):
    """The optimizer's state, with `wrapper`: rank 0's `optimizer_state_dict` as pickled, loss scaler and all."""

    wrapper: dict[str, Any] = field(default_factory=dict)

    def add(self, other: ZeroOptimizerState) -> None:
        """Take in what was trained in another part of the model. For a name that both have, ours stays."""
        for name, master in other.masters.items():
            self.masters.setdefault(name, master)
        for name, state in other.state.items():
            self.state.setdefault(name, state)
        self.groups += other.groups
        self.state_problem = self.state_problem or other.state_problem
        self.rank_setting = self.rank_setting or other.rank_setting
        self.wrapper = self.wrapper or other.wrapper
        self.notes += [note for note in other.notes if note not in self.notes]


@dataclass
class ZeroContents:
    """The tensors of one save, or of the part of it that some ranks hold.

    Attributes:
        world_size: The number of data-parallel ranks.
        model: The model file of rank 0. Under model parallelism it describes that rank's part alone.
        kinds: Empty for plain ZeRO. Whatever they are, the tensors here are whole.
        saved_names: For each parameter that the optimizer knew by another name, that name.
        experts: Its MoE layers. `data_first` is whether neighbouring ranks held the same experts.
        splits: How tensor parallelism had cut each tensor, and `pipeline` what each stage held.
        defects: Damage that leaves usable weights all the same. Whoever goes on despite it must say so.
    """

    layout: Layout
    stage: int
    world_size: int
    model: ModelFile
    weights: Weights
    optimizer: ZeroOptimizerState
    defects: list[DamagedError] = field(default_factory=list)
    kinds: tuple[Kind, ...] = ()
    parallel: Parallel = field(default_factory=Parallel)
    saved_names: dict[str, str] = field(default_factory=dict)
    experts: ExpertLayers = field(default_factory=ExpertLayers)
    data_first: bool = False
    splits: dict[str, Split] = field(default_factory=dict)
    pipeline: SavedPipeline = field(default_factory=SavedPipeline)
