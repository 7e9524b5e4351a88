"""Logging for the command line and its workers."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
from collections.abc import Iterator

_collected = contextvars.ContextVar[list[str] | None]("warnings", default=None)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno != logging.INFO else ""
        return f"sdgraph: {level}{super().format(record)}"


def log_to_stderr(debug: bool = False) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log = logging.getLogger("sdgraph")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.DEBUG if debug else logging.INFO)


def warn_once(message: str) -> None:
    """Log a warning only the first time, since every batch would repeat it. `collecting_warnings` always gets it."""
    if (collected := _collected.get()) is not None and message not in collected:
        collected.append(message)
    _log_once(message)


@functools.lru_cache(maxsize=256)
def _log_once(message: str) -> None:
    logging.getLogger("sdgraph").warning("%s", message)


@contextlib.contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    token = _collected.set(collected := list[str]())
    try:
        yield collected
    finally:
        _collected.reset(token)
