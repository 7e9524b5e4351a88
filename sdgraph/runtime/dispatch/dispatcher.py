"""The runner as the rest of sdgraph uses it: devices, stages, fallbacks, memory and events."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from sdgraph.diagnosis.matcher import diagnose_error
from sdgraph.host.disk_cache import DiskCache
from sdgraph.reporting.events import Events
from sdgraph.reporting.phases import Phases
from sdgraph.reporting.report import fallback_entry, summarise
from sdgraph.runtime.core.device import Device
from sdgraph.runtime.core.source import Probes, Source
from sdgraph.runtime.rungs import EAGER, HOST
from sdgraph.runtime.targets import platforms
from sdgraph.runtime.targets.selection import check_installed, ladder_of, open_device
from sdgraph.runtime.weights.ledger import Ledger
from sdgraph.runtime.weights.store import WeightStore

from .cache import ProgramCache
from .ladder import Ladder
from .patience import Policy
from .stage_runner import StageRunner


class Dispatcher:
    def __init__(self, device: str, backend: str, strict: bool, max_graphs: int, capture: str, precision: str) -> None:
        self._precision = precision
        self.policy = Policy(capture)
        self.events = Events()
        self.phases = Phases(self.events)
        self.programs = ProgramCache(max_graphs)
        self.ladder = Ladder(strict, self.events, make_room=self.programs.close_all)
        self.banned: set[tuple[str, str]] = set()  # stages, and backends that they may not use
        self._backend, self._disk = backend, DiskCache()
        self._stores: dict[str, WeightStore] = {}
        self._packed_limit: int | None = None
        self.device = self.open(device)
        ladder_of(self.device, self._backend)
        check_installed(self._backend, self.device)

    def open(self, name: str) -> Device:
        """Open a device and try a tiny computation on it; move to the CPU if it can't compute at all."""
        device = self._open(name)
        device.precision = self._precision
        return device

    def _open(self, name: str) -> Device:
        platforms.prepare(name, use_graph=self._backend != EAGER, backend=self._backend)
        device = open_device(name)
        try:
            device.probe()
        except Exception as error:
            if HOST not in device.rungs and name != "auto":
                raise
            cause = diagnose_error(error, phase="capture", device=device.kind)
            self.ladder.note(fallback_entry("device probe", "", device.name, HOST, summarise(error), cause), error)
            if self._backend != EAGER and (self._backend == device.kind or self._backend in device.rungs):
                self._backend = "auto"
            return open_device(HOST)
        return device

    def wrap(
        self,
        target: Callable[..., Any],
        name: str,
        *,
        held: int = 0,
        held_names: Collection[str] = (),
        pack: bool = True,
        probes: Probes | None = None,
        device: Device | None = None,
        is_private: bool = False,
    ) -> StageRunner:
        """See Source for the options."""
        place = device or self.device
        if place.name not in self._stores:
            ledger, lazy_type = Ledger(place.memory, lambda: self._packed_limit), place.torch_device.type
            self._stores[place.name] = WeightStore(ledger, place.refreshed, None if place.has_addresses else lazy_type)
        source = Source(
            target, name, place, self._stores[place.name], self.phases, held, held_names, pack, probes, is_private
        )
        return StageRunner(source, lambda: self.rungs(name, place), self.programs, self.ladder, self._disk, self.policy)

    def rungs(self, stage: str, device: Device) -> list[str]:
        is_general = device.kind == self.device.kind or self._backend == EAGER
        *upper, last = ladder_of(device, self._backend if is_general else "auto")
        return [*(rung for rung in upper if (stage, rung) not in self.banned), last]

    def refresh(self) -> None:
        with self.device.lock:
            for store in self._stores.values():
                store.assume_all_changed()

    def limit_packing(self, nbytes: int) -> None:
        """Pack no more than this on any device. If more is packed, or nothing may be, every program is dropped."""
        with self.device.lock:
            self._packed_limit, self.programs.saves_memory = nbytes, True
            if not nbytes or any(store.ledger.spent > nbytes for store in self._stores.values()):
                self.programs.close_all()

    def report(self) -> dict[str, Any]:
        return {
            "format": 1,
            "device": self.device.name,
            "stages": [record.as_json() for record in list(self.programs.records)],
            "fallbacks": [dict(entry) for entry in self.ladder.fallbacks],
            "start_seconds": dict(self.phases.seconds),
            "packed_bytes": sum(store.ledger.spent for store in list(self._stores.values())),
        }
