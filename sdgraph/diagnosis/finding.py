"""The result of one check of the machine, as `sdgraph doctor` prints it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .matcher import cause_of

Status = Literal["ok", "warn", "fail"]


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    kind: str | None = None
    fix: str | None = None


def problem(name: str, status: Status, detail: str, kind: str, fix: str | None = None) -> Finding:
    """Return a finding with the catalogue's fix for its kind, unless the check knows a more exact one."""
    return Finding(name, status, detail, kind, fix or cause_of(kind).fix)
