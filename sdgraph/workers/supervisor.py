"""Keeps one worker process alive.

After a crash or a hang it restarts it, if need be with a safer backend or less memory.
"""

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
from sdgraph.reporting.faults import BisectionResult, Conclusion, Fault
from sdgraph.reporting.report import describe_fallback, fallback_entry
from sdgraph.runtime.policy import EAGER, HOST

from .bisection import SupervisedBisection
from .messages import CANCEL, Done, Failed, WorkerCall
from .process import WorkerProcess
from .supervision import Supervision
from .vendor_logs import debug_variables, vendor_log_tail

log = logging.getLogger("sdgraph")

# For one call; out-of-memory restarts don't count, since each uses up one of MemoryPlan's few remedies.
MOST_RESTARTS = 5
_FORGET_CRASHES_AFTER_CALLS = 100


class CancelledError(SdgraphError):
    pass


@dataclass
class _Position:
    """What the worker is doing, according to its latest events."""

    stage: str = "loading"
    step: str = ""
    shape: str = ""
    capturing: bool = False
    building: bool = False  # a background capture is under way

    def __str__(self) -> str:
        return f"{'the capture of ' * self.capturing}{self.stage}{self.step}"


class _WorkerLost(Exception):
    """The worker crashed, hung or lost its device. `planned` means that it asked to be restarted."""

    def __init__(
        self, what: str, cause: Cause | None = None, trace: str = "", out_of_memory: bool = False, planned: bool = False
    ) -> None:
        self.what, self.cause, self.trace = what, cause, trace
        self.out_of_memory, self.planned = out_of_memory, planned

    @property
    def may_be_of_an_operator(self) -> bool:
        return not (self.out_of_memory or self.planned or (self.cause and self.cause.kind == "killed_from_outside"))


def _has_workaround(bisection: BisectionResult | None) -> bool:
    return bisection is not None and bisection.conclusion is Conclusion.WORKED_AROUND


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
        self.phase = "import"  # the current phase of start-up, or ""
        self._options, self._supervision, self._report_folder = options, supervision, report_folder
        self._variables = dict(variables or {}) | (debug_variables(options.device) if supervision.debug else {})
        # The vendor's debug switches, set only while a failed call is retried.
        self._debug_variables: dict[str, str] = {}
        self._process: WorkerProcess | None = None
        self._lifecycle, self._closed, self._call_numbers = threading.Lock(), False, itertools.count()
        self._call_number, self._position = -1, _Position()
        self._info: ModelInfo | None = None
        self._plan, self._banned = MemoryPlan(), set[tuple[str, str]]()
        self._backends: dict[str, tuple[str, str]] = {}  # for each stage, its backend and the one to fall back to
        self._unfinished_build: events.BuildStarted | None = None
        self._bisection_seconds, self._faults = 0.0, set[Fault]()  # the time that was spent, and what it has found
        self._crashes, self._last_crash_call = Counter[str](), 0
        self._last_report: dict[str, Any] = {"format": 1, "device": options.device, "stages": [], "fallbacks": []}
        self._live_fallbacks: list[dict[str, str]] = []
        self._past_fallbacks: list[dict[str, str]] = []
        self._restarts: list[dict[str, Any]] = []
        self._owner_pid, self._retry_at, self._retries = os.getpid(), math.inf, 0
        self._is_restarting = self._is_warming = False
        self._batch_size = 1  # of the latest call, which the remedy for running out of memory depends on
        self.previews: dict[int, Image.Image] = {}  # the latest previews of the running render
        self.warm_up: Sequence[Request] = ()  # each new process renders these first, so that it has their graphs

    @property
    def activity(self) -> str:
        """What a waiting user should be told: restarting, loading, capturing, building, or nothing."""
        if self._is_restarting or self._position.stage == "loading":
            return "restarting" if self._is_restarting else "loading"
        return "capturing" if self._position.capturing else "building" if self._position.building else ""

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
        self._retry_banned_backends_if_due()
        return self._supervise("render", request, progress=progress)

    def find_fault(self, requests: Sequence[Request]) -> tuple[int, str] | None:
        """Return the index of the first request that the model can't draw, and the reason.

        Return None if all are valid.
        """
        return self._supervise("find_fault", requests)

    def change_weights(self, method: str, *arguments: Any) -> Any:
        """Call `set_loras`, `load_weights` or `switch_model`. A restarted worker gets the same weights."""
        value, self._info, options = self._supervise(method, *arguments)
        self._options = replace(options, loras=self.start().loras)
        return value

    def cancel(self) -> None:
        """Make the running `render` raise CancelledError at its next layer. A restart's warm-up isn't cancelled."""
        self._reset_after_fork()
        if (process := self._process) and not self._is_warming:
            process.send(WorkerCall(self._call_number, CANCEL))

    def report(self) -> dict[str, Any]:
        """The live worker's report, with the fallbacks of those before it, and the restarts."""
        fallbacks = [*self._past_fallbacks, *self._live_fallbacks]
        return {**self._last_report, "fallbacks": fallbacks, "restarts": list(self._restarts)}

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _stop(self) -> None:
        self._reset_after_fork()
        with self._lifecycle:
            if process := self._process:
                process.kill()
                self._process = None
                self._past_fallbacks, self._live_fallbacks = self._past_fallbacks + self._live_fallbacks, []

    def _retry_banned_backends_if_due(self) -> None:
        """Restart the worker with the backends that crashed it earlier, since the cause may have passed."""
        if time.monotonic() >= self._retry_at:
            log.info("trying again: %s", ", ".join(f"{stage} on {backend}" for stage, backend in sorted(self._banned)))
            self._banned, self._retry_at, self._retries = set(), math.inf, self._retries + 1
            self._crashes.clear()
            self._stop()

    def _reset_after_fork(self) -> None:
        """A forked child leaves its parent's worker alone, and starts its own."""
        if self._owner_pid != os.getpid():
            self._owner_pid, self._process, self._lifecycle = os.getpid(), None, threading.Lock()

    def _supervise(self, method: str | None, *arguments: Any, progress: Progress | None = None) -> Any:
        # Debug switches make a device many times slower, so replace the worker that has them.
        if self._debug_variables and method:
            self._stop()
            self._debug_variables = {}
        try:
            return self._call_until_done(method, arguments, progress)
        finally:
            self._position, self._is_restarting = _Position("waiting"), False

    def _call_until_done(self, method: str | None, arguments: tuple[Any, ...], progress: Progress | None) -> Any:
        restarts = 0
        while True:
            process, is_new = self._ensure_process()
            try:
                if is_new:
                    state = (self._options, self._banned, self._plan, restarts > 0, self._supervision.has_flags)
                    self._info = self._call(process, "load", state, None)
                    self._warm(process)
                    is_new = self._is_restarting = False
                return method and self._call(process, method, arguments, progress)
            except _WorkerLost as lost:
                self._stop()
                if self._closed:
                    raise CancelledError("the worker was closed") from None
                self._is_restarting = True
                bisection = self._bisect(lost)
                restarts += not (lost.out_of_memory or _has_workaround(bisection))
                self._prepare_restart(lost, process.output, restarts, bisection)
            except BaseException as error:
                if is_new or not isinstance(error, Exception):  # Ctrl-C can't wait for the next step
                    self._stop()
                raise

    def _bisect(self, lost: _WorkerLost) -> BisectionResult | None:
        """If the worker was lost in a build, find the operator at fault. The next worker reads it from the cache."""
        build, self._unfinished_build = self._unfinished_build, None
        seconds = self._supervision.bisection_seconds - self._bisection_seconds
        if build is None or not lost.may_be_of_an_operator or seconds <= 0:
            return None
        log.warning("the worker %s while %s built %s; bisecting that graph", lost.what, build.backend, build.stage)
        started, has_hung = time.monotonic(), lost.what.startswith("hung")
        bisection = SupervisedBisection(build, self._options, has_hung, self._supervision.capture_timeout, seconds)
        try:
            result = bisection.run(self._new_process_for_trials)
        finally:
            self._stop()
            self._bisection_seconds += time.monotonic() - started
        if result and _has_workaround(result):
            if self._faults.issuperset(result.faults):  # the worker didn't get them, as when the cache can't be written
                result.conclusion = Conclusion.NO_WORKAROUND
            self._faults.update(result.faults)
        return result

    def _new_process_for_trials(self) -> WorkerProcess:
        self._stop()
        return self._ensure_process()[0]

    def _warm(self, process: WorkerProcess) -> None:
        if self._debug_variables:  # a process with debug switches serves only one call, so its graphs would be wasted
            return
        for request in self.warm_up:
            self._is_warming = True
            try:
                self._call(process, "render", (request,), None)
            except SdgraphError as error:  # the waiting call may well work without this shape
                log.warning("can't warm a shape again after the restart: %s", error)
            finally:
                self._is_warming = False
        self.previews = {}

    def _ensure_process(self) -> tuple[WorkerProcess, bool]:
        self._reset_after_fork()
        with self._lifecycle:
            if self._closed:
                raise CancelledError("the worker was closed")
            is_new = self._process is None
            self._process = self._process or WorkerProcess(
                self._debug_variables | self._variables, self._supervision.debug
            )
            return self._process, is_new

    def _call(self, process: WorkerProcess, method: str, arguments: tuple[Any, ...], progress: Progress | None) -> Any:
        self._call_number, self._position = (
            next(self._call_numbers),
            _Position("waiting" if method == "render" else "loading"),
        )
        self._batch_size = max(arguments[0].batch_size, len(arguments[0].items)) if method == "render" else 1
        process.send(WorkerCall(self._call_number, method, arguments))
        while True:
            is_slow = self._position.capturing or self._position.stage == "loading"
            limit = self._supervision.capture_timeout if is_slow else self._supervision.step_timeout
            try:
                received = process.receive(limit)
            except queue.Empty:
                process.dump_stack()
                flag = "--capture_timeout" if is_slow else "--step_timeout"
                device = self._last_report["device"].partition(":")[0]
                cause = cause_of("worker_frozen" if device in (HOST, "auto", "lazy") else "device_hang", device)
                raise _WorkerLost(
                    f"hung: it was silent for {limit:g} s ({self._advice_for_user(flag)})", cause
                ) from None
            if received is None:
                what, kind = process.ending()
                raise _WorkerLost(what, cause_of(kind) if kind else None, "", kind == "out_of_memory")
            number, message = received
            if isinstance(message, events.Event):
                self._on_event(message)
            elif message.report:
                self._last_report, self._live_fallbacks = message.report, message.report["fallbacks"]
            if number != self._call_number:  # a late message of an earlier call, which was abandoned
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

    def _on_event(self, event: events.Event) -> None:
        position = self._position
        match event:
            case events.StageEntered(stage):
                self._position = _Position(stage)
            case events.PhaseEntered(phase):
                self.phase = phase
            case events.StepsDone(done, total):
                position.step = f", step {min(done + 1, total)} of {total}"
            case events.Previewed(pictures):
                self.previews = pictures
            case events.CaptureStarted(stage, shape, backend, next_backend):
                position.capturing, position.stage, position.shape = True, stage, shape
                self._backends[stage] = (backend, next_backend)
                log.debug("capturing %s [%s] on %s", stage, shape, backend)
            case events.BuildingInBackground():
                position.building = True
            case events.CaptureEnded():
                position.capturing = False
            case events.BuildStarted() | events.BuildEnded():
                self._unfinished_build = event if isinstance(event, events.BuildStarted) else None
            case events.FellBack(entry):
                self._live_fallbacks = [*self._live_fallbacks, entry]
            case events.PlanChanged(plan):
                self._plan = plan
            case events.DeviceOpened(device):
                self._last_report = {**self._last_report, "device": device}

    def _as_exception(self, failed: Failed, output: str) -> Exception:
        if failed.outcome == "cancelled":
            return CancelledError("cancelled")
        if failed.outcome == "input":
            return InputError(failed.message)
        if failed.outcome in ("restart", "lost"):
            self._variables |= failed.variables
            if planned := failed.outcome == "restart":  # the new process will have a different fallback chain
                self._backends.clear()
                self._options = replace(self._options, backend=EAGER if self._options.backend == EAGER else "auto")
            return _WorkerLost(f"lost its device ({failed.message})", failed.cause, failed.traceback, planned=planned)
        report_note = self._write_failure_report(failed.message, failed.traceback, failed.cause, output)
        if failed.outcome == "strict":
            return CaptureError(f"{failed.message}{report_note}")
        return SdgraphError(self._with_advice(f"{self._position} failed: {failed.message}", failed.cause) + report_note)

    def _prepare_restart(
        self, lost: _WorkerLost, output: str, restarts: int, bisection: BisectionResult | None
    ) -> None:
        position, device = self._position, self._last_report["device"].partition(":")[0]
        error = f"the worker {lost.what}, in {position}"
        phase = "load" if position.stage == "loading" else "capture" if position.capturing else "replay"
        cause = lost.cause or diagnose_error(f"{output[-4000:]}\n{error}", phase=phase, device=device)
        report_note = self._write_failure_report(error, lost.trace, cause, output)
        remedy = None
        if lost.out_of_memory and (info := self._info):  # no remedy helps a model that has never loaded
            remedy = info.capabilities.next_memory_plan(self._plan, position.stage, self._batch_size, device == HOST)
        if restarts > MOST_RESTARTS or (lost.out_of_memory and remedy is None):
            raise SdgraphError(
                self._with_advice(f"{error}; giving up after {len(self._restarts)} restarts", cause) + report_note
            )
        if self._call_number - self._last_crash_call > _FORGET_CRASHES_AFTER_CALLS:
            self._crashes.clear()
        self._last_crash_call = self._call_number
        self._crashes[position.stage] += not (lost.out_of_memory or _has_workaround(bisection))
        if remedy:
            self._record_fallback(
                fallback_entry(position.stage, position.shape, "this memory plan", remedy[1], error, cause), report_note
            )
            self._plan = remedy[0]
        elif _has_workaround(bisection):  # the next worker logs the fallback, or refuses it under --strict
            log.info("%s; restarting it with a workaround%s", error, report_note)
        elif position.stage in self._backends and (position.capturing or self._crashes[position.stage] > 1):
            backend, next_backend = self._backends.pop(position.stage)
            fallback = fallback_entry(position.stage, position.shape, backend, next_backend, error, cause)
            self._record_fallback(bisection.added_to(fallback) if bisection else fallback, report_note)
            self._banned.add((position.stage, backend))
            self._retry_at = time.monotonic() + self._supervision.retry_after * 2**self._retries
        else:
            log.warning("%s%s", self._with_advice(f"{error}; restarting it", cause), report_note)
        self._restarts = [*self._restarts[-999:], {"stage": position.stage, "kind": cause.kind, "error": error}]
        is_unexplained = not (
            lost.out_of_memory or lost.planned or self._supervision.debug or _has_workaround(bisection)
        )
        self._debug_variables = debug_variables(device) if is_unexplained else {}

    def _record_fallback(self, entry: dict[str, str], report_note: str) -> None:
        entry = entry | {part: self._advice_for_user(entry[part]) for part in ("cause", "fix")}
        if self._options.strict:
            raise CaptureError(self._advice_for_user(describe_fallback(entry, strict=True)) + report_note)
        self._past_fallbacks.append(entry)
        log.warning("%s%s", describe_fallback(entry), report_note)

    def _write_failure_report(self, error: str, trace: str, cause: Cause, output: str) -> str:
        device = self._last_report["device"]
        path = write_failure_report(
            self._report_folder,
            error=error,
            traceback=trace or output,  # a crash's or a hang's stack is in the output
            cause=cause,
            device=device,
            stage=str(self._position),
            shapes=self._position.shape
            or "; ".join(f"{s['stage']} {s['shape']}" for s in self._last_report["stages"])
            or None,
            command=sys.argv,
            log_tail=f"{output if trace else ''}\n{vendor_log_tail(device)}".strip(),
        )
        return f"\n  report: {path}" if path else ""

    def _advice_for_user(self, advice: str) -> str:
        return advice if self._supervision.has_flags else for_library(advice)

    def _with_advice(self, text: str, cause: Cause) -> str:
        advice = self._advice_for_user(f"\n  cause: {cause.cause}\n  fix:   {cause.fix}")
        return text if cause.kind == "unknown" else text + advice
