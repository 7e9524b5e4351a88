"""A request that the server won't take."""

from __future__ import annotations

from sdgraph._errors import InputError
from sdgraph.host.logs import warn_once


class Refusal(InputError):
    def __init__(self, message: str, field: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.field, self.status = field, status


def unsupported(field: str, value: object, would_do: str) -> Refusal:
    """For a field that would change the picture in a way that we can't follow."""
    return Refusal(f"{field}: {value!r:.80} is not supported; it must be {would_do}", field)


def ignore(field: str) -> None:
    warn_once(f"requests have a field that the server doesn't know, and ignores: {field!r:.80}")
