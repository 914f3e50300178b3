"""Every error that we raise on purpose: what went wrong, where, and what to do next."""

from __future__ import annotations

COPY_AGAIN = "Copy the file again from where it was written, or use an earlier checkpoint."


class ShardwrightError(Exception):
    """A failure that the user can act on.

    Attributes:
        cause: What is wrong, in one sentence.
        file: The file or folder concerned, if there is one.
        advice: The next step.
        code: A stable name for this kind of failure.
    """

    code = "error"

    def __init__(self, cause: str, *, file: object = None, advice: str = "", code: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.file = None if file is None else str(file)
        self.advice = advice
        if code is not None:
            self.code = code

    @property
    def summary(self) -> str:
        """The file and the cause, without the advice."""
        return self.cause if self.file is None else f"{self.file}: {self.cause}"

    def __str__(self) -> str:
        return f"{self.summary}\n{self.advice}" if self.advice else self.summary


class UsageError(ShardwrightError, ValueError):
    """An argument makes no sense, whatever the checkpoint holds."""

    code = "usage"


class NotFoundError(ShardwrightError):
    """There is no such checkpoint, save or model, or the path could mean several."""

    code = "not-found"


class DamagedError(ShardwrightError):
    """A file is missing, cut, altered or from another save."""

    code = "damaged"

    def __init__(
        self,
        cause: str,
        *,
        file: object = None,
        advice: str = COPY_AGAIN,
        code: str | None = None,
    ) -> None:
        super().__init__(cause, file=file, advice=advice, code=code)


class UnsupportedError(ShardwrightError):
    """The files may be whole, but we cannot prove what they mean, or they pass a stated limit."""

    code = "unsupported"


class MissingWeightsError(ShardwrightError):
    """The files are whole, but tensors that the result needs were never saved in them."""

    code = "weights-not-saved"


class ModelMismatchError(MissingWeightsError, RuntimeError):
    """A save's names or shapes are not the model's. Scripts catch torch's own complaint as a `RuntimeError`."""

    code = "model-mismatch"


class OutputError(ShardwrightError):
    """The output cannot be written where it was asked for."""

    code = "output"
