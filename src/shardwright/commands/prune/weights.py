"""The file that keeps a thinned save's weights. It is read back and compared before anything relies on it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from shardwright.commands.diff import compare
from shardwright.commands.export.options import ExportOptions
from shardwright.commands.export.plan import plan_export
from shardwright.commands.export.selection import Selection, select
from shardwright.commands.export.source import ExportSource, open_chosen, thinned_contents
from shardwright.commands.export.weights import model_state
from shardwright.errors import DamagedError, OutputError, ShardwrightError
from shardwright.formats.lightning.loading import ROUNDED
from shardwright.runs import contents
from shardwright.runs.saves import Save
from shardwright.runs.selection import Choice
from shardwright.runs.thinned import Thinned, fingerprints, read_thinned
from shardwright.serialization.weights import WEIGHT_FILES, read_weights
from shardwright.storage.paths import LocalPath, StoragePath, local
from shardwright.storage.sinks import Sink
from shardwright.tensors import FP16, FP32, DType, Source, Tensor
from shardwright.transfer.casts import cast
from shardwright.transfer.executor import CopyItem, Progress, run
from shardwright.transfer.outputs import write_outputs
from shardwright.transfer.samples import not_rounded
from shardwright.transfer.sources import Stored, Summed


def keep_weights(save: Save, alone: bool, dtype: DType, progress: Progress | None) -> Thinned:
    """The note for a file that has them. One that is there already is used if it has them, and is never replaced."""
    shards, source = fingerprints(save.shards()), _open(save)
    replaces_shards = bool(contents.weight_shards(save))
    for file in _candidates(source, alone, replaces_shards, dtype):
        if not os.path.lexists(file):
            try:
                _write(source, file, ".safetensors", dtype, progress)
            except OutputError as error:
                if error.code != "output-exists":
                    raise
        if _is_regular(file) and _holds(LocalPath(file), source, dtype, progress):
            return Thinned(
                file.name,
                file.stat().st_size,
                _crc(file),
                thinned_contents(source),
                keys=tuple(sorted(save.keys)),
                step=source.state.step,
                inside=file.parent != local(save.path),
                replaces_shards=replaces_shards,
                shards=shards,
                rounded_to=_rounded_to(source, dtype, read_weights(LocalPath(file))),
            )
    advice = "Nothing of this checkpoint was removed. Move that file away, and prune again."
    raise OutputError(f"does not hold the weights of {save.folder}", file=file, advice=advice)


def bytes_to_keep(save: Save, alone: bool, dtype: DType) -> int:
    """What `keep_weights` or `rewrite` will write. Whether a file that is there will do is judged by samples."""
    source = _open(save)
    if local(save.path).is_file():
        return _file_of(source, ".ckpt", dtype).size
    for file in _candidates(source, alone, bool(contents.weight_shards(save)), dtype):
        pairs = _pairs(LocalPath(file), source, dtype) if _is_regular(file) else None
        if pairs and all(b.dtype.itemsize >= a.dtype.itemsize for a, b in pairs.values()) and not not_rounded(pairs):
            return 0
    return _file_of(source, ".safetensors", dtype).size


def rewrite(save: Save, dtype: DType, progress: Progress | None) -> None:
    """Replace a save that is one file with one that lacks only the optimizer's state."""
    source = _open(save)
    state = source.state
    if rounded := _rounded_to(source, dtype, {name: cast(t, dtype) for name, t in state.weights.tensors.items()}):
        header = replace(state.header, client_state={**state.header.client_state, ROUNDED: rounded})
        source = replace(source, state=replace(state, header=header))
    _write(source, local(save.path), ".ckpt", dtype, progress, force=True)


def check_weights(save: Save) -> None:
    note = read_thinned(save)
    if note is None or _crc(local(note.file(save))) != note.crc:
        advice = "The shards that are left have been kept."
        raise DamagedError("its exported weights have changed since they were written", file=save.path, advice=advice)


def _open(save: Save) -> ExportSource:
    source = open_chosen(save.folder, None, Choice(save, "to be thinned"))
    if source.files:
        raise DamagedError("has just lost its shards", file=save.folder, code="file-changed")
    return source


def _rounded_to(source: ExportSource, dtype: DType, kept: Mapping[str, Tensor]) -> str | None:
    """`dtype`'s name, if a weight that is `kept` in it was saved in another type."""
    saved = _saved(source).tensors
    changed = any(each.dtype == dtype and name in saved and saved[name].dtype != dtype for name, each in kept.items())
    return dtype.name if changed and dtype != FP32 else None


def _saved(source: ExportSource) -> Selection:
    return select(model_state(source.state, source.record, "masters"), None)


def _candidates(source: ExportSource, alone: bool, replaces_shards: bool, dtype: DType) -> Iterator[Path]:
    """Below stage 3, the file with the header has the masters in 16 bits, and it stays in any case."""
    folder, header = local(source.save.path), local(source.state.header.file)
    models = [entry.name for entry in contents.entries(folder) if entry.name.startswith(WEIGHT_FILES)]
    if alone and models == ["model.safetensors"]:
        yield folder / "model.safetensors"
    if dtype != FP32 and not replaces_shards and header.parent == local(source.save.folder) and header.is_file():
        yield header
    if alone and not models and not replaces_shards:  # to FSDP's reader, that name would be a shard's
        yield folder / "model.safetensors"
    yield folder / ("weights.safetensors" if alone else f"{source.save.tag}.safetensors")


def _is_regular(file: Path) -> bool:
    return file.is_file() and not file.is_symlink()


def _file_of(source: ExportSource, suffix: str, dtype: DType) -> Source:
    """A diverged save keeps its values, but none may be lost by an overflow of fp16."""
    options = ExportOptions(
        suffix, dtype, tied="copy", allow_missing=True, weights="masters", allow_nonfinite=dtype != FP16
    )
    data = plan_export(options, source).weights
    assert isinstance(data, Source)
    return data


def _write(
    source: ExportSource, file: Path, suffix: str, dtype: DType, progress: Progress | None, force: bool = False
) -> None:
    def check(staged: StoragePath) -> None:
        if not _holds(staged, source, dtype, progress):
            raise OutputError("was not read back as it was written", file=file, advice="Check the disk.")

    data = _file_of(source, suffix, dtype)
    try:
        write_outputs({file: data}, force=force, progress=progress, mode=source.mode(), check=check if force else None)
    except ShardwrightError as error:
        if error.code != "weights-not-finite":
            raise
        raise OutputError(error.cause, file=error.file, advice="Thin it in bf16.", code=error.code) from None


def _holds(file: StoragePath, source: ExportSource, dtype: DType, progress: Progress | None) -> bool:
    """Whether each weight is in the file, under one of its names at least: as it was saved, or rounded to `dtype`."""
    pairs = _pairs(file, source, dtype)
    return pairs is not None and not any(each.differing for each in compare(pairs, 0, 0, progress)[0])


def _pairs(file: StoragePath, source: ExportSource, dtype: DType) -> dict[str, tuple[Tensor, Tensor]] | None:
    """What each of the file's tensors should be, and that tensor. None if names or shapes rule the file out."""
    saved = _saved(source)
    try:
        found = read_weights(file)
    except ShardwrightError as error:
        if error.file != str(file):
            raise
        return None  # such as the empty one that ZeRO-3 leaves
    if not found.keys() <= saved.tensors.keys():
        return None
    if {saved.tied.get(name, name) for name in found} != {saved.tied.get(name, name) for name in saved.tensors}:
        return None
    pairs = {n: (cast(saved.tensors[n], dtype) if t.dtype == dtype else saved.tensors[n], t) for n, t in found.items()}
    return None if any(a.shape != b.shape for a, b in pairs.values()) else pairs


def _crc(file: Path) -> int:
    summed = Summed(Stored.whole(LocalPath(file)))
    run([CopyItem(summed, Sink())])
    return summed.running.crc
