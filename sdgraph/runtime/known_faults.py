"""Remembers in the disk cache what bisection has found, for each device, backend and set of package versions."""

import dataclasses
from typing import Any

from sdgraph.host.disk_cache import DiskCache, digest
from sdgraph.reporting.faults import CACHE_KIND, BisectionResult, Conclusion, Fault

from .device import Device
from .targets import selection

# A broken installation may be repaired, and an intermittent fault may not come back. So neither is remembered.
_LASTING = (Conclusion.NO_WORKAROUND, Conclusion.NOT_LOCATED, Conclusion.OUT_OF_TIME)


class KnownFaults:
    """The faults of one backend on one device."""

    def __init__(self, disk: DiskCache, device: Device, backend: str) -> None:
        self._disk, self._label = disk, f"{backend} on {device.description}"
        self._key = digest(self._label, device.numerics, selection.package_versions(backend))
        # Those that have a workaround. Where two of them match a node, the later one applies.
        self.faults: list[Fault] = disk.read_json(CACHE_KIND, self._key, _faults_from) or []
        self._unsolved: dict[str, BisectionResult] = {}

    def unsolved(self, graph_key: str) -> BisectionResult | None:
        """Return the result of an earlier bisection of this graph that ended without a workaround."""
        return self._unsolved.get(graph_key) or self._disk.read_json(
            CACHE_KIND, digest(self._key, graph_key), _result_from
        )

    def add(self, result: BisectionResult, graph_key: str | None) -> None:
        """Remember the workarounds. With a `graph_key`, also remember a search that has failed on that graph."""
        if solved := [fault for fault in result.faults if fault.workaround]:
            self.faults = [*self.faults, *solved]
            self._disk.write_json(CACHE_KIND, self._key, list(map(dataclasses.asdict, self.faults)), self._label)
        if graph_key and result.conclusion in _LASTING:
            self._unsolved[graph_key] = result
            data = {"conclusion": result.conclusion.name, "faults": list(map(dataclasses.asdict, result.faults))}
            self._disk.write_json(CACHE_KIND, digest(self._key, graph_key), data, f"unsolved: {self._label}")


def _faults_from(data: Any) -> list[Fault]:
    return [Fault(**fields) for fields in data]


def _result_from(data: Any) -> BisectionResult:
    return BisectionResult(Conclusion[data["conclusion"]], _faults_from(data["faults"]))
