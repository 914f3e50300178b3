"""Lets a script catch a failed load by the class that DeepSpeed would have raised, and fall back as it does there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from deepspeed.runtime.zero.utils import ZeRORuntimeException

from shardwright import errors
from shardwright.errors import ShardwrightError

#: By our error's code.
_STOCK_CLASSES: dict[str, type[Exception]] = {
    "not-found": AssertionError,
    "layout-changed": ZeRORuntimeException,
    "shards-missing": ZeRORuntimeException,
}


@contextlib.contextmanager
def stock_classes() -> Iterator[None]:
    """Our errors get a second class: that of what torch or a hook raised on this rank, or else DeepSpeed's."""
    try:
        yield
    except ShardwrightError as error:
        raise _with_stock_class(error) from error.__cause__


def _with_stock_class(error: ShardwrightError) -> ShardwrightError:
    cause, own = error.__cause__, type(error)
    other, fields = _STOCK_CLASSES.get(error.code), vars(error)
    if error.code == ShardwrightError.code and isinstance(cause, Exception) and not isinstance(cause, ShardwrightError):
        other, fields = type(cause), vars(cause) | fields
    if other and not isinstance(error, other):
        with contextlib.suppress(TypeError):  # a class that cannot be mixed in, or wants other arguments
            mixed: ShardwrightError = type(own.__name__, (own, other), {"__module__": errors.__name__})(error.cause)
            vars(mixed).update(fields)
            return mixed
    return error
