"""What a resume asks for."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Request:
    """A save by name, or the newest in a folder.

    Attributes:
        run: Where to look. Each rank has its own path, and perhaps its own disk.
        root: For frameworks, whose saves each have a folder in `run`: its name, or a pattern. None for an engine.
        tag: None means any.
        needs: The framework's files without which the save is not whole.
        weights_only: The optimizer's files need not be there.
        last: Roots that stand in for `latest`: the one saved most recently comes first, whatever its step.
    """

    run: Path
    root: str | re.Pattern[str] | None = None
    tag: str | None = None
    needs: tuple[str, ...] = ()
    weights_only: bool = False
    last: re.Pattern[str] | None = None

    @property
    def named(self) -> bool:
        return isinstance(self.root, str) or (self.root is None and self.tag is not None)

    def for_weights(self) -> Request:
        return replace(self, needs=(), weights_only=True)

    @property
    def path(self) -> Path:
        name = self.tag if self.root is None else self.root
        return self.run / name if isinstance(name, str) else self.run


def is_plain_tag(tag: str) -> bool:
    """Whether it is the tidy path of a folder below the root."""
    return not {"", ".", ".."} & set(tag.split("/"))
