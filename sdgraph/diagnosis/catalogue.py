"""Reads the catalogue of known failures: the yaml files beside this one.

An entry has a `kind`, a `title`, a `cause` and a `fix`. The rest says when it applies:

    signs        patterns that prove this cause
    strong_hints patterns that usually mean this cause; they rank as signs do, and sdgraph acts on them
    hints        patterns that fit other causes too, and descriptions of failures that print nothing
    weak_hints   the general form of a component's errors; they rank below everything else
    context      patterns that make a matching entry likelier
    unless       patterns that rule the entry out
    phases       the phases in which it usually happens (import, load, capture, replay, output)
    devices      the only devices on which it can happen
    environment  variable or hardware fact -> pattern for the value that makes it likelier; unset reads as ""
    restart      true if only a new process cures it

A cause found without a sign is worded as a guess.

A pattern is a regular expression, searched for in lower-case text. In it " ~ " stands for a short stretch of the
same line, and " && " joins expressions that must all be found. Repeats must be bounded, so that no log is slow.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

_GAP = r"[^\n]{0,80}?"
TOPICS = {
    "installation": "Installation and devices",
    "devices": "Device access and vendor runtimes",
    "capture": "Graph capture and replay",
    "compiling": "Compilers and caches",
    "running": "Memory, hangs and precision",
    "operators": "Operators and tensors",
    "checkpoints": "Checkpoints and configs",
}


@dataclass(frozen=True)
class KnownFailure:
    topic: str
    kind: str
    title: str
    cause: str
    fix: str
    signs: tuple[str, ...] = ()
    strong_hints: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()
    weak_hints: tuple[str, ...] = ()
    context: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    phases: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    restart: bool = False


@functools.cache
def entries() -> tuple[KnownFailure, ...]:
    """Return every entry in file order. Of several with one kind, the first is the general one. Order breaks ties."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return tuple(
        _entry(topic, fields)
        for topic in TOPICS
        for fields in yaml.load(Path(__file__).with_name(f"{topic}.yaml").read_text(encoding="utf-8"), loader)
    )


def _entry(topic: str, fields: dict[str, Any]) -> KnownFailure:
    fields.update({key: tuple(value) for key, value in fields.items() if isinstance(value, list)})
    return KnownFailure(topic, **fields)


@functools.cache
def expressions(pattern: str) -> tuple[re.Pattern[str], ...]:
    return tuple(re.compile(part.replace(" ~ ", _GAP), re.MULTILINE) for part in pattern.split(" && "))


def count_found(patterns: tuple[str, ...], text: str) -> int:
    return sum(all(expression.search(text) for expression in expressions(pattern)) for pattern in patterns)
