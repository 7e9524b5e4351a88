"""Binds the port, starts the workers, and serves until it is told to stop."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
import tempfile
from pathlib import Path

import uvicorn

from sdgraph._errors import InputError

from .access import Access
from .app import make_app
from .request_log import RequestLog
from .service import Service

log = logging.getLogger("sdgraph")

_SHUTDOWN_TIMEOUT_SECONDS = 30


class _Server(uvicorn.Server):
    service: Service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Accepted requests are finished first, unless a second Ctrl-C comes."""
        for server in self.servers:
            server.close()
        if open_requests := len(self.service.scheduler.tasks()):
            log.info("finishing %d requests; Ctrl-C stops at once", open_requests)
        while self.service.scheduler.tasks() and not self.force_exit:
            await asyncio.sleep(0.1)
        await asyncio.to_thread(self.service.close)
        await super().shutdown(sockets)


def run(service: Service, access: Access, port: int, request_log: RequestLog) -> None:
    with (
        _listen(access.host, port) as listener,
        tempfile.TemporaryDirectory(prefix="sdgraph-page-") as folder,
        contextlib.closing(service),
        contextlib.suppress(KeyboardInterrupt),  # uvicorn raises its signal again once it has stopped
    ):
        app = make_app(service, access, Path(folder), request_log)
        config = uvicorn.Config(
            app, log_level="warning", ws="none", timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS
        )
        server = _Server(config)
        server.service = service
        service.start(on_failure=lambda: setattr(server, "should_exit", True))
        host, port = listener.getsockname()[:2]
        log.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        server.run([listener])
    if service.failure:
        raise service.failure


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError) as error:
        raise InputError(f"can't listen on {host}, port {port}: {error}; choose another --port or --host") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
