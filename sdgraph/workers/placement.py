"""Turns `--devices` into the device name and environment variables that give each worker its own card."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace

from sdgraph._errors import InputError
from sdgraph.api.options import ModelOptions
from sdgraph.host.processor import usable_cores
from sdgraph.runtime.policy import HOST
from sdgraph.runtime.targets.platforms import PLATFORMS, parse_device

MOST_WORKERS = 256
_COUNTING_SECONDS = 300
_COUNT = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from sdgraph.workers.count import main; main()"


@dataclass(frozen=True)
class Card:
    name: str  # as in --devices, such as hpu:1
    device: str  # the name inside the worker, which may see only this card
    variables: dict[str, str]


def device_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if len(names) > MOST_WORKERS:
        raise InputError(f"--devices names {len(names)} devices; the limit is {MOST_WORKERS}")
    for name in names:
        if parse_device(name)[0] == "auto":
            raise InputError("--devices can't hold auto; name each device, as in cuda:0,cuda:1, or pass all")
    return names


def cards(text: str, device: str) -> list[Card]:
    """Parse --devices. "all" means every card of the kind that `device` selects."""
    found = [_card(name) for name in (_all_of(device) if text == "all" else device_names(text))]
    exclusive = [card.variables for card in found if card.variables]
    for card in found:
        if exclusive.count(card.variables) > 1:
            raise InputError(f"--devices names {card.name} twice, but only one process can have that card")
    return [replace(card, variables=card.variables | _thread_share(found)) for card in found]


def on_device(options: ModelOptions, device: str) -> ModelOptions:
    solver = HOST if options.solver_device == HOST else None
    return replace(options, device=device, solver_device=solver)


def _card(name: str) -> Card:
    kind, index = parse_device(name)
    platform, index = PLATFORMS[kind], index or 0
    if not platform.visibility:
        return Card(name, name, {})
    visible = _visible(kind)
    if visible and index >= len(visible):
        raise InputError(f"there is no {name}: {platform.visibility} shows {len(visible)} cards, numbered from 0")
    return Card(name, kind, platform.card_variables(visible[index] if visible else str(index)))


def _visible(kind: str) -> list[str]:
    listed = os.environ.get(PLATFORMS[kind].visibility or "", "")
    return [number.strip() for number in listed.split(",") if number.strip()]


def _thread_share(found: list[Card]) -> dict[str, str]:
    """Divide the cores among the workers. If each used all of them, their threads would wait for each other."""
    if len(found) == 1 or "OMP_NUM_THREADS" in os.environ:
        return {}
    on_cpu = sum(card.device == HOST for card in found)
    return {"OMP_NUM_THREADS": str(max(usable_cores() // (on_cpu or len(found)), 1))}


def _all_of(device: str) -> list[str]:
    kind, _ = parse_device(device)
    if kind != "auto" and not PLATFORMS[kind].has_cards:
        return [kind]
    # Another process counts, because this one must neither import torch nor hold a card.
    command = [sys.executable, "-c", _COUNT, json.dumps(list(map(str, sys.path))), kind]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_COUNTING_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError("counting the devices hung; run `sdgraph doctor`, or list them in --devices") from None
    answers = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("sdgraph-cards ")]
    if not answers:
        raise InputError(f"can't count the devices: {''.join(done.stderr.strip().splitlines()[-1:])}")
    kind, count = answers[0]
    total = len(_visible(kind)) or int(count)
    return [f"{kind}:{index}" for index in range(total)] if total else [kind]
