"""What the APIs' replies share: waiting for a task, base64 pictures, and the format of errors."""

from __future__ import annotations

import asyncio
import base64
import io

from fastapi import Request
from fastapi.responses import JSONResponse
from PIL import Image

from sdgraph._errors import InputError
from sdgraph.jobs.picture_files import encode, natural_format

from .errors import RequestError
from .service import Service
from .task import ServerTask

_HEADERS = {401: {"WWW-Authenticate": 'Basic realm="sdgraph", charset="UTF-8"'}, 429: {"Retry-After": "1"}}


async def wait_for(task: ServerTask, service: Service, request: Request) -> None:
    """Wait until the task ends, and raise its error. If the client disconnects first, cancel the task."""
    done, disconnected = asyncio.wrap_future(task.done), asyncio.ensure_future(_wait_for_disconnect(request))
    try:
        await asyncio.wait([done, disconnected], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnected.cancel()
        service.scheduler.cancel(task)
    request.state.is_cancelled = task.cancelled
    await done


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def as_base64(picture: Image.Image, file_format: str = "png", quality: int = 100) -> str:
    """A video comes as MP4, whatever the format."""
    file_format = "mp4" if natural_format(picture) == "mp4" else file_format
    return base64.b64encode(encode(picture, file_format, quality)).decode()


def preview_of(task: ServerTask) -> str | None:
    """Return the task's latest preview as a base64 PNG, which has one pixel for each latent."""
    if (preview := task.preview) is None:
        return None
    preview.save(data := io.BytesIO(), "PNG")
    return base64.b64encode(data.getvalue()).decode()


def error_reply(error: Exception, message: str | None = None) -> JSONResponse:
    """OpenAI's clients read `error`, and A1111's read `detail`."""
    status = error.status if isinstance(error, RequestError) else 400 if isinstance(error, InputError) else 500
    message = (message or str(error)).encode(errors="replace").decode()
    field = getattr(error, "field", None)
    body = {
        "message": message,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": field and field.encode(errors="replace").decode(),
        "code": None,
    }
    return JSONResponse({"error": body, "detail": message}, status, _HEADERS.get(status))
