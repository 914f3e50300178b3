"""A checkpoint for another number of ranks, another ZeRO stage or FSDP, with its optimizer state."""

from shardwright.commands.reshard.operation import ReshardResult, reshard

__all__ = ["ReshardResult", "reshard"]
