"""Objects whose state is no attribute: generators of random numbers, iterators and the like."""

from __future__ import annotations

import itertools
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

Reader = Callable[[], object]


def reader_of(value: Any) -> Reader | None:
    """Return a function whose result changes when the object is used; None if it has no such state."""
    if isinstance(value, torch.Generator):
        return lambda: value.get_state().tolist()
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate
    if isinstance(value, np.random.Generator):
        return lambda: repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return lambda: repr(value.get_state())
    if isinstance(value, (itertools.count, bytearray)):
        return value.__repr__
    if isinstance(value, (Iterator, random.SystemRandom)):
        return object  # there is no telling, so it counts as used
    return None


def reader_of_module(module: types.ModuleType, names: list[str]) -> Reader | None:
    """The same, for a module's global generator, in code that has these names."""
    if module is random:
        return random.getstate
    if module is np.random or (module is np and "random" in names):
        return lambda: repr(np.random.get_state())
    return None
