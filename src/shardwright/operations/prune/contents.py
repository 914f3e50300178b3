"""Which files belong to a checkpoint. Whatever else lies in its folder is the user's."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from shardwright.layouts.files import SWAP_FOLDER, UNIVERSAL_FOLDER, is_shard_name
from shardwright.runs import manifest
from shardwright.runs.health import thinned
from shardwright.runs.saves import Save

_IN_TAG_FOLDER = (manifest.NAME, thinned.NAME, SWAP_FOLDER, UNIVERSAL_FOLDER)
_BY_FRAMEWORKS = re.compile(
    r"latest(_universal)?|zero_to_(fp32|torch)\.py|README\.md|trainer_state\.json|training_args\.bin"
    r"|(rng_state|random_states|scheduler|scaler|sampler|custom_checkpoint|dl_state_dict)(_\d+)?\.(pt|pth|pkl|bin)"
    r"|(model|(diffusion_)?pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|((generation|adapter|tokenizer|processor|(video_)?preprocessor)_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|chat_template)\.json|chat_template\.jinja"
    r"|(merges|vocab)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model"
)


@dataclass(frozen=True)
class Holdings:
    """`ours` ends with the tag folders, so that a checkpoint which is half removed is still seen to be one."""

    ours: list[Path]
    foreign: list[Path]


def holdings(saves: list[Save], listed: Iterable[str] = ()) -> Holdings:
    """`listed` are the files beside the shards that a manifest names."""
    top, folders = Path(str(saves[0].path)), [Path(str(save.folder)) for save in saves]
    ours: list[Path] = []
    foreign: list[Path] = []
    known = set(listed)
    for entry in entries(top) if top not in folders else ():
        if entry not in folders:
            recognised = not entry.is_dir() and (entry.name in known or _BY_FRAMEWORKS.fullmatch(entry.name))
            (ours if recognised else foreign).append(entry)
    for folder in folders:
        inside = entries(folder)
        strangers = [entry for entry in inside if not (is_shard_name(entry.name) or entry.name in _IN_TAG_FOLDER)]
        ours += [entry for entry in inside if entry not in strangers] if strangers else [folder]
        foreign += strangers
    return Holdings(ours, foreign)


def optimizer_shards(saves: list[Save]) -> list[Path]:
    inside = [entry for save in saves for entry in entries(Path(str(save.folder)))]
    return [e for e in inside if e.name == SWAP_FOLDER or (is_shard_name(e.name) and "optim_states" in e.name)]


def entries(folder: Path) -> list[Path]:
    """None if the folder is gone: another node may be pruning too."""
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def walk(paths: Iterable[Path]) -> Iterator[Path]:
    """The paths and all below them. Links are not followed."""
    for path in paths:
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from walk(entries(path))


def size_of(paths: Iterable[Path]) -> int:
    return sum(status.st_size for status in _file_statuses(paths))


def last_written(paths: Iterable[Path]) -> float:
    return max((status.st_mtime for status in _file_statuses(paths)), default=0.0)


def _file_statuses(paths: Iterable[Path]) -> Iterator[os.stat_result]:
    for path in walk(paths):
        with contextlib.suppress(OSError):
            if not path.is_dir():
                yield path.lstat()
