"""The files that go beside the weights: config, tokenizer, processor and the model's own code."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardwright.errors import DamagedError
from shardwright.huggingface.diffusion import is_diffusers
from shardwright.storage.documents import parse_json
from shardwright.storage.paths import StoragePath
from shardwright.tensors import DType

_CONFIG = "config.json"
# Many training scripts save a config.json of their own, and some even have a model_type.
_CONFIG_MARKS = ("architectures", "transformers_version", "auto_map", "_diffusers_version")
_TOKENIZER_MARKS = {"tokenizer_config.json", "tokenizer.json"}
_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|normalizer|emoji|tekken"
    r"|byte_maps|word_shape|word_pronunciation|(entity_|target_)?vocab|vocab-(src|tgt))\.json"
    r"|(vocab|merges|dict)\.txt|bpe\.codes|prophetnet\.tokenizer|(source|target)\.spm"
    r"|(tokenizer|spiece|spm|spm_char|tiktoken|sentencepiece(\.bpe)?)\.model(\.v\d+)?"
    r"|\w[\w.-]*\.tiktoken"
)
_PROCESSOR = re.compile(r"((video_)?pre)?processor_config\.json|chat_template\.json")
_TEMPLATE = "chat_template.jinja"
_MORE_TEMPLATES = "additional_chat_templates"
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from[ \t]+\.(\w*)[ \t]+import[ \t]+(\([^)]*\)|.*)", re.MULTILINE)


def is_companion(name: str) -> bool:
    """Whether a file of this name is a model's config, tokenizer or processor."""
    fixed = (_CONFIG, "generation_config.json", _TEMPLATE)
    return name in fixed or bool(_TOKENIZER.fullmatch(name) or _PROCESSOR.fullmatch(name))


def read_config(folders: Sequence[StoragePath]) -> dict[str, Any] | None:
    """The first transformers or diffusers config in `folders`."""
    return next(filter(None, map(_config_in, folders)), None)


def companion_files(
    folders: Sequence[StoragePath], dtype: DType, config: dict[str, Any] | None = None
) -> dict[str, bytes | StoragePath]:
    """What to write beside weights of `dtype`, by relative name. `config` replaces the folders' own."""
    config = config or read_config(folders)
    if is_diffusers(config):  # it names no dtype, and the tokenizer is another part of the pipeline
        return {_CONFIG: (json.dumps(config, indent=2) + "\n").encode()}
    result = tokenizer_files(folders)
    if config:
        result[_CONFIG] = (json.dumps(_with_dtype(config, dtype), indent=2) + "\n").encode()
    return result | _code([*_auto_modules(config)], [_files_in(folder) for folder in folders])


def tokenizer_files(folders: Sequence[StoragePath]) -> dict[str, bytes | StoragePath]:
    """The tokenizer, the processor and the generation config, with any code of their own. Earlier folders win.

    A tokenizer's files all come from one folder, and so do a processor's: one stray
    tokenizer.json from the base model would silently undo the tokens that a run added.
    """
    listed = [(folder, _files_in(folder)) for folder in folders]
    tokenizer = next((at for at, (folder, files) in enumerate(listed) if _has_tokenizer(folder, files)), None)
    chosen: dict[str, StoragePath] = {}
    if tokenizer is not None:
        chosen |= _matching(listed[tokenizer][1], _TOKENIZER)
    # A template file overrides the one inside tokenizer_config.json, so none comes from later.
    until_tokenizer = listed if tokenizer is None else listed[: tokenizer + 1]
    chosen |= _first(_templates(folder, files) for folder, files in until_tokenizer)
    chosen |= _first(_matching(files, _PROCESSOR) for _, files in listed)
    chosen |= _first(_matching(files, r"generation_config\.json") for _, files in listed)

    result: dict[str, bytes | StoragePath] = dict(chosen)
    settings = []
    for name, path in chosen.items():
        if name.endswith(("_config.json", "_map.json", "_tokens.json", "_template.json")):
            result[name] = data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
            settings.append(parse_json(data, path))
    modules = [module for value in settings for module in _auto_modules(value)]
    result |= _code(modules, [files for _, files in listed])
    return result


def _files_in(folder: StoragePath) -> dict[str, StoragePath]:
    return {entry.name: entry for entry in folder.iterdir()} if folder.is_dir() else {}


def _matching(files: dict[str, StoragePath], pattern: str | re.Pattern[str]) -> dict[str, StoragePath]:
    return {name: at for name, at in files.items() if re.fullmatch(pattern, name) and at.is_file()}


def _first(groups: Iterable[dict[str, StoragePath]]) -> dict[str, StoragePath]:
    return next(filter(None, groups), {})


def _has_tokenizer(folder: StoragePath, files: dict[str, StoragePath]) -> bool:
    """A bare vocab.txt is a tokenizer beside a model's config, and anybody's file elsewhere."""
    found = _matching(files, _TOKENIZER)
    return bool(_TOKENIZER_MARKS & found.keys() or (found and _config_in(folder)))


def _templates(folder: StoragePath, files: dict[str, StoragePath]) -> dict[str, StoragePath]:
    more = _matching(_files_in(folder / _MORE_TEMPLATES), r"\w[\w.-]*\.jinja")
    return _matching(files, re.escape(_TEMPLATE)) | {f"{_MORE_TEMPLATES}/{name}": path for name, path in more.items()}


def _config_in(folder: StoragePath) -> dict[str, Any] | None:
    path = folder / _CONFIG
    if not path.is_file():
        return None
    data = path.read_bytes()
    try:
        config = parse_json(data, path, "Repair it, or move it away and give --base.")
    except DamagedError as error:
        if error.code == "encoding" or any(f'"{mark}"'.encode() in data for mark in _CONFIG_MARKS):
            raise
        return None
    if isinstance(config, dict) and isinstance(config.get("model_type"), str):
        return config if any(mark in config for mark in _CONFIG_MARKS) else None
    return config if isinstance(config, dict) and is_diffusers(config) else None


def _with_dtype(config: dict[str, Any], dtype: DType, *, top: bool = True) -> dict[str, Any]:
    """`from_pretrained` casts each part of a model to the dtype that its config names."""
    fixed = dict(config)
    for key, value in config.items():
        if isinstance(value, dict) and key != "quantization_config":
            fixed[key] = _with_dtype(value, dtype, top=False)
    if top or "model_type" in config or "torch_dtype" in config:
        keys = [key for key in ("dtype", "torch_dtype") if key in config]
        # Releases before 4.56 know only the older key, and later ones read both.
        fixed |= dict.fromkeys(keys or (["torch_dtype"] if top else []), dtype.name)
    return fixed


def _auto_modules(settings: Any, *, inside: bool = False) -> Iterator[str]:
    """The local modules that auto_map entries name. "repo--module.Class" is another repo's."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            yield from _auto_modules(value, inside=inside or key == "auto_map")
    elif inside and isinstance(settings, list):
        for value in settings:
            yield from _auto_modules(value, inside=True)
    elif inside and isinstance(settings, str) and re.fullmatch(r"\w+\.\w+", settings):
        yield settings.partition(".")[0]


def _code(modules: list[str], folders: list[dict[str, StoragePath]]) -> dict[str, StoragePath]:
    """The files of `modules` and of all that they import from beside them. Nothing is run."""
    found: dict[str, StoragePath] = {}
    pending = list(modules)
    while pending:
        name = f"{pending.pop()}.py"
        path = next((files[name] for files in folders if name in files), None)
        if name in found or path is None or not path.is_file():
            continue
        found[name] = path
        for module, members in _RELATIVE_IMPORT.findall(path.read_bytes().decode(errors="replace")):
            pending += [module] if module else re.findall(r"\w+", members)
    return found
