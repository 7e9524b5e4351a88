"""The limits that the `--max_*` flags put on requests."""

from __future__ import annotations

from dataclasses import dataclass

from sdgraph.formats.spec import Defaults

from .errors import RequestError


@dataclass(frozen=True)
class Limits:
    queue: int = 64
    side: int = 2048
    steps: int = 150
    images: int = 32
    frames: int = 241
    body_mb: int = 32
    page_pictures: int = 2000  # that the page keeps for one visitor
    page_mb: int = 20_000  # that the page keeps for all visitors

    def check(self, limit: str, field: str, value: int | None) -> None:
        """Refuse a request whose `field` is beyond `limit`, which is the name of one of this class's fields."""
        largest = getattr(self, limit)
        if value is not None and not 1 <= value <= largest:
            raise RequestError(
                f"{field} must be from 1 to {largest} on this server (--max_{limit}), not {value}", field
            )

    def check_size(self, width: int | None, height: int | None) -> None:
        self.check("side", "width", width)
        self.check("side", "height", height)

    def checked_steps(self, steps: int | None, field: str = "steps") -> int | None:
        """Return the step count to run. None stands for the model's default, unless that could pass the limit."""
        self.check("steps", field, steps)
        return self.steps if steps is None and self.steps < Defaults.steps else steps
