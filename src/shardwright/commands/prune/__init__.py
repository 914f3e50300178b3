"""`prune`: frees the disk of old checkpoints, and of nothing that may still be needed."""

from shardwright.commands.prune.operation import PruneResult, prune

__all__ = ["PruneResult", "prune"]
