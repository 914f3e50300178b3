"""`gather`: one whole checkpoint from the pieces that several nodes hold."""

from shardwright.commands.gather.operation import GatherResult, gather

__all__ = ["GatherResult", "gather"]
