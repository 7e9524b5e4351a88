"""The worker process: it owns the device, and answers its supervisor over one connection."""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import logging
import os
import queue
import signal
import sys
import threading
import traceback
from dataclasses import replace
from multiprocessing import connection
from pathlib import Path
from typing import Any

from sdgraph._errors import CaptureError, DeviceLostError, InputError, RestartNeeded, SdgraphError
from sdgraph.api.options import ModelOptions
from sdgraph.diagnosis.matcher import UNKNOWN, diagnose_error, needs_new_process
from sdgraph.host.logs import log_to_stderr
from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.reporting.events import BuildStarted, DeviceOpened, Event, StepsDone
from sdgraph.reporting.faults import Failure
from sdgraph.reporting.report import summarise
from sdgraph.runtime.policy import EAGER

from .cancelling import Cancelled, Canceller
from .messages import CANCEL, Done, Failed, Message, Outcome, Report, WorkerCall
from .opening import import_networks, load_pipeline, open_runner
from .preflight import cheap_checks

log = logging.getLogger("sdgraph")

_PR_SET_PDEATHSIG = 1


class _Worker:
    def __init__(self, channel: Any) -> None:
        self._channel, self._sending = channel, threading.Lock()
        self.canceller, self._call = Canceller(), -1
        self._pipe: Any = None
        self._engine: Any = None

    def answer(self, call: WorkerCall) -> None:
        self._call = call.number
        try:
            with self.canceller.watching(call.number if call.method == "render" else None):
                value = getattr(self, call.method)(*call.arguments)
        except (Exception, Cancelled) as error:
            self._send(self._failure(error))
        else:
            self._send(Done(value, self._report()))

    def load(
        self, options: ModelOptions, banned: set[tuple[str, str]], plan: MemoryPlan, is_retry: bool, has_flags: bool
    ) -> Any:
        from sdgraph.runtime.runner import engine_of
        from sdgraph.runtime.targets import platforms

        platforms.prepare(options.device, use_graph=options.backend != EAGER, backend=options.backend)
        if options.backend != EAGER:
            # A check's eager run on the CPU spends up to half its time on page faults otherwise.
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        for finding in cheap_checks(options.device):
            if finding.status != "ok":
                log.warning("%s: %s %s", finding.name, finding.detail, finding.fix)
        gc.disable()  # the imports make millions of lasting objects, and scanning them takes a fifth of the start
        runner = open_runner(options)
        self._engine = engine = engine_of(runner)
        engine.device.make_default()
        engine.banned = banned
        engine.fallbacks.can_restart = True
        engine.fallbacks.is_retry = is_retry
        engine.fallbacks.has_flags = has_flags
        engine.events.add(self._pass_on)
        self._send(DeviceOpened(engine.device.name))
        import_networks(runner)
        gc.freeze()
        gc.enable()
        self._pipe = load_pipeline(options, runner, plan)
        return self._pipe._info

    def bisect(self, options: ModelOptions, build: BuildStarted, seconds: float, outcomes: list[Failure | None]) -> Any:
        """This is called instead of `load`, in a process of its own. See workers/bisection.py."""
        from sdgraph.runtime.runner import engine_of

        runner = open_runner(replace(options, device=build.device, backend=build.backend, strict=True))
        from sdgraph.runtime.bisection import standalone

        self._engine = engine = engine_of(runner)
        engine.device.make_default()
        engine.device.softmax_flavor = options.softmax_flavor
        engine.events.add(self._send)
        return standalone.bisect(engine, build, seconds, outcomes)

    def render(self, request: Any) -> Any:
        return self._pipe._render(request, None)

    def set_loras(self, loras: Any) -> Any:
        return self._pipe.set_loras(loras), self._pipe._info, self._pipe._options

    def load_weights(self, ckpt: str, config: str | None) -> Any:
        return self._pipe.load_weights(ckpt, config), self._pipe._info, self._pipe._options

    def switch_model(self, options: ModelOptions) -> Any:
        return self._pipe._switch_model(options), self._pipe._info, self._pipe._options

    def find_fault(self, requests: Any) -> Any:
        return self._pipe._find_fault(requests)

    def _send(self, message: Message) -> None:
        with self._sending:
            self._channel.send((self._call, message))

    def _pass_on(self, event: Event) -> None:
        if isinstance(event, StepsDone):
            self.canceller.raise_if_cancelled()
        self._send(event)

    def _report(self) -> Report:
        if self._engine is None:
            return None
        try:
            peak = self._engine.device.peak_memory()
        except RuntimeError:  # a lost device can't say
            peak = 0
        return {**self._engine.report(), "peak_memory_bytes": peak}

    def _failure(self, error: BaseException) -> Failed:
        phase = "replay" if self._pipe else "load" if self._engine else "import"
        outcome, device = _outcome(error), self._engine.device.kind if self._engine else "auto"
        says_why = isinstance(error, SdgraphError) and outcome == "error"
        return Failed(
            outcome,
            str(error) if isinstance(error, SdgraphError) else summarise(error),
            "".join(traceback.format_exception(error)),
            UNKNOWN if says_why else diagnose_error(error, phase=phase, device=device),
            getattr(error, "variables", {}),
            self._report(),
        )


def _outcome(error: BaseException) -> Outcome:
    outcomes: dict[type, Outcome] = {
        Cancelled: "cancelled",
        InputError: "input",
        RestartNeeded: "restart",
        DeviceLostError: "lost",
        CaptureError: "strict",
    }
    known = (outcome for kind, outcome in outcomes.items() if isinstance(error, kind))
    return next(known, "lost" if needs_new_process(error) else "error")


def _listen(channel: Any, calls: queue.Queue[WorkerCall], worker: _Worker) -> None:
    try:
        while True:
            call = channel.recv()
            if call.method == CANCEL:
                worker.canceller.cancel(call.number)
            else:
                calls.put(call)
    finally:  # the supervisor is gone, so kill this process and any compilers that it started
        if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(1)


def _open_channel(handle: int) -> Any:
    if sys.platform == "win32":
        return connection.PipeConnection(handle)
    # A child compiler that inherited the pipe would keep it open after this process died.
    os.set_inheritable(handle, False)
    return connection.Connection(handle)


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
    channel = _open_channel(int(sys.argv[2]))
    log_to_stderr(debug="--debug" in sys.argv)
    _tie_to_supervisor()
    worker, calls = _Worker(channel), queue.Queue[WorkerCall]()
    threading.Thread(target=_listen, args=(channel, calls, worker), daemon=True).start()
    while True:
        worker.answer(calls.get())
