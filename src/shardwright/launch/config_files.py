"""The syntax of config files: JSON and Hjson for DeepSpeed, YAML for Accelerate."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.storage.documents import UserText, read_user_text

_ACCELERATE_KEYS = ("compute_environment", "distributed_type", "deepspeed_config", "num_processes")
_MAX_VALUES = 100_000


@dataclass(frozen=True)
class ConfigFile:
    """A parsed config.

    Attributes:
        not_json: Where it first departs from strict JSON, if it is Hjson. DeepSpeed reads Hjson; Trainer, Accelerate
            and Lightning read only JSON.
    """

    source: UserText
    values: dict[str, Any]
    is_yaml: bool = False
    not_json: json.JSONDecodeError | None = None

    @property
    def is_accelerate(self) -> bool:
        return any(key in self.values for key in _ACCELERATE_KEYS)


def read_config_file(path: str | os.PathLike[str]) -> ConfigFile:
    """Parses a DeepSpeed or an Accelerate config, and follows no pointer in it."""
    source = read_user_text(path, "config file")
    try:
        file = _parse(source)
    except RecursionError:
        raise _malformed(source, "is nested too deeply") from None
    if not isinstance(file.values, dict) or not file.values:
        raise _malformed(source, "holds no settings")
    _check_size(file)
    return file


def _parse(source: UserText) -> ConfigFile:
    def once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                raise _malformed(source, f"has the key {key!r} twice, which DeepSpeed rejects", "Keep one of them.")
            values[key] = value
        return values

    if source.text.lstrip().startswith("```"):
        raise _malformed(source, "begins with a Markdown fence", "Remove the lines of backticks.")
    # YAML and Hjson would both keep it as part of the key, and the setting would be silently absent.
    if odd := re.search(r"^[ \t]*\xa0", source.text, re.MULTILINE):
        raise _malformed(source, f"line {_line(source, odd)} has a no-break space", "Use plain spaces.")
    unbraced_accelerate = re.search(rf"^(?:{'|'.join(_ACCELERATE_KEYS)}) *:", source.text, re.MULTILINE)
    if source.path.lower().endswith((".yaml", ".yml")) or unbraced_accelerate:
        return ConfigFile(source, _parse_yaml(source), is_yaml=True)
    try:
        return ConfigFile(source, json.loads(source.text, object_pairs_hook=once))
    except json.JSONDecodeError as error:
        not_json = error
    except ValueError:
        raise _malformed(source, "holds a number that is too long") from None

    import hjson

    # Hjson would keep a word processor's quotes as part of the key, and every setting would be silently absent.
    if curly := re.search(r"^[\s{]*[\u201c\u201d\u2018\u2019]", source.text, re.MULTILINE):
        raise _malformed(source, f"line {_line(source, curly)} has curly quotes", 'Replace them with plain ones (").')
    try:
        return ConfigFile(source, hjson.loads(source.text, object_pairs_hook=once), not_json=not_json)
    except hjson.HjsonDecodeError as error:
        raise _malformed(source, f"is not valid JSON at line {error.lineno}: {error.msg}") from None
    except (ValueError, IndexError, OverflowError):  # hjson's own slips, as on a comment that never ends
        raise _malformed(source, f"is not valid JSON at line {not_json.lineno}: {not_json.msg}") from None


def _parse_yaml(source: UserText) -> Any:
    import yaml

    try:
        return yaml.safe_load(source.text)
    except yaml.MarkedYAMLError as error:
        if odd := re.search(r"^ *\t|\xa0", source.text, re.MULTILINE):
            what = "a no-break space" if odd[0] == "\xa0" else "a tab"
            cause = f"is not valid YAML: line {_line(source, odd)} has {what}"
            raise _malformed(source, cause, "Use plain spaces.") from None
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise _malformed(source, f"is not valid YAML{where}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise _malformed(source, f"is not valid YAML: {str(error).splitlines()[0]}") from None


def _check_size(file: ConfigFile) -> None:
    """YAML's aliases let a few lines stand for endless values."""
    waiting: list[tuple[Any, int]] = [(file.values, 0)]
    for value, depth in waiting:
        if isinstance(value, dict | list):
            waiting += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
        if depth > 32 or len(waiting) > _MAX_VALUES:
            raise _malformed(file.source, "is too large or nested too deeply for a config")


def _line(source: UserText, found: re.Match[str]) -> int:
    return source.text.count("\n", 0, found.end()) + 1


def _malformed(source: UserText, cause: str, advice: str = "Correct the file, or check the path.") -> ShardwrightError:
    return ShardwrightError(cause, file=source.path, advice=advice, code="config")
