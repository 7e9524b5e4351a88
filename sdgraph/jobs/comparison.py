"""`--compare`: one or two settings, each with the values to try."""

from __future__ import annotations

import csv
import math
from collections.abc import Sequence
from typing import NamedTuple

from sdgraph._errors import InputError

from .changes import Changes

MOST_CELLS = 256


class Axis(NamedTuple):
    labels: list[str]
    values: list[Changes]


def parse_axes(texts: Sequence[str], has_loras: bool) -> tuple[Axis, ...]:
    """Parse the --compare flags. The first gives the grid's columns, and the second its rows."""
    if len(texts) > 2:
        raise InputError("a grid has two sides, so give --compare once or twice")
    axes = tuple(_axis(text, has_loras) for text in texts)
    names = [{name for value in axis.values for name in value.names()} for axis in axes]
    if len(names) == 2 and (shared := names[0] & names[1]):
        raise InputError(f"both --compare flags set {min(shared)}; list all its values in one of them")
    if math.prod(len(axis.values) for axis in axes) > MOST_CELLS:
        raise InputError(f"a comparison passes the limit of {MOST_CELLS} pictures")
    return axes


def _axis(text: str, has_loras: bool) -> Axis:
    name, _, listed = text.partition("=")
    name, values = name.strip().removeprefix("--"), next(csv.reader([" ".join(listed.split())], skipinitialspace=True))
    if not values:
        raise InputError(f"--compare {text!r:.80} must be a setting and its values, as in scale=3,5,7")
    try:
        changes = [_lora(value, has_loras) if name == "lora" else Changes.read({name: value}) for value in values]
    except InputError as error:
        raise InputError(f"--compare {name:.60}: {error}") from None
    return Axis([f"{name}: {value}" for value in values], changes)


def _lora(value: str, has_loras: bool) -> Changes:
    if not has_loras:
        raise InputError("it needs --lora")
    try:
        strength = float(value)
    except ValueError:
        strength = math.nan
    if not math.isfinite(strength):
        raise InputError(f"a strength must be a number, not {value!r:.60}")
    return Changes(lora_strength=strength)
