"""Keeps one worker alive: deadlines, restarts, and a lower rung or less memory for the next try."""

from __future__ import annotations

import itertools
import logging
import math
import os
import queue
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from sdgraph._errors import CaptureError, InputError, SdgraphError
from sdgraph.api.options import ModelInfo, ModelOptions
from sdgraph.api.request import Request
from sdgraph.diagnosis.advice import for_library
from sdgraph.diagnosis.failure_report import write_failure_report
from sdgraph.diagnosis.matcher import Cause, cause_of, diagnose_error
from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.reporting import events
from sdgraph.reporting.events import Progress
from sdgraph.reporting.report import describe_fallback, fallback_entry
from sdgraph.runtime.policy import EAGER, HOST

from .messages import CANCEL, Call, Done, Failed
from .process import WorkerProcess
from .supervision import Supervision
from .vendor_logs import debug_variables, vendor_log_tail

log = logging.getLogger("sdgraph")

MOST_RESTARTS = 5  # for one call; those that bring a memory remedy are bounded by the remedies
_CALLS_THAT_CLEAR_A_STRIKE = 100


class CancelledError(SdgraphError):
    pass


@dataclass
class _Place:
    """Where the worker is, by its last messages."""

    stage: str = "loading"
    step: str = ""
    shape: str = ""
    capturing: bool = False
    building: bool = False  # in the background

    def __str__(self) -> str:
        return f"{'the capture of ' * self.capturing}{self.stage}{self.step}"


class _Death(Exception):
    def __init__(
        self, what: str, cause: Cause | None = None, trace: str = "", out_of_memory: bool = False, planned: bool = False
    ) -> None:
        self.what, self.cause, self.trace = what, cause, trace
        self.out_of_memory, self.planned = out_of_memory, planned


class SupervisedWorker:
    """Calls block, and come from one thread at a time. `cancel`, `report` and `close` may come from any."""

    def __init__(
        self,
        options: ModelOptions,
        supervision: Supervision,
        report_folder: Path | None = None,
        variables: dict[str, str] | None = None,
    ) -> None:
        self.device = options.device
        self.phase = "import"  # of a start, if it is in one
        self._options, self._supervision, self._report_folder = options, supervision, report_folder
        self._variables = dict(variables or {}) | (debug_variables(options.device) if supervision.debug else {})
        self._switches: dict[str, str] = {}  # the vendor's debug switches, for the call that is being tried again
        self._process: WorkerProcess | None = None
        self._lifecycle, self._closed, self._numbers = threading.Lock(), False, itertools.count()
        self._number, self._info, self._place = -1, None, _Place()
        self._plan, self._banned = MemoryPlan(), set[tuple[str, str]]()
        self._rungs: dict[str, tuple[str, str]] = {}  # per stage: its backend, and the one below
        self._strikes, self._last_strike = Counter[str](), 0
        self._latest: dict[str, Any] = {"format": 1, "device": options.device, "stages": [], "fallbacks": []}
        self._live_fallbacks: list[dict[str, str]] = []
        self._past_fallbacks: list[dict[str, str]] = []
        self._restarts: list[dict[str, Any]] = []
        self._owner, self._retry_at, self._retries = os.getpid(), math.inf, 0
        self._is_restarting = False
        self._batch = 1  # of the latest call, which the remedy for running out of memory depends on
        self.previews: dict[int, Image.Image] = {}  # of the running render
        self.warm_up: Sequence[Request] = ()  # each new process renders these first, so that it has their graphs

    @property
    def activity(self) -> str:
        """What a waiting user should be told: restarting, loading, capturing, building, or nothing."""
        if self._is_restarting or self._place.stage == "loading":
            return "restarting" if self._is_restarting else "loading"
        return "capturing" if self._place.capturing else "building" if self._place.building else ""

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> ModelInfo:
        """Load the model, if that isn't done yet."""
        self._supervise(None)
        assert self._info
        return self._info

    def render(self, request: Request, progress: Progress | None = None) -> list[Image.Image]:
        self.previews = {}
        self._lift_bans_if_due()
        return self._supervise("render", request, progress=progress)

    def find_fault(self, requests: Sequence[Request]) -> tuple[int, str] | None:
        """The place of the first request that can't be drawn, and why."""
        return self._supervise("find_fault", requests)

    def change_weights(self, method: str, *arguments: Any) -> Any:
        """Call `set_loras`, `load_weights` or `become`. A restarted worker gets the same weights."""
        value, self._info, options = self._supervise(method, *arguments)
        self._options = replace(options, loras=self.start().loras)
        return value

    def cancel(self) -> None:
        """Make the running `render` raise CancelledError at its next step."""
        self._follow_fork()
        if process := self._process:
            process.send(Call(self._number, CANCEL))

    def report(self) -> dict[str, Any]:
        """The live worker's report, with the fallbacks of those before it, and the restarts."""
        fallbacks = [*self._past_fallbacks, *self._live_fallbacks]
        return {**self._latest, "fallbacks": fallbacks, "restarts": list(self._restarts)}

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _stop(self) -> None:
        self._follow_fork()
        with self._lifecycle:
            if process := self._process:
                process.kill()
                self._process = None
                self._past_fallbacks, self._live_fallbacks = self._past_fallbacks + self._live_fallbacks, []

    def _lift_bans_if_due(self) -> None:
        """The cause may have passed. Each further try waits twice as long."""
        if time.monotonic() >= self._retry_at:
            log.info("trying again: %s", ", ".join(f"{stage} on {backend}" for stage, backend in sorted(self._banned)))
            self._banned, self._retry_at, self._retries = set(), math.inf, self._retries + 1
            self._strikes.clear()
            self._stop()

    def _follow_fork(self) -> None:
        """A forked child leaves its parent's worker alone, and starts its own."""
        if self._owner != os.getpid():
            self._owner, self._process, self._lifecycle = os.getpid(), None, threading.Lock()

    def _supervise(self, method: str | None, *arguments: Any, progress: Progress | None = None) -> Any:
        if self._switches and method:  # they make a device many times slower
            self._stop()
            self._switches = {}
        try:
            return self._call_until_done(method, arguments, progress)
        finally:
            self._place, self._is_restarting = _Place("waiting"), False

    def _call_until_done(self, method: str | None, arguments: tuple[Any, ...], progress: Progress | None) -> Any:
        restarts = 0
        while True:
            process, is_new = self._running()
            try:
                if is_new:
                    state = (self._options, self._banned, self._plan, restarts > 0, self._supervision.has_flags)
                    self._info = self._call(process, "load", state, None)
                    self._warm(process)
                    is_new = self._is_restarting = False
                return method and self._call(process, method, arguments, progress)
            except _Death as death:
                self._stop()
                if self._closed:
                    raise CancelledError("the worker was closed") from None
                self._is_restarting = True
                restarts += not death.out_of_memory
                self._prepare_restart(death, process.output, restarts)
            except BaseException as error:
                if is_new or not isinstance(error, Exception):  # Ctrl-C can't wait for the next step
                    self._stop()
                raise

    def _warm(self, process: WorkerProcess) -> None:
        if self._switches:  # a process with debug switches serves only one call, so its graphs would be wasted
            return
        for request in self.warm_up:
            try:
                self._call(process, "render", (request,), None)
            except SdgraphError as error:  # the waiting call may well work without this shape
                log.warning("can't warm a shape again after the restart: %s", error)
        self.previews = {}

    def _running(self) -> tuple[WorkerProcess, bool]:
        self._follow_fork()
        with self._lifecycle:
            if self._closed:
                raise CancelledError("the worker was closed")
            is_new = self._process is None
            self._process = self._process or WorkerProcess(self._switches | self._variables, self._supervision.debug)
            return self._process, is_new

    def _call(self, process: WorkerProcess, method: str, arguments: tuple[Any, ...], progress: Progress | None) -> Any:
        self._number, self._place = next(self._numbers), _Place("waiting" if method == "render" else "loading")
        self._batch = max(arguments[0].batch_size, len(arguments[0].items)) if method == "render" else 1
        process.send(Call(self._number, method, arguments))
        while True:
            is_slow = self._place.capturing or self._place.stage == "loading"
            limit = self._supervision.capture_timeout if is_slow else self._supervision.step_timeout
            try:
                received = process.receive(limit)
            except queue.Empty:
                process.dump_stack()
                flag = "--capture_timeout" if is_slow else "--step_timeout"
                device = self._latest["device"].partition(":")[0]
                cause = cause_of("worker_frozen" if device in (HOST, "auto", "lazy") else "device_hang", device)
                raise _Death(f"hung: it was silent for {limit:g} s ({self._worded(flag)})", cause) from None
            if received is None:
                what, kind = process.ending()
                raise _Death(what, cause_of(kind) if kind else None, "", kind == "out_of_memory")
            number, message = received
            if isinstance(message, events.Event):
                self._follow(message)
            elif message.report:
                self._latest, self._live_fallbacks = message.report, message.report["fallbacks"]
            if number != self._number:  # its caller has gone
                continue
            if isinstance(message, Done):
                return message.value
            if isinstance(message, Failed):
                raise self._as_exception(message, process.output)
            try:
                events.following_steps(progress)(message)
            except Exception:
                self.cancel()
                raise

    def _follow(self, event: events.Event) -> None:
        place = self._place
        match event:
            case events.StageEntered(stage):
                self._place = _Place(stage)
            case events.PhaseEntered(phase):
                self.phase = phase
            case events.StepsDone(done, total):
                place.step = f", step {min(done + 1, total)} of {total}"
            case events.Previewed(pictures):
                self.previews = pictures
            case events.CaptureStarted(stage, shape, backend, below):
                place.capturing, place.stage, place.shape = True, stage, shape
                self._rungs[stage] = (backend, below)
                log.debug("capturing %s [%s] on %s", stage, shape, backend)
            case events.BuildingInBackground():
                place.building = True
            case events.CaptureEnded():
                place.capturing = False
            case events.FellBack(entry):
                self._live_fallbacks = [*self._live_fallbacks, entry]
            case events.PlanChanged(plan):
                self._plan = plan
            case events.DeviceOpened(device):
                self._latest = {**self._latest, "device": device}

    def _as_exception(self, failed: Failed, output: str) -> Exception:
        if failed.outcome == "cancelled":
            return CancelledError("cancelled")
        if failed.outcome == "input":
            return InputError(failed.message)
        if failed.outcome in ("restart", "lost"):
            self._variables |= failed.variables
            if planned := failed.outcome == "restart":  # the new process has other rungs
                self._rungs.clear()
                self._options = replace(self._options, backend=EAGER if self._options.backend == EAGER else "auto")
            return _Death(f"lost its device ({failed.message})", failed.cause, failed.traceback, planned=planned)
        saved = self._save(failed.message, failed.traceback, failed.cause, output)
        if failed.outcome == "strict":
            return CaptureError(f"{failed.message}{saved}")
        return SdgraphError(self._explained(f"{self._place} failed: {failed.message}", failed.cause) + saved)

    def _prepare_restart(self, death: _Death, output: str, restarts: int) -> None:
        place, device = self._place, self._latest["device"].partition(":")[0]
        error = f"the worker {death.what}, in {place}"
        phase = "load" if place.stage == "loading" else "capture" if place.capturing else "replay"
        cause = death.cause or diagnose_error(f"{output[-4000:]}\n{error}", phase=phase, device=device)
        saved = self._save(error, death.trace, cause, output)
        remedy = self._plan.next(place.stage, self._batch, device == HOST) if death.out_of_memory else None
        if restarts > MOST_RESTARTS or (death.out_of_memory and remedy is None):
            raise SdgraphError(
                self._explained(f"{error}; giving up after {len(self._restarts)} restarts", cause) + saved
            )
        if self._number - self._last_strike > _CALLS_THAT_CLEAR_A_STRIKE:
            self._strikes.clear()
        self._last_strike = self._number
        self._strikes[place.stage] += not death.out_of_memory
        if remedy:
            self._note(fallback_entry(place.stage, place.shape, "this memory plan", remedy[1], error, cause), saved)
            self._plan = remedy[0]
        elif place.stage in self._rungs and (place.capturing or self._strikes[place.stage] > 1):
            backend, below = self._rungs.pop(place.stage)
            self._note(fallback_entry(place.stage, place.shape, backend, below, error, cause), saved)
            self._banned.add((place.stage, backend))
            self._retry_at = time.monotonic() + self._supervision.retry_after * 2**self._retries
        else:
            log.warning("%s%s", self._explained(f"{error}; restarting it", cause), saved)
        self._restarts = [*self._restarts[-999:], {"stage": place.stage, "kind": cause.kind, "error": error}]
        is_unexplained = not (death.out_of_memory or death.planned or self._supervision.debug)
        self._switches = debug_variables(device) if is_unexplained else {}

    def _note(self, entry: dict[str, str], saved: str) -> None:
        entry = entry | {part: self._worded(entry[part]) for part in ("cause", "fix")}
        if self._options.strict:
            raise CaptureError(self._worded(describe_fallback(entry, strict=True)) + saved)
        self._past_fallbacks.append(entry)
        log.warning("%s%s", describe_fallback(entry), saved)

    def _save(self, error: str, trace: str, cause: Cause, output: str) -> str:
        device = self._latest["device"]
        path = write_failure_report(
            self._report_folder,
            error=error,
            traceback=trace or output,  # a crash's or a hang's stack is in the output
            cause=cause,
            device=device,
            stage=str(self._place),
            shapes=self._place.shape or "; ".join(f"{s['stage']} {s['shape']}" for s in self._latest["stages"]) or None,
            command=sys.argv,
            log_tail=f"{output if trace else ''}\n{vendor_log_tail(device)}".strip(),
        )
        return f"\n  report: {path}" if path else ""

    def _worded(self, advice: str) -> str:
        return advice if self._supervision.has_flags else for_library(advice)

    def _explained(self, text: str, cause: Cause) -> str:
        advice = self._worded(f"\n  cause: {cause.cause}\n  fix:   {cause.fix}")
        return text if cause.kind == "unknown" else text + advice
