"""Binds the port, starts the workers, and serves until it is told to stop."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from pathlib import Path

import uvicorn

from sdgraph._errors import InputError

from .access import Access
from .app import make_app
from .page_jobs import PageJobs
from .page_store import PageStore
from .request_log import RequestLog
from .service import Service

log = logging.getLogger("sdgraph")

_SHUTDOWN_TIMEOUT_SECONDS = 30
_LAST_REPLIES_SECONDS = 1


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
        # After a second Ctrl-C, uvicorn doesn't wait for its requests, and would log a traceback for each of them.
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_LAST_REPLIES_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_LAST_REPLIES_SECONDS)


def run(service: Service, access: Access, port: int, page_dir: Path, request_log: RequestLog) -> None:
    with (
        _listen(access.host, port) as listener,
        contextlib.closing(PageStore(page_dir)) as store,
        contextlib.closing(PageJobs(service, store)) as jobs,
        contextlib.closing(service),
        contextlib.suppress(KeyboardInterrupt),  # uvicorn raises its signal again once it has stopped
    ):
        app = make_app(service, access, jobs, request_log)
        config = uvicorn.Config(
            app, log_level="warning", ws="none", lifespan="off", timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS
        )
        server = _Server(config)
        server.service = service
        jobs.resume()
        service.start(on_failure=lambda: setattr(server, "should_exit", True))
        host, port = listener.getsockname()[:2]
        log.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        log.info("the page's pictures are kept in %s", store.picture_folder)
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
