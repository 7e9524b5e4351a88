"""What both APIs share: waiting for a task, pictures as text, and errors."""

from __future__ import annotations

import asyncio
import base64
import io

from fastapi import Request
from fastapi.responses import JSONResponse
from PIL import Image

from sdgraph._errors import InputError
from sdgraph.jobs.picture_files import encode

from .errors import Refusal
from .service import Service
from .task import ServerTask

_HEADERS = {401: {"WWW-Authenticate": 'Basic realm="sdgraph", charset="UTF-8"'}, 429: {"Retry-After": "1"}}


async def wait_for(task: ServerTask, service: Service, request: Request) -> None:
    """A client that hangs up frees its place."""
    done, hung_up = asyncio.wrap_future(task.done), asyncio.ensure_future(_hang_up(request))
    try:
        await asyncio.wait([done, hung_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        hung_up.cancel()
        service.scheduler.cancel(task)
    request.state.is_cancelled = task.cancelled
    await done


async def _hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def as_base64(picture: Image.Image, file_format: str = "png", quality: int = 100) -> str:
    return base64.b64encode(encode(picture, file_format, quality)).decode()


def preview_of(task: ServerTask) -> str | None:
    """A PNG in base64, with a pixel for each latent."""
    if (preview := task.preview) is None:
        return None
    preview.save(data := io.BytesIO(), "PNG")
    return base64.b64encode(data.getvalue()).decode()


def error_reply(error: Exception, message: str | None = None) -> JSONResponse:
    """OpenAI's clients read `error`, and A1111's read `detail`."""
    status = error.status if isinstance(error, Refusal) else 400 if isinstance(error, InputError) else 500
    message = (message or str(error)).encode(errors="replace").decode()
    field = getattr(error, "field", None)
    body = {
        "message": message,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": field and field.encode(errors="replace").decode(),
        "code": None,
    }
    return JSONResponse({"error": body, "detail": message}, status, _HEADERS.get(status))
