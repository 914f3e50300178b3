"""Mistakes in a launch command, a batch script, a hostfile or a config, found before the job starts."""

from shardwright.commands.doctor.operation import doctor
from shardwright.commands.doctor.result import DoctorResult

__all__ = ["DoctorResult", "doctor"]
