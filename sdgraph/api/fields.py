"""Declares a field of `Settings` or `ModelOptions` once, for its flag, its checks, the PNG text and run records."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

from sdgraph._errors import InputError


class UnknownNameError(InputError):
    def __init__(self, field: str, label: object, known: list[str]) -> None:
        super().__init__(f"{field}: {label!r:.80} is not supported; it must be one of {', '.join(known)}")
        self.field = field  # the server names it in its reply


@dataclasses.dataclass(frozen=True)
class Declaration:
    noun: str = ""  # what error messages call the field
    flags: tuple[str, ...] = ()  # the first flag is also the field's key in run records, so it must never change
    help: str = ""
    metavar: str | None = None
    kind: type = str
    limits: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    open: Callable[[Any], Any] | None = None  # loads the value, for a field that users give as a file
    parse: Callable[[Any], Any] | None = None  # converts a flag's text, or a library caller's list, to the value
    multiple: bool = False  # the flag can be repeated, and the value is a tuple
    needs_picture: bool = False  # the field is only for img2img
    is_for_video: bool = False  # the field has a flag only in txt2vid and img2vid
    needs: str | None = None  # another field, without which this one would have no effect
    is_add_on: bool = False  # a model option that only some pipelines take; see `Capabilities.add_ons`
    png: str | None = None  # the field's key in the PNG text, which leaves out default values

    @property
    def flag_name(self) -> str:
        return self.flags[0].removeprefix("--").replace("-", "_")

    def read(self, value: Any) -> Any:
        """Convert a value as a user gives it, such as a file name or a flag's text, to the field's value."""
        convert = self.open or self.parse or (lambda same: same)
        if not self.multiple:
            return convert(value)
        values = value if isinstance(value, (list, tuple)) else [value]
        return tuple(None if one is None else convert(one) for one in values) or None

    def check(self, value: Any) -> None:
        if self.limits:
            for one in value if self.multiple else [value]:
                check_range(self.noun, one, *self.limits, integer=self.kind is int)
        if self.kind is bool and value not in (True, False, None):
            raise InputError(f"{self.noun} must be True or False, not {value!r:.80}")
        for one in value if self.multiple else [value]:
            if self.choices and one not in self.choices:
                raise InputError(f"unknown {self.noun} {one!r:.80}; choose from {', '.join(self.choices)}")


def declare(default: Any, noun: str = "", *flags: str, **details: Any) -> Any:
    return dataclasses.field(default=default, metadata={"declaration": Declaration(noun, flags, **details)})


def declarations(owner: Any) -> list[tuple[dataclasses.Field[Any], Declaration]]:
    return [(field, field.metadata["declaration"]) for field in dataclasses.fields(owner)]


def check_range(name: str, value: Any, low: float, high: float, integer: bool = True) -> None:
    is_number = isinstance(value, numbers.Integral if integer else numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        shown = "one so large" if isinstance(value, int) and value.bit_length() > 256 else f"{value!r:.80}"
        raise InputError(f"{name} must be a {'whole ' * integer}number from {low:,} to {high:,}, not {shown}")
