"""`history`: what happened to a run, as its checkpoints show it."""

from shardwright.commands.history.operation import history
from shardwright.commands.history.results import HistoryResult

__all__ = ["HistoryResult", "history"]
