"""The HTTP application: its guard, its routes and its error replies."""

from __future__ import annotations

import re
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdgraph._errors import SdgraphError
from sdgraph._version import __version__

from . import a1111_api, openai_api
from .access import Access
from .errors import Refusal
from .replies import error_reply
from .service import Service

# The browser then loads nothing from other hosts, whatever a release of Gradio may want.
_POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"
# Gradio has more routes, which store uploads and reach other hosts. The page needs only these.
_PAGE_ROUTES = re.compile(r"/gradio_api/(queue/(join|data)|heartbeat/[\w-]+|info/?|app_id|file=(/(?!/)|[A-Za-z]:\\).*)")


class _Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), (b"content-security-policy", _POLICY)]
            await send(message)

        if scope["type"] == "http":
            try:
                self._access.check(scope["method"], scope["path"], Headers(scope=scope))
                if scope["path"].startswith("/gradio_api") and not _PAGE_ROUTES.fullmatch(scope["path"]):
                    raise Refusal("there is no such route", status=404)
            except Refusal as refusal:
                return await error_reply(refusal)(scope, receive, send)
        await self._app(scope, receive, send_with_policy)


def make_app(service: Service, access: Access) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from other hosts.
    app = FastAPI(title="sdgraph", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=service.limits.body_mb << 20)
    app.add_middleware(_Guard, access=access)
    app.include_router(openai_api.routes(service))
    app.include_router(a1111_api.routes(service))

    @app.exception_handler(SdgraphError)
    async def failed(_: Request, error: SdgraphError) -> Response:
        return error_reply(error)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        field = next((part for part in problem["loc"][1:] if isinstance(part, str)), None)
        return error_reply(Refusal(f"{field or 'the JSON body'}: {problem['msg']}", field))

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
