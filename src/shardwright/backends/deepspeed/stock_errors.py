"""Lets a script catch a failed save or load by the class that DeepSpeed would have raised."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from deepspeed.runtime.zero.utils import ZeRORuntimeException

from shardwright import errors
from shardwright.errors import ShardwrightError

#: By our error's code.
_STOCK_CLASSES: dict[str, type[Exception]] = {
    "not-found": AssertionError,
    "no-whole-save": AssertionError,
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
    while isinstance(cause, ShardwrightError):
        cause = cause.__cause__
    if isinstance(cause, OSError) and not other:
        other, fields = type(cause), {"errno": cause.errno} | fields
    elif isinstance(cause, Exception) and error.code == ShardwrightError.code:
        other, fields = type(cause), vars(cause) | fields
    if other and not isinstance(error, other):
        borrowed = fields.keys() - vars(error).keys()

        def as_plain(self: ShardwrightError) -> tuple[object, ...]:
            """A class that is made here has no name to be pickled by, so another process gets our own."""
            return own, (self.cause,), {name: value for name, value in vars(self).items() if name not in borrowed}

        with contextlib.suppress(TypeError, AttributeError):  # it cannot be mixed in, or wants other arguments
            body = {"__module__": errors.__name__, "__reduce__": as_plain}
            mixed: ShardwrightError = type(own.__name__, (own, other), body)(error.cause)
            for name, value in fields.items():
                setattr(mixed, name, value)
            return mixed
    return error
