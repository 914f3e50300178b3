"""The names that Accelerate gives a model's and an optimizer's files."""

from __future__ import annotations

import re

from shardwright.checkpoint import conventions

MODEL, OPTIMIZER = conventions.ACCELERATE_FSDP, "optimizer"
# A DCP folder, one file, or a file for each rank. The number tells an Accelerator's models or optimizers apart.
PART = re.compile(
    rf"(?P<kind>{MODEL}|{OPTIMIZER})(?=[_.])(?:_(?P<index>\d{{1,3}}))?(?P<file>(?:_rank(?P<rank>\d{{1,6}}))?\.bin|\.pt)?"
)
