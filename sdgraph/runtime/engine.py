"""What all the wrapped modules of one GraphRunner share: its settings, devices, weight stores, programs and report."""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sdgraph.diagnosis.matcher import diagnose_error
from sdgraph.host.disk_cache import DiskCache
from sdgraph.reporting.events import Events
from sdgraph.reporting.faults import budget_seconds
from sdgraph.reporting.phases import Phases
from sdgraph.reporting.report import StageRecord, fallback_entry, summarise

from .cache import ProgramCache
from .device import Device
from .fallback import FallbackHandler
from .known_faults import KnownFaults
from .policy import EAGER, HOST, CaptureConfig
from .specialization import Backend
from .targets import platforms, selection
from .weights.store import PrepackBudget, WeightStore

_MOST_RECORDS = 1000


class Engine:
    def __init__(self, device: str, backend: str, config: CaptureConfig, max_graphs: int, precision: str) -> None:
        self.config = self.block_config = config
        self._backend_name, self._precision = backend, precision
        self.events, self.disk, self.programs = Events(), DiskCache(), ProgramCache(max_graphs)
        self.phases = Phases(self.events)
        self.fallbacks = FallbackHandler(config.strict, self.events, free_memory=self.programs.close_all)
        self.records: deque[StageRecord] = deque(maxlen=_MOST_RECORDS)
        self.banned: set[tuple[str, str]] = set()  # pairs of a stage's name and a backend that it may not use
        self.arithmetics_used: set[tuple[str, str]] = set()  # each stage that has run, and its arithmetic or "eager"
        self.dispatchers: weakref.WeakSet[Any] = weakref.WeakSet()  # those of stages and of blocks
        self._keeps_backends = False
        self._backends: dict[tuple[str, str], Backend] = {}
        self._known_faults: dict[tuple[str, str], KnownFaults] = {}
        self.bisection_budget, self.bisection_seconds = budget_seconds(), 0.0  # the second is what has been spent
        self._stores: dict[str, WeightStore] = {}
        self.prepack_limit: int | None = None
        self.device = self.open(device)
        selection.fallback_chain(self.device, self._backend_name)  # raises if the backend doesn't run on the device
        selection.check_installed(self._backend_name, self.device)

    def configure(self, **changes: Any) -> None:
        self.config = self.block_config = replace(self.config, **changes)
        if self._keeps_backends and self.config.mode == "background":
            # The blocks' programs would become ready one by one, and each mix of them rounds in its own way.
            self.block_config = replace(self.config, mode="blocking")

    def open(self, name: str) -> Device:
        """Open a device and try a tiny computation on it. If it can't compute at all, fall back to the CPU."""
        platforms.prepare(name, use_graph=self._backend_name != EAGER, backend=self._backend_name)
        device = selection.open_device(name)
        try:
            device.probe()
        except Exception as error:
            if HOST not in device.backends and name != "auto":
                raise
            cause = diagnose_error(error, phase="capture", device=device.kind)
            self.fallbacks.note(fallback_entry("device probe", "", device.name, HOST, summarise(error), cause), error)
            if self._backend_name != EAGER and self._backend_name in (device.kind, *device.backends):
                self._backend_name = "auto"
            device = selection.open_device(HOST)
        device.precision = self._precision
        return device

    def fallback_chain(self, stage: str, device: Device) -> list[str]:
        """The backends that a stage tries on a device, fastest first."""
        is_for_device = device.kind == self.device.kind or self._backend_name == EAGER
        *faster, last = selection.fallback_chain(device, self._backend_name if is_for_device else "auto")
        return [*(backend for backend in faster if (stage, backend) not in self.banned), last]

    def backend(self, name: str, device: Device) -> Backend:
        if (device.name, name) not in self._backends:
            self._backends[device.name, name] = selection.make_backend(name, device)
        return self._backends[device.name, name]

    def known_faults(self, backend: str, device: Device) -> KnownFaults:
        if (device.name, backend) not in self._known_faults:
            self._known_faults[device.name, backend] = KnownFaults(self.disk, device, backend)
        return self._known_faults[device.name, backend]

    def store_for(self, device: Device) -> WeightStore:
        if device.name not in self._stores:
            budget = PrepackBudget(device.memory, lambda: self.prepack_limit)
            lazy_type = None if device.placement.has_addresses else device.torch_device.type
            self._stores[device.name] = WeightStore(budget, device.refresh_constant, lazy_type)
        return self._stores[device.name]

    @contextlib.contextmanager
    def drawing_batch(self, waits_for_graphs: bool, keeps_backends: bool) -> Iterator[set[tuple[str, str]]]:
        """A pipeline draws each batch inside this. It yields `arithmetics_used`, which starts empty.

        With `keeps_backends`, a stage that has run eagerly goes on doing so, even if its program becomes ready.
        """
        mode, self.arithmetics_used, self._keeps_backends = self.config.mode, set(), keeps_backends
        self.configure(mode="blocking" if waits_for_graphs else mode)
        try:
            yield self.arithmetics_used
        finally:
            self._keeps_backends = False
            self.configure(mode=mode)

    def may_switch_backend(self, stage: str) -> bool:
        return not (self._keeps_backends and (stage, EAGER) in self.arithmetics_used)

    def refresh(self) -> None:
        with self.device.lock:
            for store in self._stores.values():
                store.assume_all_changed()

    def release(self) -> None:
        for dispatcher in list(self.dispatchers):
            dispatcher.release()

    def limit_prepacking(self, nbytes: int | None) -> None:
        """Keep no more than this of prepacked weights on any device. If more is kept now, every program is closed."""
        with self.device.lock:
            self.prepack_limit, self.programs.saves_memory = nbytes, nbytes is not None
            spent = max((store.budget.spent for store in self._stores.values()), default=0)
            if nbytes is not None and (not nbytes or spent > nbytes):
                self.programs.close_all()

    def report(self) -> dict[str, Any]:
        return {
            "format": 1,
            "device": self.device.name,
            "stages": [record.as_json() for record in list(self.records)],
            "fallbacks": [dict(entry) for entry in self.fallbacks.history],
            "start_seconds": dict(self.phases.seconds),
            "packed_bytes": sum(store.budget.spent for store in list(self._stores.values())),
        }
