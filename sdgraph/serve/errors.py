"""A request that the server won't take."""

from __future__ import annotations

from sdgraph._errors import InputError


class Refusal(InputError):
    def __init__(self, message: str, field: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.field, self.status = field, status


def unsupported(field: str, advice: str = "leave it out") -> Refusal:
    return Refusal(f"{field} is not supported; {advice}", field)
