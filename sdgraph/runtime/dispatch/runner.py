"""GraphRunner: captures a module or function once per input signature, and replays it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sdgraph._errors import InputError
from sdgraph.diagnosis.matcher import diagnose_error
from sdgraph.host.disk_cache import DiskCache
from sdgraph.reporting.report import fallback_entry, summarise
from sdgraph.runtime.targets import platforms
from sdgraph.runtime.targets.backend_names import EAGER, HOST, check_installed, check_name
from sdgraph.runtime.targets.selection import open_device

if TYPE_CHECKING:
    import torch

    from sdgraph.runtime.core.device import Device
    from sdgraph.runtime.core.source import Probes
    from sdgraph.runtime.weights.packed import Budget

    from .wrapped import Wrapped


class GraphRunner:
    """Wraps modules and functions so that their calls replay captured graphs.

    `backend` is the top rung of the device's ladder. With `strict`, a fallback raises CaptureError.
    At most `max_graphs` programs are kept; the one unused for longest goes first.
    """

    def __init__(self, device: Any = "auto", backend: str = "auto", strict: bool = False, max_graphs: int = 32) -> None:
        check_name(backend)
        if max_graphs < 1:
            raise InputError("max_graphs must be at least 1")
        platforms.prepare(str(device), use_graph=backend != EAGER, backend=backend)
        # Only now may torch be imported.
        from .cache import Slots
        from .ladder import Ladder

        self._backend, self._cache = backend, DiskCache()
        self._slots = Slots(max_graphs)
        self._ladder = Ladder(strict, self._slots.close_all)
        self._budgets: dict[str, Budget] = {}
        self._banned: set[tuple[str, str]] = set()  # (stage, backend) pairs that killed an earlier worker
        self._device = self._open(str(device))
        self._device.ladder(self._backend)
        check_installed(self._backend)

    @property
    def device(self) -> torch.device:
        """Where the wrapped modules belong."""
        return self._device.home

    def wrap(self, module_or_function: Callable[..., Any], name: str | None = None) -> Wrapped:
        """Return a callable with the same arguments and result. Calls that need gradients run eagerly."""
        if not callable(module_or_function):
            raise InputError(f"wrap takes a module or a function, not a {type(module_or_function).__name__}")
        name = name or getattr(module_or_function, "__name__", type(module_or_function).__name__)
        return self._wrap(module_or_function, str(name))

    def refresh(self) -> None:
        """Read the weights again. Needed only after an edit through `.data` that `wrap` can't see."""
        with self._device.lock:
            self._slots.mark_stale()

    def report(self) -> dict[str, Any]:
        """Return the device, one entry per stage and input shape, and every fallback, as JSON data."""
        return {
            "format": 1,
            "device": self._device.name,
            "stages": [record.as_json() for record in self._slots.records()],
            "fallbacks": [dict(entry) for entry in self._ladder.fallbacks],
            "packed_bytes": sum(budget.spent for budget in list(self._budgets.values())),
        }

    def _wrap(
        self,
        target: Callable[..., Any],
        name: str,
        *,
        held: int = 0,
        pack: bool = True,
        probes: Probes | None = None,
        device: Device | None = None,
    ) -> Wrapped:
        from sdgraph.runtime.core.source import Source
        from sdgraph.runtime.weights.packed import Budget

        from .wrapped import Wrapped

        device = device or self._device
        budget = self._budgets.setdefault(device.name, Budget(device))
        source = Source(target, name, device, budget, held, pack, probes)
        return Wrapped(source, lambda: self._rungs(source.name, source.device), self._slots, self._ladder, self._cache)

    def _rungs(self, stage: str, device: Device) -> list[str]:
        is_general = device.kind == self._device.kind or self._backend == EAGER
        rungs = device.ladder(self._backend if is_general else "auto")
        return [rung for rung in rungs[:-1] if (stage, rung) not in self._banned] + rungs[-1:]

    def _open(self, name: str) -> Device:
        """Open a device and try a tiny computation on it; move to the CPU if it can't compute at all."""
        platforms.prepare(name, use_graph=self._backend != EAGER, backend=self._backend)
        device = open_device(name)
        try:
            device.probe()
        except Exception as error:
            if HOST not in device.rungs and name != "auto":
                raise
            cause = diagnose_error(error, phase="capture", device=device.kind)
            self._ladder.note(fallback_entry("device probe", "", device.name, HOST, summarise(error), cause), error)
            if self._backend != EAGER and (self._backend == device.kind or self._backend in device.rungs):
                self._backend = "auto"
            return open_device("cpu")
        return device

    def _release(self) -> None:
        """Drop every program and packed weight, and pack no more."""
        with self._device.lock:
            self._slots.close_all()
            for budget in self._budgets.values():
                budget.limit = 0
