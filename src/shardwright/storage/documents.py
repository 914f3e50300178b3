"""Small text files that people write: configs, hostfiles and batch scripts, however their editor saved them."""

from __future__ import annotations

import codecs
import os
from dataclasses import dataclass

from shardwright.errors import NotFoundError, ShardwrightError, UnsupportedError

MAX_BYTES = 1 << 20

# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32", "UTF-32"),
    (codecs.BOM_UTF32_BE, "utf-32", "UTF-32"),
    (codecs.BOM_UTF16_LE, "utf-16", "UTF-16"),
    (codecs.BOM_UTF16_BE, "utf-16", "UTF-16"),
    (codecs.BOM_UTF8, "utf-8-sig", "UTF-8 with a byte order mark"),
)


@dataclass(frozen=True)
class UserText:
    """A file's text, with each line ending in a line feed.

    Attributes:
        odd_encoding: How it was saved, unless as plain UTF-8. The launchers read nothing else.
        carriage_returns: Whether its lines ended as on Windows.
    """

    path: str
    text: str
    odd_encoding: str | None = None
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
    text, odd_encoding = _decode(data)
    if "\0" in text:
        raise ShardwrightError(f"is not text, so it is no {what}", file=path, advice="Check the path.")
    return UserText(path, text.replace("\r\n", "\n").replace("\r", "\n"), odd_encoding, "\r" in text)


def _decode(data: bytes) -> tuple[str, str | None]:
    for mark, codec, name in _MARKS:
        if data.startswith(mark):
            return data.decode(codec, "replace").lstrip("\ufeff"), name
    for codec, high_bytes in (("utf-16-le", data[1:16:2]), ("utf-16-be", data[0:16:2])):
        if high_bytes and not any(high_bytes):
            return data.decode(codec, "replace"), "UTF-16"
    try:
        return data.decode(), None
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace"), "a Windows code page"


def require_version(found: object, known: int, file: object, code: str | None = None) -> None:
    if found != known:
        cause = f"has format version {found}, and this release reads version {known}"
        raise UnsupportedError(cause, file=file, advice="Upgrade Shardwright.", code=code)
