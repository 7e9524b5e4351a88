"""OpenAI's picture API, with the extra fields that vLLM-Omni and OpenVINO's model server have made usual."""

from __future__ import annotations

import asyncio
import re
import time
from dataclasses import replace
from typing import Any, Literal

from fastapi import APIRouter, Request
from fastapi.exceptions import RequestValidationError
from PIL import ImageOps
from pydantic import Field, ValidationError
from starlette.datastructures import UploadFile

from sdgraph.api.input_pictures import open_mask, open_picture, working_size
from sdgraph.api.request import Item, Settings

from .a1111_fields import Fields, Whole, check_fixed
from .errors import Refusal, unsupported
from .replies import as_base64, wait_for
from .service import Service, chosen_seed
from .task import Order, ServerTask
from .uploads import alpha_of, decoded

# These clients insist on one of OpenAI's names, which then means the server's current model.
_OPENAI_MODEL = re.compile(r"dall-e-\d|(chat)?gpt-image-[\w.-]+")
_ONLY: dict[str, tuple[Any, ...]] = {
    "background": ("auto", "opaque"),
    "stream": (False, "false"),
    "partial_images": (0, "0"),
}


class Generation(Fields):
    prompt: str
    model: str = ""
    n: Whole = 1
    size: str = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    seed: Whole = -1
    num_inference_steps: Whole | None = None
    guidance_scale: float | None = None
    negative_prompt: str = ""
    sampler: str | None = None
    # These have no meaning for our models.
    quality: Any = None
    style: Any = None
    input_fidelity: Any = None
    moderation: Any = None
    user: Any = None


class Edit(Generation):
    strength: float | None = None


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/images/generations")
    async def generations(body: Generation, request: Request) -> dict[str, Any]:
        task, _ = await service.admit("openai", lambda: (_order(service, body), None), has_pictures=False)
        await wait_for(task, service, request)
        return await asyncio.to_thread(_reply, task, body)

    @router.post("/images/edits")
    async def edits(request: Request) -> dict[str, Any]:
        """A multipart form with the fields of a generation, `image`, and perhaps `mask`."""
        async with request.form() as form:
            files = [(key, await value.read()) for key, value in form.multi_items() if isinstance(value, UploadFile)]
            fields = {key: value for key, value in form.items() if isinstance(value, str)}
        images, mask = [data for key, data in files if key in ("image", "image[]")], dict(files).get("mask")
        if len(images) != 1:
            raise Refusal(f"image: send one picture as a file in a multipart form, not {len(images)}", "image")
        try:
            body = Edit.model_validate(fields)
        except ValidationError as error:
            raise RequestValidationError([{**one, "loc": ("body", *one["loc"])} for one in error.errors()]) from None
        task, _ = await service.admit(
            "openai", lambda: (_edit(service, body, images[0], mask), None), has_pictures=True
        )
        await wait_for(task, service, request)
        return await asyncio.to_thread(_reply, task, body)

    @router.get("/models")
    def models() -> dict[str, Any]:
        common = {"object": "model", "created": 0, "owned_by": "sdgraph"}
        return {"object": "list", "data": [{"id": path.stem, **common} for path in service.store.paths()]}

    return router


def _order(service: Service, body: Generation) -> Order:
    check_fixed(body.model_extra or {}, _ONLY)
    width = height = None
    if body.size != "auto":
        if not (match := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", body.size)):
            raise unsupported("size", body.size, "auto or WIDTHxHEIGHT, such as 512x512")
        width, height = int(match[1]), int(match[2])
    service.check_size(width, height)
    order = Order.plain(
        service.store.find(None if _OPENAI_MODEL.fullmatch(body.model) else body.model, "model"),
        Settings(service.checked_steps(body.num_inference_steps), body.sampler, width=width, height=height),
        Item(body.prompt, chosen_seed(body.seed), body.negative_prompt, body.guidance_scale),
        body.n,
    )
    return order


def _edit(service: Service, body: Edit, image: bytes, mask: bytes | None) -> Order:
    """What is transparent is repainted: in the mask, or else in the picture itself."""
    order, given = _order(service, body), decoded(image, "image")
    marked = given if mask is None else decoded(mask, "mask")
    alpha, picture = alpha_of(marked), open_picture(given)
    repainted = ImageOps.invert(alpha) if alpha else None if mask is None else open_mask(marked)
    settings, info = order.settings, order.model.info or service.store.first.info
    if info is None:
        raise Refusal("the model is still loading; try again shortly", status=503)
    size = working_size(picture.size, settings.width, settings.height, info)
    service.check_size(*size)
    picture, repainted = ImageOps.fit(picture, size), ImageOps.fit(repainted, size) if repainted else None
    sized = replace(settings, width=size[0], height=size[1])
    return replace(order, settings=replace(sized, init_image=picture, mask=repainted, strength=body.strength))


def _reply(task: ServerTask, body: Generation) -> dict[str, Any]:
    data = []
    for item, picture in task.finished():
        text = as_base64(picture, body.output_format, body.output_compression)
        # The server keeps no pictures, so a URL holds its picture.
        shown = {"url": f"data:image/{body.output_format};base64,{text}"} if body.response_format == "url" else None
        data.append({**(shown or {"b64_json": text}), "seed": item.seed})
    return {"created": int(time.time()), "data": data, "output_format": body.output_format}
