"""A helper process that kills its parent's descendants once the parent exits.

Ray's agents would linger for a minute.
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import threading

import psutil

_POLL_SECONDS = 0.5


@functools.cache  # the cached Popen also keeps the pipe open
def sweep_after_exit() -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, start_new_session=True)


def _main() -> None:
    """Keep listing the parent's descendants, since they can't be found after it exits. Its exit closes stdin."""
    parent, started = psutil.Process(os.getppid()), set[psutil.Process]()
    (reader := threading.Thread(target=sys.stdin.buffer.read)).start()
    while reader.is_alive():
        with contextlib.suppress(psutil.Error):
            started = {process for process in started if process.is_running()} | set(parent.children(recursive=True))
        reader.join(_POLL_SECONDS)
    for process in started - {psutil.Process()}:
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _main()
