"""Sends each save on to other nodes and to the mirror, while training goes on."""

from __future__ import annotations

import threading
from collections.abc import Callable

from shardwright.errors import ShardwrightError
from shardwright.training import job as jobs
from shardwright.training.attachment import Attachment, Committed
from shardwright.training.cluster.mirror import upload
from shardwright.training.cluster.replicas import replicate


class Copies:
    """One save at a time: the next waits for `wait`, so no file is replaced or deleted while it is being sent."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._done = threading.Event()
        self._done.set()
        self._error: BaseException | None = None

    @classmethod
    def install(cls, attachment: Attachment) -> None:
        if not any(isinstance(callback, cls) for callback in attachment.on_commit):
            copies = cls(attachment)
            attachment.on_commit.append(copies)
            attachment.on_wait.append(copies.wait)

    def __call__(self, save: Committed) -> None:
        job, options = jobs.current(), self._attachment.options
        if options.replicas == 1 and not options.mirror:
            return
        self._done.wait()
        channel = job.channel("copies", options.timeout)
        tasks: list[Callable[[], None]] = []
        if options.replicas > 1:
            tasks.append(lambda: replicate(job, channel, save, options.replicas))
        if mirror := options.mirror:
            tasks.append(lambda: upload(job, channel, save, mirror))

        def work() -> None:
            try:
                for task in tasks:
                    try:
                        task()
                    except Exception as error:
                        if isinstance(error, ShardwrightError):
                            error.advice = f"{save.path} itself is whole, but not its copy. {error.advice}"
                        self._error = self._error or error
                        jobs.log.error("Copying %s failed: %s", save.path, error)
            finally:
                self._done.set()

        self._done.clear()
        threading.Thread(target=work, name="shardwright-copies").start()

    def wait(self) -> None:
        self._done.wait()
        error, self._error = self._error, None
        if error:
            raise error
