"""Turns the pictures for ControlNets or IP-Adapters, with their numbers, into a request's settings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sdgraph.api.request import Guide

_UNUSED = (None, 1.0, 0.0, 1.0)  # no picture, with numbers that pass the settings' checks


def guide_settings(kind: str, guides: Sequence[Guide | None]) -> dict[str, Any]:
    """The inverse of `Settings.guides`. `kind` is "control" or "ip", and None leaves that network unused."""
    if not any(guides):
        return {}
    columns = zip(*(guide or _UNUSED for guide in guides), strict=True)
    return {f"{kind}_{part}": column for part, column in zip(("image", "scale", "start", "end"), columns, strict=True)}
