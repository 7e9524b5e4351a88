"""What a supervisor and its worker send each other. A worker sends (call number, event or reply)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sdgraph.diagnosis.matcher import Cause
from sdgraph.reporting.events import Event

CANCEL = "cancel"  # as a method: end the call of that number at its next step

Report = dict[str, Any] | None
Outcome = Literal["cancelled", "input", "strict", "restart", "lost", "error"]


class Call(NamedTuple):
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
    variables: dict[str, str]  # for the next process
    report: Report


Message = Event | Done | Failed
