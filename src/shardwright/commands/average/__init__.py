"""`average`: the mean of several checkpoints' weights, written as `export` would write one's."""

from shardwright.commands.average.operation import AverageResult, average

__all__ = ["AverageResult", "average"]
