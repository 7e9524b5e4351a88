"""Logging for the command line and its workers."""

from __future__ import annotations

import logging
import sys

from tqdm import tqdm


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno != logging.INFO else ""
        tqdm.write(f"sdgraph: {level}{self.format(record)}", file=sys.stderr)


def log_to_stderr(debug: bool = False) -> None:
    log = logging.getLogger("sdgraph")
    log.handlers, log.propagate = [_AboveProgressBar()], False
    log.setLevel(logging.DEBUG if debug else logging.INFO)
