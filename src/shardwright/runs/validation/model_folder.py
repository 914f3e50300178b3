"""Whether a model folder's weights are whole. Its files have no checksums, so their sizes and values must tell."""

from __future__ import annotations

from functools import partial

from shardwright.checkpoint.findings import Finding, finding, from_error
from shardwright.errors import ShardwrightError
from shardwright.huggingface.files import read_config
from shardwright.runs.model_folders import read_model
from shardwright.serialization.weights import weight_files
from shardwright.storage.paths import StoragePath
from shardwright.text import abbreviate
from shardwright.transfer.executor import Progress, run
from shardwright.transfer.finite import all_finite, may_be_infinite
from shardwright.transfer.scanning import Watched, watching


def check_model_folder(
    folder: StoragePath, quick: bool, progress: Progress | None
) -> tuple[list[Finding], int, list[str]]:
    """The findings, the bytes read, and the files that no checksum covers."""
    cause = "is a model, with no shards and no optimizer state"
    findings = [finding("model-folder", folder, cause, "Load it with from_pretrained.", leaves="weights")]
    odd: set[str] = set()
    try:
        read_config([folder])
        tensors = read_model(folder)
        if quick:
            return findings, 0, []

        def look(name: str, data: memoryview) -> None:
            if may_be_infinite(dtype := tensors[name].dtype) and not all_finite(data, dtype, masks=True):
                odd.add(name)

        run(watching(Watched([tensor], partial(look, name)) for name, tensor in tensors.items()), progress=progress)
    except ShardwrightError as error:
        return [from_error(error, folder, "", "nothing")], 0, []
    if odd:
        cause = f"has values that are NaN or infinite in {abbreviate(sorted(odd))}"
        findings.append(finding("non-finite", folder, cause, "Export an earlier checkpoint.", leaves="nothing"))
    unchecked = [str(file) for file in weight_files(folder) if file.name.endswith(".safetensors")]
    return findings, sum(tensor.nbytes for tensor in tensors.values()), unchecked
