"""The worker process: it owns the device, and answers its supervisor over its standard input and output."""

from __future__ import annotations

import ctypes
import faulthandler
import logging
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import IO, Any

from sdgraph._errors import CaptureError, DeviceLostError, InputError, RestartNeeded, SdgraphError
from sdgraph.api.options import ModelOptions
from sdgraph.diagnosis.matcher import diagnose_error, needs_new_process
from sdgraph.host.logs import log_to_stderr
from sdgraph.host.memory_plan import Thrift
from sdgraph.reporting.report import summarise

from .preflight import cheap_checks
from .process import GREETING

log = logging.getLogger("sdgraph")

_PR_SET_PDEATHSIG = 1


class _Cancelled(BaseException):
    """Not an Exception, so that no fallback or rescue takes it for a failure."""


class _Worker:
    def __init__(self, replies: IO[bytes]) -> None:
        self._replies, self._sending = replies, threading.Lock()
        self.cancelled_call = self._call = -1
        self._pipe: Any = None
        self._runner: Any = None

    def send(self, **message: Any) -> None:
        with self._sending:
            pickle.dump(message, self._replies)
            self._replies.flush()

    def answer(self, call: int, method: str, arguments: tuple[Any, ...]) -> None:
        self._call = call
        try:
            value = getattr(self, method)(*arguments)
        except _Cancelled:
            self.send(event="cancelled")
        except Exception as error:
            self.send(event="failed", report=self._report(), **self._describe(error))
        else:
            self.send(event="done", value=value, report=self._report())

    def load(self, options: ModelOptions, banned: set[tuple[str, str]], thrift: Thrift, is_retry: bool) -> Any:
        from sdgraph.runtime.dispatch.runner import GraphRunner
        from sdgraph.runtime.targets import platforms

        platforms.prepare(options.device, use_graph=options.backend != "eager", backend=options.backend)
        for finding in cheap_checks(options.device):
            if finding.status != "ok":
                log.warning("%s: %s %s", finding.name, finding.detail, finding.fix)
        self._runner = runner = GraphRunner(options.device, options.backend, options.strict)
        runner._device.make_default()
        runner._banned = banned
        runner._ladder.is_retry = is_retry
        runner._ladder.observer = lambda event: self.send(**event)
        self.send(event="opened", device=runner._device.name)
        from sdgraph.pipeline.pipeline import Pipeline

        self._pipe = pipe = Pipeline(options, runner)
        pipe._stages.on_enter = self._enter
        pipe._on_thrift = lambda thrift: self.send(event="thrift", thrift=thrift)
        if thrift != Thrift():
            pipe._economise(thrift)
        return pipe._info

    def render(self, request: Any) -> Any:
        return self._pipe._render(request, self._progress)

    def set_loras(self, loras: Any) -> Any:
        return self._pipe.set_loras(loras), self._pipe._info, self._pipe._options

    def load_weights(self, ckpt: str, config: str | None) -> Any:
        return self._pipe.load_weights(ckpt, config), self._pipe._info, self._pipe._options

    def _enter(self, stage: str) -> None:
        self.send(event="stage", stage=stage)

    def _progress(self, done: int, total: int) -> None:
        if self.cancelled_call == self._call:
            raise _Cancelled
        self.send(event="step", done=done, total=total)

    def _report(self) -> dict[str, Any] | None:
        if self._runner is None:
            return None
        try:
            peak = self._runner._device.peak_memory()
        except RuntimeError:  # a lost device can't say
            peak = 0
        return {**self._runner.report(), "peak_memory_bytes": peak}

    def _describe(self, error: Exception) -> dict[str, Any]:
        outcome = "error"
        if isinstance(error, (InputError, CaptureError, RestartNeeded)):
            outcome = {InputError: "input", CaptureError: "strict", RestartNeeded: "restart"}.get(type(error), "input")
        elif isinstance(error, DeviceLostError) or needs_new_process(error):
            outcome = "lost"
        phase = "replay" if self._pipe else "load" if self._runner else "import"
        device = self._runner._device.kind if self._runner else "auto"
        return {
            "outcome": outcome,
            "message": str(error) if isinstance(error, SdgraphError) else summarise(error),
            "traceback": "".join(traceback.format_exception(error)),
            "cause": diagnose_error(error, phase=phase, device=device),
            "variables": getattr(error, "variables", {}),
        }


def _listen(commands: IO[bytes], calls: queue.Queue[Any], worker: _Worker) -> None:
    try:
        while True:
            call, method, arguments = pickle.load(commands)
            if method == "cancel":
                worker.cancelled_call = call
            else:
                calls.put((call, method, arguments))
    finally:  # the supervisor is gone; take any compilers along
        if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(1)


def _tie_to_supervisor() -> None:
    faulthandler.enable()
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1)
    if sys.platform == "linux":
        # This works even if the worker is stopped, or hangs in native code that holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        try:
            Path("/proc/self/oom_score_adj").write_text("500")  # if memory runs out, the supervisor must survive
        except OSError as error:
            log.debug("can't raise the worker's out-of-memory score: %s", error)


def main() -> None:
    commands, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not reach the channel
    replies.write(GREETING)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log_to_stderr(debug="--debug" in sys.argv)
    _tie_to_supervisor()
    worker, calls = _Worker(replies), queue.Queue[Any]()
    threading.Thread(target=_listen, args=(commands, calls, worker), daemon=True).start()
    while True:
        worker.answer(*calls.get())
