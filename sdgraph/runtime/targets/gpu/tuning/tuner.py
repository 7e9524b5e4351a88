"""Times the candidates for each operation of a graph within a budget, and keeps the timings in the disk cache."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from sdgraph.diagnosis.matcher import is_out_of_memory, needs_new_process
from sdgraph.host.disk_cache import DiskCache, digest
from sdgraph.reporting.report import summarise
from sdgraph.runtime import background
from sdgraph.runtime.device import Device
from sdgraph.runtime.passes.nodes import info
from sdgraph.runtime.targets.gpu.device import GpuDevice
from sdgraph.runtime.targets.gpu.kernels.operators import allows_tf32
from sdgraph.runtime.trace.tracer import tensors_in

TORCH = "torch"
_PERIOD = 65521  # a prime, so that no two rows are alike
# Filler matrix products keep the card busy while the host queues the timed work. Each pair is a size and a count.
_FILLERS = ((256, 1), (1024, 1), (2048, 1), (4096, 1), (4096, 8))
_LONG_ENOUGH, _MOST_REPEATS, _ROUNDS = 1e-3, 8, 2
log = logging.getLogger("sdgraph")

BUDGET_SECONDS = 10.0  # Triton's builds and the waits for other calls are not counted
_MUST_TAKE_UNDER = 0.97  # of torch's time; less of a gain may be noise
_EPSILONS_APART = 4

Times = dict[str, float | None]  # None for a candidate that doesn't suit the shape


class Operand(NamedTuple):
    """Describes a tensor argument, so that one with random values can be made for the timing."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]  # of the axes in memory, outermost first

    def made_on(self, device: Device, seed: int) -> Tensor:
        count = math.prod(self.shape)
        values = device.upload(_noise(seed)[:count].to(self.dtype)).repeat(-(-count // _PERIOD))[:count]
        stored = values.view([self.shape[axis] for axis in self.order])
        return stored.permute([self.order.index(axis) for axis in range(len(self.order))])


@functools.cache
def _noise(seed: int) -> Tensor:
    return torch.randn(_PERIOD, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def operand(node: fx.Node | None, is_channels_last: bool = False) -> Operand | None:
    if node is None:
        return None
    shape, dtype = info(node)
    return Operand(shape, dtype, (0, *range(2, len(shape)), 1) if is_channels_last else tuple(range(len(shape))))


class Candidate(NamedTuple):
    run: Callable[..., Any]
    is_triton: bool = False
    suits: Callable[..., bool] = lambda *arguments: True


class Problem(NamedTuple):
    """One operation at one shape, with the candidate implementations that are timed for it."""

    operation: str
    arguments: tuple[Any, ...]  # operands and plain values
    candidates: dict[str, Candidate]  # one is named TORCH

    @property
    def key(self) -> str:
        return repr((self.operation, [tuple(part) if isinstance(part, Operand) else part for part in self.arguments]))

    @property
    def shapes(self) -> str:
        return ", ".join("x".join(map(str, part.shape)) for part in self.arguments if isinstance(part, Operand))

    def arguments_on(self, device: Device) -> list[Any]:
        parts = enumerate(self.arguments)
        return [part.made_on(device, index) if isinstance(part, Operand) else part for index, part in parts]


class BlockingLaunchError(Exception):
    """The host can't get ahead of the card, as when launches block."""


class Stopwatch:
    """Times work as a replay would run it: on the card, without Python between its kernels."""

    def __init__(self, device: GpuDevice) -> None:
        self._device, self._level = device, 0
        self.waited = 0.0  # the seconds that it has spent waiting for the device's lock

    def seconds(self, work: Callable[[], object]) -> float:
        asked = time.perf_counter()
        with self._device.lock:  # a background capture must not time other calls' work
            self.waited += time.perf_counter() - asked
            once = self._time(work, 1)
            repeats = max(1, min(_MOST_REPEATS, int(_LONG_ENOUGH / max(once, 1e-9))))
            return min(self._time(work, repeats) for _ in range(_ROUNDS))

    def _time(self, work: Callable[[], object], repeats: int) -> float:
        api = self._device.api
        for level in range(self._level, len(_FILLERS)):
            side, products = _FILLERS[level]
            filler = torch.ones(side, side, dtype=torch.float32, device=self._device.torch_device)
            start, end = api.Event(enable_timing=True), api.Event(enable_timing=True)
            for _ in range(products):
                torch.mm(filler, filler)
            start.record()
            for _ in range(repeats):
                work()
            end.record()
            was_ahead = not start.query()
            end.synchronize()
            if was_ahead:
                self._level = min(level, len(_FILLERS) - 2)  # the longest filler is only for a stall of the host
                return start.elapsed_time(end) / 1e3 / repeats
        raise BlockingLaunchError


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
    def __init__(self, device: GpuDevice) -> None:
        self._device, self._stopwatch, self._disk = device, Stopwatch(device), DiskCache()
        self._triton = triton_version()
        self._key = digest(device.description, self._triton, _settings())
        self._known: dict[str, Times] = self._stored()
        self._fresh: set[str] = set()  # the keys of the problems that this tuner has timed
        self._has_run: set[tuple[str, str]] = set()
        self._seconds_left = BUDGET_SECONDS
        self._choices: dict[str, dict[str, Any]] = {}
        self._failures: dict[str, str] = {}

    def winner(self, problem: Problem) -> Callable[..., Any] | None:
        """The candidate to put into the graph, or None to leave it as it is."""
        if len(self._usable_candidates(problem)) == 1:
            return None
        times = self.times(problem)
        to_beat = times.get(TORCH, 0) * _MUST_TAKE_UNDER
        faster = (name for name in sorted(times, key=times.__getitem__) if times[name] < to_beat)
        name = next((name for name in faster if self._still_works(problem, name)), TORCH)
        line = self._choices.setdefault(problem.key, {"operation": problem.operation, "shape": problem.shapes})
        line |= {"uses": line.get("uses", 0) + 1, "winner": name}
        line["microseconds"] = {candidate: round(seconds * 1e6, 1) for candidate, seconds in times.items()}
        return None if name == TORCH else problem.candidates[name].run

    def times(self, problem: Problem) -> dict[str, float]:
        """The seconds of each candidate that works, as far as they are known."""
        known = self._known.setdefault(problem.key, {})
        if self._seconds_left > 0 and any(name not in known for name in self._usable_candidates(problem)):
            self._attempt(problem, TORCH, lambda: self._measure(problem, known))
        return {name: seconds for name in self._usable_candidates(problem) if (seconds := known.get(name)) is not None}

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

    def _usable_candidates(self, problem: Problem) -> list[str]:
        others = (n for n, one in problem.candidates.items() if n != TORCH and (self._triton or not one.is_triton))
        return [TORCH, *(name for name in others if _label(problem, name) not in self._failures)]

    def _measure(self, problem: Problem, known: Times) -> None:
        started, waited = time.perf_counter(), self._stopwatch.waited
        try:
            arguments = problem.arguments_on(self._device)
            expected = problem.candidates[TORCH].run(*arguments)
            for name in self._usable_candidates(problem):
                if name not in known:
                    work = functools.partial(self._time_candidate, problem, name, arguments, expected)
                    self._attempt(problem, name, work)
        finally:
            self._seconds_left -= time.perf_counter() - started - (self._stopwatch.waited - waited)

    def _time_candidate(self, problem: Problem, name: str, arguments: list[Any], expected: Any) -> None:
        candidate, seconds = problem.candidates[name], None
        if candidate.suits(*arguments):
            if name != TORCH:
                self._require_close(self._first_run(problem, name, arguments), expected)
            seconds = self._stopwatch.seconds(lambda: candidate.run(*arguments))
        self._known[problem.key][name] = seconds
        self._fresh.add(problem.key)

    def _first_run(self, problem: Problem, name: str, arguments: list[Any]) -> Any:
        candidate, started = problem.candidates[name], time.perf_counter()
        try:
            result = candidate.run(*arguments)
        finally:
            self._seconds_left += (time.perf_counter() - started) * candidate.is_triton
        self._has_run.add((problem.key, name))
        return result

    def _still_works(self, problem: Problem, name: str) -> bool:
        """A winner from the cache may no longer build, as when the cache was shipped without a C compiler."""
        candidate = problem.candidates[name]
        if candidate.is_triton and (problem.key, name) not in self._has_run:
            if not self._attempt(problem, name, lambda: candidate.run(*problem.arguments_on(self._device))):
                return False
            self._has_run.add((problem.key, name))
        return True

    def _require_close(self, actual: Any, expected: Any) -> None:
        for got, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
            limit = _EPSILONS_APART * max(torch.finfo(wanted.dtype).eps, torch.finfo(torch.float16).eps)  # or TF32's
            if not (error := float(_length(got - wanted) / _length(wanted).clamp(min=1e-30))) <= limit:
                raise ArithmeticError(f"it differs from torch by {error:.2g}")

    def _attempt(self, problem: Problem, name: str, work: Callable[[], object]) -> bool:
        """Do the work, and return whether it succeeded. Only a lost device makes the capture fail."""
        background.stop_if_abandoned()
        try:
            work()
        except BlockingLaunchError:
            self._seconds_left = min(self._seconds_left, 0)
            self._failures["timing"] = "launches block, so nothing can be timed"
        except Exception as error:
            if needs_new_process(error):
                raise
            if not is_out_of_memory(error) and (label := _label(problem, name)) not in self._failures:
                self._failures[label] = summarise(error)
                log.warning("%s failed at %s, so torch's is used: %s", label, problem.shapes, summarise(error))
        else:
            return True
        return False


def _label(problem: Problem, name: str) -> str:
    return f"{problem.operation} ({name})"


def _length(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.float32)


def _settings() -> tuple[object, ...]:
    """The global settings that change which kernels torch runs."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return *attention, cudnn.enabled, cudnn.benchmark, cudnn.deterministic, allows_tf32()
