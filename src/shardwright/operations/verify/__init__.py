"""`verify`: everything that is wrong with a save."""

from shardwright.operations.verify.operation import VerifyResult, verify

__all__ = ["VerifyResult", "verify"]
