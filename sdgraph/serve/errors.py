"""Errors for requests that the server refuses."""

from __future__ import annotations

from sdgraph._errors import InputError
from sdgraph.host.logs import warn_once


class RequestError(InputError):
    """An error with its HTTP status, and the request field that caused it."""

    def __init__(self, message: str, field: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.field, self.status = field, status


def unsupported(field: str, value: object, allowed: str) -> RequestError:
    """Return the error for a field whose value would change the picture in a way that we don't support."""
    return RequestError(f"{field}: {value!r:.80} is not supported; it must be {allowed}", field)


def log_unknown_field(field: str) -> None:
    warn_once(f"requests have a field that the server doesn't know, and ignores: {field!r:.80}")
