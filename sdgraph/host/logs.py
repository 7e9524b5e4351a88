"""Logging for the command line and its workers."""

from __future__ import annotations

import functools
import logging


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


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    """For what every batch of a run would say again."""
    logging.getLogger("sdgraph").warning("%s", message)
