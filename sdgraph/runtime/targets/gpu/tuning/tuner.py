"""Decides contests for one capture: from the disk cache, or by timing them within a budget."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sdgraph.diagnosis.matcher import is_out_of_memory, needs_new_process
from sdgraph.host.disk_cache import DiskCache, digest
from sdgraph.reporting.report import summarise
from sdgraph.runtime.core import aside
from sdgraph.runtime.graph.tracer import tensors_in
from sdgraph.runtime.targets.gpu.device import Gpu
from sdgraph.runtime.targets.gpu.kernels.operators import allows_tf32

from .contest import TORCH, Contest
from .stopwatch import NoHeadStartError, Stopwatch

log = logging.getLogger("sdgraph")

BUDGET_SECONDS = 10.0  # Triton's builds are not counted
_MUST_TAKE_UNDER = 0.97  # of torch's time; less of a gain may be noise
_EPSILONS_APART = 4

Times = dict[str, float | None]  # None for a way that doesn't suit the shape


def triton_version() -> str | None:
    """Vendors ship it under several names, so the import is what counts."""
    if importlib.util.find_spec("triton") is None:
        return None
    try:
        return str(importlib.import_module("triton").__version__)
    except Exception as error:
        log.warning("Triton can't be imported, so torch's kernels are used: %s", summarise(error))
        return None


class Tuner:
    def __init__(self, device: Gpu) -> None:
        self._device, self._stopwatch, self._disk = device, Stopwatch(device), DiskCache()
        self._triton = triton_version()
        self._key = digest(device.description, self._triton, _settings())
        self._known: dict[str, Times] = self._stored()
        self._fresh: set[str] = set()  # the keys of those that were timed here
        self._has_run: set[tuple[str, str]] = set()
        self._seconds_left = BUDGET_SECONDS
        self._choices: dict[str, dict[str, Any]] = {}
        self._failures: dict[str, str] = {}

    def winner(self, contest: Contest) -> Callable[..., Any] | None:
        """The way to put into the graph, or None to leave it as it is."""
        if len(self._entrants(contest)) == 1:
            return None
        times = self.times(contest)
        to_beat = times.get(TORCH, 0) * _MUST_TAKE_UNDER
        faster = (name for name in sorted(times, key=times.__getitem__) if times[name] < to_beat)
        name = next((name for name in faster if self._still_works(contest, name)), TORCH)
        line = self._choices.setdefault(contest.key, {"operation": contest.operation, "shape": contest.shapes})
        line |= {"uses": line.get("uses", 0) + 1, "winner": name}
        line["microseconds"] = {way: round(seconds * 1e6, 1) for way, seconds in times.items()}
        return None if name == TORCH else contest.ways[name].run

    def times(self, contest: Contest) -> dict[str, float]:
        """The seconds of each way that works, as far as they are known."""
        known = self._known.setdefault(contest.key, {})
        if self._seconds_left > 0 and any(name not in known for name in self._entrants(contest)):
            self._attempt(contest, TORCH, lambda: self._measure(contest, known))
        return {name: seconds for name in self._entrants(contest) if (seconds := known.get(name)) is not None}

    def finish(self) -> dict[str, Any]:
        """Store what was timed, and return the report's entry."""
        if self._fresh:
            times = self._stored() | {key: self._known[key] for key in self._fresh}
            self._disk.write_json("timings", self._key, times, f"kernel timings on {self._device.description}")
        return {
            "triton": self._triton,
            "seconds": round(BUDGET_SECONDS - self._seconds_left, 2),
            "choices": list(self._choices.values()),
            "failures": self._failures,
        }

    def _stored(self) -> dict[str, Times]:
        return self._disk.read_json("timings", self._key, dict) or {}

    def _entrants(self, contest: Contest) -> list[str]:
        others = (name for name, way in contest.ways.items() if name != TORCH and (self._triton or not way.is_triton))
        return [TORCH, *(name for name in others if _label(contest, name) not in self._failures)]

    def _measure(self, contest: Contest, known: Times) -> None:
        started = time.perf_counter()
        try:
            arguments = contest.arguments_on(self._device)
            expected = contest.ways[TORCH].run(*arguments)
            for name in self._entrants(contest):
                if name not in known:
                    self._attempt(contest, name, functools.partial(self._enter, contest, name, arguments, expected))
        finally:
            self._seconds_left -= time.perf_counter() - started

    def _enter(self, contest: Contest, name: str, arguments: list[Any], expected: Any) -> None:
        way, seconds = contest.ways[name], None
        if way.suits(*arguments):
            if name != TORCH:
                self._require_close(self._first_run(contest, name, arguments), expected)
            seconds = self._stopwatch.seconds(lambda: way.run(*arguments))
        self._known[contest.key][name] = seconds
        self._fresh.add(contest.key)

    def _first_run(self, contest: Contest, name: str, arguments: list[Any]) -> Any:
        way, started = contest.ways[name], time.perf_counter()
        try:
            result = way.run(*arguments)
        finally:
            self._seconds_left += (time.perf_counter() - started) * way.is_triton
        self._has_run.add((contest.key, name))
        return result

    def _still_works(self, contest: Contest, name: str) -> bool:
        """A winner from the cache may no longer build, as when the cache was shipped without a C compiler."""
        way = contest.ways[name]
        if way.is_triton and (contest.key, name) not in self._has_run:
            if not self._attempt(contest, name, lambda: way.run(*contest.arguments_on(self._device))):
                return False
            self._has_run.add((contest.key, name))
        return True

    def _require_close(self, actual: Any, expected: Any) -> None:
        for got, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
            limit = _EPSILONS_APART * max(torch.finfo(wanted.dtype).eps, torch.finfo(torch.float16).eps)  # or TF32's
            if not (error := float(_length(got - wanted) / _length(wanted).clamp(min=1e-30))) <= limit:
                raise ArithmeticError(f"it differs from torch by {error:.2g}")

    def _attempt(self, contest: Contest, name: str, work: Callable[[], object]) -> bool:
        """Only a lost device is worth failing the capture for."""
        aside.stop_if_abandoned()
        try:
            work()
        except NoHeadStartError:
            self._seconds_left = min(self._seconds_left, 0)
            self._failures["timing"] = "launches block, so nothing can be timed"
        except Exception as error:
            if needs_new_process(error):
                raise
            if not is_out_of_memory(error) and (label := _label(contest, name)) not in self._failures:
                self._failures[label] = summarise(error)
                log.warning("%s failed at %s, so torch's is used: %s", label, contest.shapes, summarise(error))
        else:
            return True
        return False


def _label(contest: Contest, name: str) -> str:
    return f"{contest.operation} ({name})"


def _length(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.float32)


def _settings() -> tuple[object, ...]:
    """Those that change what torch would run."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return *attention, cudnn.enabled, cudnn.benchmark, cudnn.deterministic, allows_tf32()
