"""`s3://` and other URLs, through fsspec."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import unquote

from shardwright.errors import DamagedError, ShardwrightError, UsageError
from shardwright.storage.parallel import REQUESTS
from shardwright.storage.paths import DeniedError, UnreachableError
from shardwright.storage.remote import RemotePath, RemoteStat

T = TypeVar("T")

PAUSES = (0.5, 2.0)  # seconds before each further try; the store's own client retries too
_PATIENCE = 60  # seconds that the client may have spent on a request, for it to get a further try
_FINAL = (FileNotFoundError, PermissionError, NotADirectoryError, ValueError, TypeError, NotImplementedError)
_VERSIONS = ("ETag", "etag", "generation", "mtime")  # as the drivers name them
_SECRET_NAMES = re.compile(r"SECRET|TOKEN|PASSWORD|ACCESS_KEY|ACCOUNT_KEY|CONNECTION_STRING", re.IGNORECASE)
_URL = re.compile(
    r"(?P<scheme>[\w+.-]+)://(?:(?P<login>[^/]*:.*|[^/]*)@)?(?P<rest>[^?]*)(?:\?(?P<query>.*))?", re.DOTALL
)


class _StoreDeniedError(UnreachableError, DeniedError):
    pass


class ObjectPath(RemotePath):
    """Its text never holds the login or the query of the URL that it came from."""

    def __init__(self, url: str) -> None:
        parts = _URL.fullmatch(url)
        assert parts is not None
        self._scheme = parts["scheme"]
        self._secrets = [*re.split("[:&=]", f"{parts['login'] or ''}:{parts['query'] or ''}")]
        shown = f"{self._scheme}://{parts['rest']}"
        if self._scheme in ("s3", "s3a", "gs", "gcs") and (parts["login"] or parts["query"]):
            advice = "Give credentials as the store's own tools take them, such as in AWS_ACCESS_KEY_ID or a profile."
            raise UsageError("this kind of URL takes no login and no query", file=shown, advice=advice)
        try:
            from fsspec.core import url_to_fs

            self.fs, path = url_to_fs(url, use_listings_cache=False, skip_instance_cache=True, **_options(self._scheme))
        except Exception as error:
            advice = "Check the URL. Object stores need fsspec and its driver: for S3, install Shardwright's s3 extra."
            raise ShardwrightError(self._describe(error), file=shown, advice=advice, code="store-failed") from None
        super().__init__(path.rstrip("/"))

    @property
    def buffers_replies(self) -> bool:
        return True

    @property
    def costly_requests(self) -> bool:
        return bool(self.fs.async_impl)

    def _shown(self) -> str:
        return self._redact(f"{self._scheme}://{self.path.partition('?')[0].split('://')[-1]}", in_text=False)

    def _stat(self) -> RemoteStat | None:
        return self.call(lambda: _entry(self.fs.info(self.path)), absent=lambda: None)

    def _list(self) -> dict[str, RemoteStat | None]:
        found = self.call(lambda: self.fs.ls(self.path, detail=True))
        named = ((info["name"].rstrip("/"), info) for info in found)
        return {posixpath.basename(name): _entry(info) for name, info in named if name != self.path}

    def require_unchanged(self) -> None:
        """Some stores spell a version in one way for an object and in another in a listing, so either may match."""
        if self._stat() != self.entry:
            with contextlib.suppress(DamagedError, DeniedError):
                if self.parent._list().get(self.name) == self.entry:
                    return
            raise self._changed()

    def view(self, offset: int, size: int) -> memoryview:
        return self._get(offset, size) if 0 < size <= self.size() - offset else super().view(offset, size)

    def _fetch(self, offset: int, out: memoryview) -> None:
        out[:] = self._get(offset, len(out))

    def _get(self, offset: int, size: int) -> memoryview:
        def get() -> memoryview:
            data = self.fs.cat_file(self.path, start=offset, end=offset + size)
            if len(data) != size:
                raise ConnectionError(f"got {len(data):,} of {size:,} bytes")
            return memoryview(data)

        return self.call(get)

    def call(self, request: Callable[[], T], *, absent: Callable[[], T] | None = None, retry: bool = True) -> T:
        """Make a request, again if its failure may pass. Each driver has its own exceptions, so all are caught."""
        pauses, deadline = list(PAUSES if retry else ()), time.monotonic() + _PATIENCE
        while True:
            try:
                return request()
            except Exception as error:
                if isinstance(error, FileNotFoundError) and absent:
                    return absent()
                if isinstance(error, FileNotFoundError) and retry:
                    raise DamagedError("is missing", file=self, code="file-missing") from None
                final = isinstance(error, _FINAL) or "Credentials" in type(error).__name__
                if final or not pauses or time.monotonic() > deadline:
                    advice = "Check the URL, the credentials and the connection, then try again."
                    raise (_StoreDeniedError if isinstance(error, PermissionError) else UnreachableError)(
                        self._describe(error), file=self, advice=advice, code="store-failed"
                    ) from None
            time.sleep(pauses.pop(0))

    def _describe(self, error: Exception) -> str:
        return self._redact(f"the store cannot be used: {type(error).__name__}: {error}", in_text=True)[:400]

    def _redact(self, text: str, in_text: bool) -> str:
        text = re.sub(r"(?<=://)[^/\s]*:[^/\s]*@", "", text)
        if in_text:
            secrets = [*self._secrets, *(value for name, value in os.environ.items() if _SECRET_NAMES.search(name))]
            for secret in (spelling for each in secrets for spelling in (each, unquote(each)) if len(spelling) >= 6):
                text = text.replace(secret, "***")
            text = re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)
        return text


def _options(scheme: str) -> dict[str, Any]:
    """botocore keeps ten connections unless it is told otherwise. What the user has told fsspec comes first."""
    from fsspec.config import conf

    if scheme not in ("s3", "s3a"):
        return {}
    configured = {
        key: value for name in ("s3", "s3a") for key, value in conf.get(name, {}).get("config_kwargs", {}).items()
    }
    return {"config_kwargs": {"max_pool_connections": 2 * REQUESTS, **configured}}


def _entry(info: dict[str, Any]) -> RemoteStat:
    version = next(filter(None, map(info.get, _VERSIONS)), "")
    return RemoteStat(info["type"] == "directory", info.get("size") or 0, str(version))
