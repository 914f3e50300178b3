"""What `HuggingFaceStorageWriter(save_distributed=True)` leaves: each rank's chunks, and no list of them."""

from __future__ import annotations

from shardwright.checkpoint.format import ShardReport
from shardwright.errors import DamagedError, UnsupportedError
from shardwright.formats.dcp.files import SHARD
from shardwright.formats.dcp.items import read_boxes
from shardwright.formats.state_dicts.trees import Tree, nested, tiled
from shardwright.serialization.torch_reader import interpreting
from shardwright.storage.documents import parse_json
from shardwright.storage.paths import StoragePath
from shardwright.tensors import Shape, Tensor

Boxes = dict[str, list[tuple[Shape, Tensor]]]


def read_unlisted(folder: StoragePath, report: ShardReport) -> tuple[Tree, int]:
    """The state dict, and the number of ranks."""
    files = {entry: int(match[1]) for entry in folder.iterdir() if (match := SHARD.fullmatch(entry.name))}
    ranks, advice = max(files.values()), "If the job had no shared filesystem, it is on another node: copy it here."
    if absent := sorted(set(range(1, ranks)) - set(files.values())):
        raise DamagedError(f"has no shard-{absent[0]:05}", file=folder, advice=advice, code="shards-missing")
    if len({file.name[11:] for file in files}) < max(int(file.name[-17:-12]) for file in files):
        raise DamagedError("lacks some files of its ranks", file=folder, advice=advice, code="shards-missing")
    boxes: Boxes = {}
    for file in files:
        report.records[file] = ()
        for name, box in read_boxes(file).items():
            boxes.setdefault(name, []).append(box)
    tensors = {}
    with interpreting(folder):
        for name, parts in boxes.items():
            ends = [[at + size for at, size in zip(offsets, t.shape, strict=True)] for offsets, t in parts]
            tensors[name] = tiled(name, parts[0][1].dtype, tuple(map(max, zip(*ends, strict=True))), parts)
        if not _has_last_rank(boxes, ranks) and not _fits_config(boxes, tensors, folder):
            cause = f"records no shapes, and nothing shows that shard-{ranks:05} is the last rank's"
            raise UnsupportedError(cause, file=folder, advice="Put the model's config.json beside the shards.")
    wrapped = any(name.startswith(("optimizer.", "optim.")) for name in tensors)
    return nested({tuple(name.split(".", wrapped)): tensor for name, tensor in tensors.items()}), ranks


def _has_last_rank(boxes: Boxes, ranks: int) -> bool:
    """A short last chunk ends its tensor, and the length of the others then gives the number of ranks."""
    for parts in boxes.values():
        rows = [tensor.shape[0] for _, tensor in parts if tensor.shape and tensor.numel]
        by_rows = len({offsets[:1] for offsets, _ in parts}) == len(rows) == ranks
        if by_rows and rows[-1] < rows[0] and -(-sum(rows) // (ranks + 1)) < rows[0]:
            return True
    return False


def _fits_config(boxes: Boxes, tensors: dict[str, Tensor], folder: StoragePath) -> bool:
    """Whether an embedding that all ranks share has the whole vocabulary."""
    file = next((each / "config.json" for each in (folder, folder.parent) if (each / "config.json").is_file()), None)
    config = parse_json(file.read_bytes(), file) if file else {}
    rows, most = config.get("text_config", config).get("vocab_size"), max(map(len, boxes.values()))
    return any(
        tensor.shape[:1] == (rows,) and len({offsets[0] for offsets, _ in boxes[name]}) == most
        for name, tensor in tensors.items()
    )
