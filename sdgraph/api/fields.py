"""How a field of a request is declared. Its flag, keyword, limits, PNG text and run record follow from that."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

from sdgraph._errors import InputError


@dataclasses.dataclass(frozen=True)
class Declaration:
    noun: str = ""  # in messages
    flags: tuple[str, ...] = ()  # the first also names it in run records, and so never changes
    help: str = ""
    kind: type = str
    limits: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    open: Callable[[Any], Any] | None = None  # it is given as a file
    parse: Callable[[Any], Any] | None = None  # from a flag's text, or a caller's list
    each: bool = False  # a tuple: one for each ControlNet or IP-Adapter, from a flag that is repeated
    needs_picture: bool = False
    needs: str | None = None  # the field without which it would do nothing
    png: str | None = None  # its key in the PNG text, where it stands unless it has its default

    @property
    def flag_name(self) -> str:
        return self.flags[0].removeprefix("--").replace("-", "_")

    def read(self, value: Any) -> Any:
        """From a value as a user gives it."""
        convert = self.open or self.parse or (lambda same: same)
        if not self.each:
            return convert(value)
        values = value if isinstance(value, (list, tuple)) else [value]
        return tuple(None if one is None else convert(one) for one in values) or None

    def check(self, value: Any) -> None:
        if self.limits:
            for one in value if self.each else [value]:
                check_range(self.noun, one, *self.limits, whole=self.kind is int)
        if self.kind is bool and value not in (True, False, None):
            raise InputError(f"{self.noun} must be True or False, not {value!r:.80}")
        if self.choices and value not in self.choices:
            raise InputError(f"unknown {self.noun} {value!r:.80}; choose from {', '.join(self.choices)}")


def declare(default: Any, noun: str = "", *flags: str, **details: Any) -> Any:
    return dataclasses.field(default=default, metadata={"declaration": Declaration(noun, flags, **details)})


def declarations(owner: Any) -> list[tuple[dataclasses.Field[Any], Declaration]]:
    return [(field, field.metadata["declaration"]) for field in dataclasses.fields(owner)]


def check_range(name: str, value: Any, low: float, high: float, whole: bool = True) -> None:
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        shown = "one so large" if isinstance(value, int) and value.bit_length() > 256 else f"{value!r:.80}"
        raise InputError(f"{name} must be a {'whole ' * whole}number from {low:,} to {high:,}, not {shown}")
