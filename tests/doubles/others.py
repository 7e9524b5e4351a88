"""torch.mps and tt-xla. Neither has a capture API, so these only log what they are asked."""

import os
import types

import torch

from .card import Card, place_tensors


def _waiting(card):
    def synchronize(wait=True):
        card.events.append("sync" if wait else "flush")
        card.trip("sync")

    return synchronize


def mps(monkeypatch):
    from sdgraph.runtime.targets.gpu.vendors import MpsDevice

    card = Card()
    api = types.SimpleNamespace(
        device_count=lambda: 1,
        synchronize=_waiting(card),
        empty_cache=lambda: None,
        get_rng_state=lambda: torch.zeros(4, dtype=torch.uint8),
        recommended_max_memory=lambda: 8 << 30,
        current_allocated_memory=lambda: 1 << 30,
        driver_allocated_memory=lambda: 2 << 30,
    )
    monkeypatch.setattr(MpsDevice, "api", api)
    place_tensors(monkeypatch, MpsDevice, card)
    return card


def tt(monkeypatch):
    from sdgraph.runtime.targets.lazy.xla import TenstorrentDevice

    card = Card()
    card.settings = {}

    def start_runtime():
        card.settings.setdefault("started as", card.settings.get("type"))
        card.settings.setdefault("timeout", os.environ.get("TT_METAL_OPERATION_TIMEOUT_SECONDS"))
        return 1

    modules = {
        "tt_torch": {},
        "torch_xla": {
            "__version__": "double",
            "sync": lambda wait=False: _waiting(card)(wait),
            "set_custom_compile_options": card.settings.update,
        },
        "torch_xla.runtime": {
            "set_device_type": lambda kind: card.settings.update(type=kind),
            "device_type": lambda: card.settings["type"],
            "addressable_runtime_device_count": start_runtime,
        },
    }
    made = {name: types.SimpleNamespace(**members) for name, members in modules.items()}
    # Only the device sees these: torch and diffusers act on any torch_xla that they find.
    monkeypatch.setattr("sdgraph.runtime.targets.lazy.xla.import_module", made.__getitem__)
    for name in ("TT_METAL_OPERATION_TIMEOUT_SECONDS", "TT_RUNTIME_TRACE_REGION_SIZE", "XLA_PERSISTENT_CACHE_PATH"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    monkeypatch.setattr("sdgraph.runtime.targets.lazy.device._lazy_core_users", [])
    place_tensors(monkeypatch, TenstorrentDevice, card)
    card.stand_in_for_compiler(monkeypatch, ["tt"])
    return card
