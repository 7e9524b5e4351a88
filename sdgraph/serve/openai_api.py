"""OpenAI's picture API, with the extra fields that vLLM-Omni and OpenVINO's model server have made usual."""

from __future__ import annotations

import asyncio
import re
import time
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field

from sdgraph.api.request import Item, Settings

from .errors import Refusal, unsupported
from .replies import encoded, wait_for
from .service import Service, chosen_seed
from .task import ServerTask

# These clients insist on one of OpenAI's names, which then means the server's current model.
_OPENAI_MODEL = re.compile(r"dall-e-\d|gpt-image-[\w.-]+")
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "quality": ("auto", "standard"),
    "background": ("auto", "opaque"),
    "moderation": ("auto", "low"),
    "stream": (False,),
    "partial_images": (0,),
}


class Generation(BaseModel):
    model_config = ConfigDict(extra="allow")

    prompt: str
    model: str | None = None
    n: int | None = None
    size: str | None = None
    response_format: Literal["b64_json", "url"] | None = None
    output_format: Literal["png", "jpeg", "webp"] | None = None
    output_compression: int | None = Field(None, ge=0, le=100)
    user: str | None = None
    seed: int | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    negative_prompt: str | None = None
    sampler: str | None = None


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/images/generations")
    async def generations(body: Generation, request: Request) -> dict[str, Any]:
        task = await asyncio.to_thread(_submit, service, body)
        await wait_for(task, service, request)
        return await asyncio.to_thread(_reply, task, body)

    @router.get("/models")
    def models() -> dict[str, Any]:
        common = {"object": "model", "created": 0, "owned_by": "sdgraph"}
        return {"object": "list", "data": [{"id": path.stem, **common} for path in service.store.paths()]}

    return router


def _submit(service: Service, body: Generation) -> ServerTask:
    for field, value in (body.model_extra or {}).items():
        if value is not None and value not in _NEUTRAL.get(field, ()):
            raise unsupported(field)
    width = height = None
    if body.size not in (None, "auto"):
        if not (match := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", str(body.size))):
            raise Refusal("size must be auto or WIDTHxHEIGHT, such as 512x512", "size")
        width, height = int(match[1]), int(match[2])
    service.check_size(width, height)
    steps = min(Settings.steps, service.limits.steps) if body.num_inference_steps is None else body.num_inference_steps
    return service.submit(
        "openai",
        service.store.find(None if _OPENAI_MODEL.fullmatch(body.model or "") else body.model, "model"),
        Settings(steps, body.sampler, width=width, height=height),
        Item(body.prompt, chosen_seed(body.seed), body.negative_prompt or "", body.guidance_scale),
        1 if body.n is None else body.n,
    )


def _reply(task: ServerTask, body: Generation) -> dict[str, Any]:
    file_format, data = body.output_format or "png", []
    for item, picture in task.finished():
        text = encoded(picture, file_format, 100 if body.output_compression is None else body.output_compression)
        # The server keeps no pictures, so a URL holds its picture.
        shown = {"url": f"data:image/{file_format};base64,{text}"} if body.response_format == "url" else None
        data.append({**(shown or {"b64_json": text}), "seed": item.seed})
    return {"created": int(time.time()), "data": data, "output_format": file_format}
