"""What one request may ask of the server."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    queue: int = 64
    side: int = 2048
    steps: int = 150
    images: int = 32
    body_mb: int = 32
