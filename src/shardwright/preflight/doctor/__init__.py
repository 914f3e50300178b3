"""Mistakes in a launch command, a batch script, a hostfile or a config, found before the job starts."""

from shardwright.preflight.doctor.operation import doctor
from shardwright.preflight.doctor.result import DoctorResult

__all__ = ["DoctorResult", "doctor"]
