"""Logs one line for each request, with its time, id, outcome and duration."""

from __future__ import annotations

import json
import logging
import secrets
import time
from datetime import datetime

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger("sdgraph")

_UNLOGGED = ("/page/state",)  # an open page polls this several times a second


class RequestLog:
    def __init__(self, as_json: bool = False) -> None:
        self._as_json = as_json

    def write(self, identifier: str, method: str, path: str, status: int, outcome: str, seconds: float) -> None:
        now = datetime.now().astimezone().isoformat(timespec="milliseconds")
        log.info("%s %s %s %s %d %s %.3f s", now, identifier, method, json.dumps(path[:200]), status, outcome, seconds)
        if self._as_json:
            record = {"time": now, "id": identifier, "method": method, "path": path[:200], "status": status}
            print(json.dumps(record | {"outcome": outcome, "seconds": round(seconds, 3)}) + "\n", end="", flush=True)


class LoggingMiddleware:
    """Logs each request, and puts the log line's id in the reply's X-Request-Id header."""

    def __init__(self, app: ASGIApp, request_log: RequestLog) -> None:
        self._app, self._lines = app, request_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _UNLOGGED:
            return await self._app(scope, receive, send)
        state, started, status = scope.setdefault("state", {}), time.monotonic(), 500
        state["id"] = identifier = secrets.token_hex(6)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["X-Request-Id"] = identifier
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            outcome = "failed" if status >= 500 else "refused" if status >= 400 else "done"
            outcome = "cancelled" if state.get("is_cancelled") else outcome
            self._lines.write(identifier, scope["method"], scope["path"], status, outcome, time.monotonic() - started)
