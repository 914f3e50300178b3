"""The names of the files in a DCP folder."""

from __future__ import annotations

import re

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
DATA_FILE = re.compile(r"__(\d{1,6})_\d+\.distcp")
#: What each rank writes in place of `.metadata` under `use_collectives=False`.
RANK_METADATA = re.compile(r"__(\d{1,6})\.metadata")
#: A rank's file from `HuggingFaceStorageWriter(save_distributed=True)`.
SHARD = re.compile(r"shard-(\d{5})-model-\d{5}-of-\d{5}\.safetensors")
MEGATRON_STATE, MEGATRON_BACKEND = "common.pt", "metadata.json"
