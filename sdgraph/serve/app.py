"""The HTTP application: its access check, its routes and its error replies."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdgraph._errors import SdgraphError
from sdgraph._version import __version__

from . import a1111_api, a1111_lists, openai_api, page
from .access import Access, is_for_page
from .errors import RequestError
from .page_jobs import PageJobs
from .replies import error_reply
from .request_log import LoggingMiddleware, RequestLog
from .service import Service

# With this Content-Security-Policy, the browser runs only the page's scripts, and loads nothing from other hosts.
_POLICY = "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'self'"


class _AccessMiddleware:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _POLICY
            await send(message)

        if scope["type"] == "http":
            try:
                self._access.check(scope["method"], scope["path"], Headers(scope=scope))
            except RequestError as error:
                reply = error_reply(error)
                if is_for_page(scope["path"]):  # the page asks for the key, in place of the browser's password box
                    del reply.headers["WWW-Authenticate"]
                return await reply(scope, receive, send)
        await self._app(scope, receive, send_with_policy)


def make_app(service: Service, access: Access, jobs: PageJobs, request_log: RequestLog) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from other hosts.
    app = FastAPI(title="sdgraph", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=service.limits.body_mb << 20)
    app.add_middleware(_AccessMiddleware, access=access)
    app.add_middleware(LoggingMiddleware, request_log=request_log)
    app.include_router(openai_api.routes(service))
    app.include_router(a1111_api.routes(service))
    app.include_router(a1111_lists.routes(service.store))
    page.mount(app, service, access, jobs, request_log)

    @app.exception_handler(SdgraphError)
    async def failed(_: Request, error: SdgraphError) -> Response:
        return error_reply(error, service.store.without_paths(str(error)))

    @app.exception_handler(Exception)
    async def unexpected_error(request: Request, error: Exception) -> Response:
        return error_reply(
            error, f"the server failed; its log has the cause, at {getattr(request.state, 'id', 'its end')}"
        )

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        field = next((part for part in problem["loc"][1:] if isinstance(part, str)), None)
        return error_reply(RequestError(f"{field or 'the JSON body'}: {problem['msg']}", field))

    @app.get("/health")
    async def health() -> Response:
        state = service.status()["status"]
        return JSONResponse({"status": state}, 200 if state == "ready" else 503)

    @app.get("/report")
    def report() -> dict[str, Any]:
        return service.status()

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
