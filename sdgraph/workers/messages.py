"""What a supervisor and its worker send each other. A worker sends (call number, event or reply)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sdgraph.diagnosis.matcher import Cause
from sdgraph.reporting.events import Event

CANCEL = "cancel"  # a special `method`: stop the render with this number, at its next layer

Report = dict[str, Any] | None
Outcome = Literal["cancelled", "input", "strict", "restart", "lost", "error"]


class WorkerCall(NamedTuple):
    number: int
    method: str
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Done:
    value: Any
    report: Report


@dataclass(frozen=True)
class Failed:
    outcome: Outcome
    message: str
    traceback: str
    cause: Cause
    variables: dict[str, str]  # environment variables for the restarted worker
    report: Report


Message = Event | Done | Failed
