"""What a runner did, as data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from sdgraph.diagnosis.matcher import Cause


@dataclass
class BlockRecord:
    """For a stage that is captured by block: the blocks of one class that run on one backend."""

    name: str
    backend: str
    replays: int = 0
    members: set[int] = field(default_factory=set)

    def note(self, block_id: int, replayed: bool) -> None:
        self.members.add(block_id)
        self.replays += replayed

    def as_json(self) -> dict[str, Any]:
        return {"class": self.name, "count": len(self.members), "backend": self.backend, "replays": self.replays}


@dataclass
class StageRecord:
    """The report's entry for one stage (a network, such as unet_step) at one input shape."""

    stage: str
    shape: str
    device: str
    backend: str
    captures: int = 0
    rebuilds: int = 0  # captures that were repeated because a change of weights may have been missed
    rebinds: int = 0  # programs that were built from an earlier capture's graph, for other weights or after a release
    replays: int = 0
    eager_calls: int = 0
    capture_seconds: float = 0.0
    float32_check_seconds: float = 0.0  # of those, the time that a check in half precision spent on runs in float32
    check: str | None = None  # "passed", "cached" or "unchecked"
    error_against_eager: float | None = None
    graph: str | None = None  # "traced", "cache", "resized" or "not traced"
    arithmetic: str | None = None  # the type in which its program multiplies
    recaptured_because: str | None = None  # the change that caused the latest recapture
    eager_because: str | None = None  # why calls run eagerly for now, although a faster backend hasn't failed
    by_block_because: str | None = None
    blocks: dict[tuple[str, str], BlockRecord] = field(default_factory=dict)  # by their class and their backend
    captured_share: float = 0.0  # of the stage's multiplications, those that are replayed
    facts: dict[str, object] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = vars(self) | {"blocks": [block.as_json() for block in list(self.blocks.values())]}
        return fields.pop("facts") | fields


def fallback_entry(stage: str, shape: str, old: str, new: str, error: str, cause: Cause) -> dict[str, str]:
    return {
        "stage": stage,
        "shape": shape,
        "from": old,
        "to": new,
        "kind": cause.kind,
        "error": error,
        "cause": cause.cause,
        "fix": cause.fix,
    }


def describe_fallback(entry: dict[str, str], strict: bool = False) -> str:
    where = f"{entry['stage']} [{entry['shape']}]" if entry["shape"] else entry["stage"]
    destination = "THE CPU, which is much slower" if entry["to"] == "cpu" else entry["to"]
    action = f"--strict forbids moving to {entry['to']}" if strict else f"moving to {destination}"
    return (
        f"{where}: {entry['from']} failed; {action}.\n"
        f"  error: {entry['error']}\n  cause: {entry['cause']}\n  fix:   {entry['fix']}"
    )


def summarise(error: BaseException) -> str:
    """An error's type and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).strip().splitlines()[:3])}"[:500]
