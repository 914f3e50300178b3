"""`inspect`: what a checkpoint is, and what it is good for. It reads no tensor data."""

from shardwright.operations.inspect.operation import InspectResult, inspect

__all__ = ["InspectResult", "inspect"]
