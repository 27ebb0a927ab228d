"""What nannies, workers and schedulers have in common."""

import gc
import logging
from collections.abc import Coroutine
from typing import Any

import click
from distributed.comm import CommClosedError
from distributed.compatibility import asyncio_run
from distributed.config import get_loop_factory
from distributed.preloading import PreloadManager
from distributed.proctitle import enable_proctitle_on_current

from dask_agent.exits import BadInput
from dask_agent.redact import redact


class StrictPreloads(PreloadManager):
    """Dask only logs a preload's error, and lets a half-made worker join."""

    async def start(self) -> None:
        commands = [getattr(preload.module, "dask_setup", None) for preload in self]
        for preload in self:
            if preload.argv and not any(isinstance(one, click.Command) for one in commands):
                raise BadInput(f"no flag and no preload takes the argument {preload.argv[0]!r}")
            try:
                await preload.start()
            except click.UsageError as error:
                raise BadInput(f"preload {preload.name}: {error.format_message()}") from None


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    """As Dask's own commands do it."""
    gc.set_threshold(*(3 * threshold for threshold in gc.get_threshold()))
    enable_proctitle_on_current()
    asyncio_run(main, loop_factory=get_loop_factory())


def hush_closed_connections() -> None:
    """For a worker that is closing, whose last heartbeat or message is bound to fail."""

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and isinstance(record.exc_info[1], CommClosedError))

    for name in ("distributed.worker", "distributed.batched"):
        logging.getLogger(name).addFilter(is_news)


def hide_secrets_in_logs() -> None:
    """Dask logs the address of each preload, credentials and all."""

    def hide(record: logging.LogRecord) -> bool:
        record.msg, record.args = redact(record.getMessage()), None
        return True

    logging.getLogger("distributed.preloading").addFilter(hide)
