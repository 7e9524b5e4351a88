"""The workers of a run: one, one for each device of this machine, or Ray actors."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sdgraph._errors import InputError
from sdgraph.api.options import ModelOptions
from sdgraph.jobs.runner import Worker
from sdgraph.runtime.targets.platforms import parse_device

from .placement import Card, cards, device_names, on_device
from .supervision import Supervision
from .supervisor import SupervisedWorker


class CardWorker(SupervisedWorker):
    """A worker that reports the card's name from --devices, since its process may see the card under another."""

    def __init__(self, card: Card, options: ModelOptions, supervision: Supervision, report_folder: Path | None) -> None:
        super().__init__(on_device(options, card.device), supervision, report_folder, card.variables)
        self.device = card.name

    def report(self) -> dict[str, Any]:
        report = super().report()
        return report if self.device == "auto" else {**report, "device": self.device}


def local_cards(options: ModelOptions, devices: str | None) -> list[Card]:
    if devices is None:
        return [Card(options.device, options.device, {})]
    _check_agreement(options, devices)
    return cards(devices, options.device)


def make_workers(
    options: ModelOptions,
    supervision: Supervision,
    report_folder: Path | None,
    devices: str | None = None,
    ray: str | None = None,
) -> Sequence[Worker]:
    """The workers start when they are first used."""
    if ray is not None:
        _check_agreement(options, devices)
        names = None if devices in (None, "all") else device_names(str(devices))
        if importlib.util.find_spec("ray") is None:
            raise InputError("--ray needs Ray; install it with: pip install 'sdgraph[ray]'")
        from .ray_workers import make_actors

        return make_actors(ray, names, options, supervision, report_folder)
    if devices is None:
        return [SupervisedWorker(options, supervision, report_folder)]
    return [CardWorker(card, options, supervision, report_folder) for card in local_cards(options, devices)]


def _check_agreement(options: ModelOptions, devices: str | None) -> None:
    if devices in (None, "all") or options.device == "auto":
        return
    if {parse_device(name)[0] for name in device_names(str(devices))} != {parse_device(options.device)[0]}:
        raise InputError(f"--device {options.device} contradicts --devices {devices}; leave --device out")
