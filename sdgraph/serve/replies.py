"""What both APIs share: waiting for a task, pictures as text, and errors."""

from __future__ import annotations

import asyncio
import base64
import io

from fastapi import Request
from fastapi.responses import JSONResponse
from PIL import ExifTags, Image

from sdgraph._errors import InputError
from sdgraph.jobs.outputs import png_bytes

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
    await done


async def _hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def encoded(picture: Image.Image, file_format: str = "png", quality: int = 100) -> str:
    text = picture.info["parameters"]
    if file_format == "png":
        return base64.b64encode(png_bytes(picture, parameters=text)).decode()
    exif, data = Image.Exif(), io.BytesIO()
    comment = b"UNICODE\0" + text[-16_000:].encode("utf-16-be")  # a JPEG's EXIF block holds 64 kB
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = comment
    picture.save(data, file_format, quality=quality, exif=exif)
    return base64.b64encode(data.getvalue()).decode()


def error_reply(error: Exception) -> JSONResponse:
    """OpenAI's clients read `error`, and A1111's read `detail`."""
    status = error.status if isinstance(error, Refusal) else 400 if isinstance(error, InputError) else 500
    message = str(error).encode(errors="replace").decode()
    field = getattr(error, "field", None)
    body = {
        "message": message,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": field and field.encode(errors="replace").decode(),
        "code": None,
    }
    return JSONResponse({"error": body, "detail": message}, status, _HEADERS.get(status))
