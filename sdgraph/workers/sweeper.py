"""Ends what a process started, once that process is gone. Ray's agents would take a minute to notice."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import subprocess
import sys

import psutil

_LOOK_SECONDS = 0.5


@functools.cache  # which also keeps the pipe open
def sweep_after_exit() -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, start_new_session=True)


def _main() -> None:
    """Orphans have a new parent, so they are noted while the old one lives. Its end closes stdin."""
    parent, started = psutil.Process(os.getppid()), set[psutil.Process]()
    while not select.select([sys.stdin], [], [], _LOOK_SECONDS)[0]:
        with contextlib.suppress(psutil.Error):
            started = {process for process in started if process.is_running()} | set(parent.children(recursive=True))
    for process in started - {psutil.Process()}:
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _main()
