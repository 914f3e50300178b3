"""A checkpoint's weights as files that ordinary tools load."""

from shardwright.commands.export.operation import ExportResult, export

__all__ = ["ExportResult", "export"]
