"""One whole checkpoint from pieces on several disks."""

from shardwright.operations.gather.operation import GatherResult, gather

__all__ = ["GatherResult", "gather"]
