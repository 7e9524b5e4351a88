"""The supervisor's handle on one worker process: its messages, its output, and how it ended."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from typing import Any

import psutil
from tqdm import tqdm

from sdgraph.host.memory import oom_kills

from .messages import Message, WorkerCall

_BOOT = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from sdgraph.workers.worker import main; main()"
_STACK_WAIT_SECONDS = 0.5
_FIRST_WINDOWS_ERROR = 0xC0000000  # Windows has no signals; an access violation is the status 0xc0000005
_STACK_LINE = re.compile(r'(Current t|T)hread 0x|  File "|  <no Python|Extension modules:|Stack \(most|$')


class WorkerProcess:
    def __init__(self, variables: dict[str, str], debug: bool) -> None:
        self._messages: queue.Queue[tuple[int, Message] | None] = queue.Queue()
        self._tail: deque[str] = deque(maxlen=300)
        self._oom_kills, self._sending, self._dumping = oom_kills(), threading.Lock(), False
        self._channel, child_end = multiprocessing.Pipe()
        paths = json.dumps(list(map(str, sys.path)))
        command = [sys.executable, "-c", _BOOT, paths, str(child_end.fileno()), *["--debug"] * debug]
        started: queue.Queue[Any] = queue.Queue()
        # PR_SET_PDEATHSIG kills the worker when the thread that started it ends. So it is started by the thread that
        # reads its messages, which lives as long as the worker does.
        threading.Thread(target=self._run, args=(command, variables, child_end, started), daemon=True).start()
        if isinstance(process := started.get(), OSError):
            raise process
        self._process: subprocess.Popen[bytes] = process
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def output(self) -> str:
        return "\n".join(list(self._tail))

    def send(self, call: WorkerCall) -> None:
        """Send from another thread. A suspended worker would block the write, and its timeout would then never fire."""
        data = pickle.dumps(call)

        def write() -> None:
            with self._sending, contextlib.suppress(OSError):
                self._channel.send_bytes(data)

        threading.Thread(target=write, daemon=True).start()

    def receive(self, timeout: float) -> tuple[int, Message] | None:
        """Return None once the worker is dead. Raises queue.Empty if it is silent."""
        return self._messages.get(timeout=timeout)

    def dump_stack(self) -> None:
        if hasattr(signal, "SIGUSR1"):
            self._dumping = True
            self._process.send_signal(signal.SIGUSR1)
            self._process.send_signal(signal.SIGCONT)
            time.sleep(_STACK_WAIT_SECONDS)

    def kill(self) -> None:
        """End the worker and whatever it started."""
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        elif self._process.poll() is None:
            # In a virtual environment the interpreter is itself a child of the python.exe that was started.
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        child.kill()
            self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver
            self._process.wait(10)
        self._relay.join(2)

    def ending(self) -> tuple[str, str | None]:
        """Return how the worker died, and the catalogue's kind of failure if the exit status shows it."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        code = self._process.returncode
        if code is not None and code >= _FIRST_WINDOWS_ERROR:
            return f"crashed with status {code:#x}", None
        if code is None or code >= 0:
            return f"exited with status {code}", None
        if -code == signal.SIGKILL and oom_kills() > self._oom_kills:
            return "was killed by the kernel: out of memory", "out_of_memory"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return f"was killed by {name}", "killed_from_outside" if name in ("SIGKILL", "SIGTERM") else None

    def _run(self, command: list[str], variables: dict[str, str], child_end: Any, started: queue.Queue[Any]) -> None:
        try:
            with child_end:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=os.environ | {"PYTHONIOENCODING": "utf-8"} | variables,
                    **_detached_with_handle(child_end.fileno()),
                )
        except OSError as error:
            started.put(error)
            return
        started.put(process)
        with contextlib.suppress(Exception):  # a worker can die in the middle of a message
            while True:
                self._messages.put(self._channel.recv())
        self._messages.put(None)
        process.wait()
        with self._sending:
            self._channel.close()

    def _relay_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for raw in lines:
                line = raw.decode(errors="replace").rstrip()
                self._tail.append(line)
                self._dumping |= line.startswith(("Fatal Python error", "Windows fatal exception"))
                if not (self._dumping and _STACK_LINE.match(line)):  # stacks go to the failure report
                    with contextlib.suppress(OSError, ValueError):
                        tqdm.write(line, file=sys.stderr)


def _detached_with_handle(handle: int) -> dict[str, Any]:
    """Popen's options for a child that inherits the pipe's handle, and that Ctrl-C in the terminal doesn't reach."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
        return {"startupinfo": startup, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"pass_fds": [handle], "start_new_session": True}
