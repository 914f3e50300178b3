"""What every reader of a format of ours does with its version field."""

from __future__ import annotations

from shardwright.errors import UnsupportedError


def require_version(found: object, known: int, file: object, code: str | None = None) -> None:
    if found != known:
        cause = f"has format version {found}, and this release reads version {known}"
        raise UnsupportedError(cause, file=file, advice="Upgrade Shardwright.", code=code)
