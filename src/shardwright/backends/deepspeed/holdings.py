"""Which of a save's whole tensors, or parts of them, this rank of a running job holds."""

from __future__ import annotations

from typing import Any

from shardwright.backends.deepspeed.engine import split_by
from shardwright.backends.deepspeed.experts import LiveExperts
from shardwright.backends.deepspeed.pipeline import LiveStage
from shardwright.backends.deepspeed.tensor_parallel import LiveSlices
from shardwright.errors import UnsupportedError
from shardwright.formats.deepspeed.contents import ZeroContents
from shardwright.formats.deepspeed.holdings import held


def held_by(engine: Any, contents: ZeroContents) -> ZeroContents:
    """The save as if the model were only this rank's part, under this rank's names."""
    ways = split_by(engine) | ({"experts", "pipeline"} & set(contents.kinds))
    if ways == {"experts"}:
        return held(contents, LiveExperts(engine).holdings(contents))
    if ways == split_by(engine) == {"pipeline"} and contents.pipeline.stages and contents.parallel.tensor == 1:
        stage = LiveStage(engine)
        return held(stage.with_own_client_state(contents), stage.holdings(contents))
    if ways == {"tensor-parallel"} and LiveSlices.is_recorded(engine):
        return held(contents, LiveSlices(engine).holdings(contents))
    if ways:
        raise UnsupportedError(
            f"does not have this job's layout, which cannot change for {' and '.join(sorted(ways))}",
            file=contents.model.path.parent,
            advice="Start the job as it was started when it made the save.",
            code="layout-changed",
        )
    return contents
