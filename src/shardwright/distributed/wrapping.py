"""Putting our code around another library's methods."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from shardwright.errors import UnsupportedError


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `around(inner, ...)`. The signature stays, since frameworks inspect it."""
    inner = getattr(owner, name)

    @functools.wraps(inner)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(inner, *args, **kwargs)

    setattr(owner, name, wrapper)


@contextlib.contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """As `wrap`, until the block ends."""
    own = vars(owner).get(name)
    wrap(owner, name, around)
    try:
        yield
    finally:
        delattr(owner, name) if own is None else setattr(owner, name, own)


def wrap_once(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """As `wrap`, for the next call only."""
    block = contextlib.ExitStack()

    def once(*args: Any, **kwargs: Any) -> Any:
        block.close()
        return around(*args, **kwargs)

    block.enter_context(wrapped(owner, name, once))


def bind(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    """A call's arguments by name, defaults included."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


def require(owner: Any, library: str, *names: str) -> None:
    """Refuse a release of `library` in which `owner` lacks one of these attributes."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        version = getattr(sys.modules.get(library), "__version__", "of unknown version")
        shown = getattr(owner, "__name__", type(owner).__name__)
        raise UnsupportedError(
            f"{library} {version} has no {', '.join(f'{shown}.{name}' for name in missing)}, which Shardwright needs",
            advice="Use a release that docs/limits.md lists, or upgrade Shardwright.",
            code="unsupported-release",
        )
