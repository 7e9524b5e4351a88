"""What the builders share: their signature, and the renaming of keys."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from sdgraph.models.checkpoint import Weights

Settings = Mapping[str, Any]  # a family's settings for the network
Built = tuple[Weights, Callable[[], Any]]  # the renamed weights, and the network's constructor
Builder = Callable[[Weights, Settings], Built]


def renamed(weights: Weights, names: Mapping[str, str], unused: str = "^$") -> Weights:
    """Apply each regular expression of `names` to each key, in order. Leave out the keys that match `unused`."""

    def rename(key: str) -> str:
        for pattern, replacement in names.items():
            key = re.sub(pattern, replacement, key)
        return key

    return {rename(key): value for key, value in weights.items() if not re.search(unused, key)}


def converted(convert: Callable[[Weights], Weights], weights: Weights) -> Weights:
    """diffusers' conversions take the keys that they know out of their argument. Others stay, and are refused later."""
    return convert(weights := dict(weights)) | weights
