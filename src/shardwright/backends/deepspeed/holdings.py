"""Which of a save's whole tensors, or parts of them, this rank of a running job holds."""

from __future__ import annotations

from typing import Any

from shardwright.backends.deepspeed.engine import split_by
from shardwright.backends.deepspeed.experts import LiveExperts
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.holdings import Holdings


def holdings_of(engine: Any, contents: ZeroContents) -> Holdings | None:
    """None if the rank has the whole model, under the save's own names."""
    ways = split_by(engine) | ({"experts", "pipeline"} & set(contents.kinds))
    if ways == {"experts"}:
        return LiveExperts(engine).holdings(contents)
    if ways:
        raise UnsupportedError(
            f"does not have this job's layout, which cannot change for {' and '.join(sorted(ways))}",
            file=contents.model.path.parent,
            advice="Start the job as it was started when it made the save.",
            code="layout-changed",
        )
    return None
