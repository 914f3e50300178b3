"""Small files: text that people type, and JSON."""

from __future__ import annotations

import codecs
import io
import json
import os
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from shardwright.errors import DamagedError, NotFoundError, ShardwrightError, UnsupportedError
from shardwright.storage.paths import StoragePath

T = TypeVar("T")

MAX_BYTES = 1 << 20


def decode_text(data: bytes, file: object) -> str:
    """UTF-8, with or without a byte order mark. We read no other encoding, and neither do the launchers."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        cause = f"is not UTF-8 text: it has the byte {error.object[error.start]:#04x} at offset {error.start}"
        advice = "Save it as UTF-8. Some Windows programs write UTF-16 or a code page unless told otherwise."
        raise DamagedError(cause, file=file, advice=advice, code="encoding") from None


@dataclass(frozen=True)
class UserText:
    """A config, hostfile or script, with each line ending in a line feed.

    Attributes:
        byte_order_mark: Whether it began with one, which most launchers cannot read.
        carriage_returns: Whether its lines ended as on Windows.
    """

    path: str
    text: str
    byte_order_mark: bool = False
    carriage_returns: bool = False


def read_user_text(path: str | os.PathLike[str], what: str) -> UserText:
    """Reads a file or a pipe. `what` names it in errors, as in "hostfile"."""
    path = os.path.expanduser(path)
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise NotFoundError(f"there is no such {what}", file=path, advice="Check the path.") from None
    except OSError as error:
        raise ShardwrightError(
            f"cannot be read: {error.strerror}", file=path, advice=f"Name a {what} that you may read."
        ) from None
    if len(data) > MAX_BYTES:
        raise UnsupportedError(f"is over 1 MiB, too large for a {what}", file=path, advice="Check the path.")
    text = decode_text(data, path)
    if "\0" in text:
        advice = "Check the path. If it is UTF-16, save it as UTF-8."
        raise DamagedError(
            f"has zero bytes, so it is not text in UTF-8, as a {what} is", file=path, advice=advice, code="encoding"
        )
    lines = io.StringIO(text, newline=None).read()
    return UserText(path, lines, data.startswith(codecs.BOM_UTF8), "\r" in text)


def parse_json(data: bytes, file: object, advice: str = "Repair it, or copy it again.") -> Any:
    """The value of a JSON file that another program defines."""
    try:
        return json.loads(decode_text(data, file))
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"is not valid JSON: {error}", file=file, advice=advice, code="file-corrupt") from None


@dataclass(frozen=True)
class JsonFormat(Generic[T]):
    """One of Shardwright's own JSON formats: the fields of the dataclass `kind`, and a version.

    Unknown keys are ignored. A ValueError from the dataclass's `__post_init__` counts as damage.

    Attributes:
        what: Its name in errors, as in "a manifest".
        damaged: The code of the error for a document that does not fit `kind`.
        too_new: The code of the error for another version.
    """

    kind: type[T]
    what: str
    advice: str
    version: int = 1
    version_key: str = "version"
    damaged: str = "file-corrupt"
    too_new: str | None = None

    def fields(self, value: T) -> dict[str, Any]:
        import msgspec  # on first use: a stock checkpoint has no file of ours, and a command starts sooner without it

        return {self.version_key: self.version, **msgspec.to_builtins(value)}

    def encode(self, value: T) -> bytes:
        return json.dumps(self.fields(value), indent=1, allow_nan=False).encode() + b"\n"

    def convert(self, fields: Any, file: object) -> T:
        import msgspec

        try:
            version = msgspec.convert(msgspec.convert(fields, dict).get(self.version_key), int)
            if version != self.version:
                cause = f"has format version {version}, and this release reads version {self.version}"
                raise UnsupportedError(cause, file=file, advice="Upgrade Shardwright.", code=self.too_new)
            return msgspec.convert(fields, self.kind)
        except msgspec.ValidationError as error:
            raise self._damage(error, file) from None

    def decode(self, data: bytes, file: object) -> T:
        try:
            fields = json.loads(data.decode("utf-8-sig"))  # msgspec's own parser rejects file names that are not UTF-8
        except (ValueError, RecursionError) as error:
            raise self._damage(error, file) from None
        return self.convert(fields, file)

    def read(self, file: StoragePath) -> T | None:
        """None if there is no such file."""
        return self.decode(file.read_bytes(), file) if file.is_file() else None

    def _damage(self, error: Exception, file: object) -> DamagedError:
        return DamagedError(f"is not {self.what}: {error}", file=file, advice=self.advice, code=self.damaged)
