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

from .a1111_fields import Int64, RequestBody, check_fixed
from .errors import RequestError, unsupported
from .replies import as_base64, wait_for
from .service import Service
from .task import GenerationRequest, ServerTask, chosen_seed
from .uploads import alpha_of, decode_upload

# Some clients can send only OpenAI's model names. Such a name means the server's current model.
_OPENAI_MODEL = re.compile(r"dall-e-\d|(chat)?gpt-image-[\w.-]+")
# Fields that we support at these values only.
_FIXED_VALUES: dict[str, tuple[Any, ...]] = {
    "background": ("auto", "opaque"),
    "stream": (False, "false"),
    "partial_images": (0, "0"),
}


class Generation(RequestBody):
    prompt: str
    model: str = ""
    n: Int64 = 1
    size: str = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    seed: Int64 = -1
    num_inference_steps: Int64 | None = None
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
        task = await service.admit("openai", lambda: _parse_generation(service, body), has_pictures=False)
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
            raise RequestError(f"image: send one picture as a file in a multipart form, not {len(images)}", "image")
        try:
            body = Edit.model_validate(fields)
        except ValidationError as error:
            raise RequestValidationError([{**one, "loc": ("body", *one["loc"])} for one in error.errors()]) from None
        task = await service.admit("openai", lambda: _parse_edit(service, body, images[0], mask), has_pictures=True)
        await wait_for(task, service, request)
        return await asyncio.to_thread(_reply, task, body)

    @router.get("/models")
    def models() -> dict[str, Any]:
        common = {"object": "model", "created": 0, "owned_by": "sdgraph"}
        listing = service.store.models()
        return {"object": "list", "data": [{"id": listing.name_of(path, path.stem), **common} for path in listing]}

    return router


def _parse_generation(service: Service, body: Generation) -> GenerationRequest:
    check_fixed(body.model_extra or {}, _FIXED_VALUES)
    width = height = None
    if body.size != "auto":
        if not (match := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", body.size)):
            raise unsupported("size", body.size, "auto or WIDTHxHEIGHT, such as 512x512")
        width, height = int(match[1]), int(match[2])
    service.limits.check_size(width, height)
    model = service.store.find(None if _OPENAI_MODEL.fullmatch(body.model) else body.model, "model")
    if model.defaults and model.defaults.frames:
        raise RequestError("model: this one makes videos, which /sdapi/v1/txt2img and img2img return", "model")
    settings = Settings(
        service.limits.checked_steps(body.num_inference_steps), body.sampler, width=width, height=height
    )
    first = Item(body.prompt, chosen_seed(body.seed), body.negative_prompt, body.guidance_scale)
    return GenerationRequest(model, settings, first, body.n, model.options.vae, model.options.refiner)


def _parse_edit(service: Service, body: Edit, image: bytes, mask: bytes | None) -> GenerationRequest:
    """The area to repaint is where the mask is transparent, or without a mask, where the picture is."""
    request, given = _parse_generation(service, body), decode_upload(image, "image")
    mask_source = given if mask is None else decode_upload(mask, "mask")
    alpha, picture = alpha_of(mask_source), open_picture(given)
    repainted = ImageOps.invert(alpha) if alpha else None if mask is None else open_mask(mask_source)
    settings, info = request.settings, request.model.info or service.store.initial.info
    if info is None:
        raise RequestError("the model is still loading; try again shortly", status=503)
    size = working_size(picture.size, settings.width, settings.height, info)
    service.limits.check_size(*size)
    picture, repainted = ImageOps.fit(picture, size), ImageOps.fit(repainted, size) if repainted else None
    sized = replace(settings, width=size[0], height=size[1])
    return replace(request, settings=replace(sized, init_image=picture, mask=repainted, strength=body.strength))


def _reply(task: ServerTask, body: Generation) -> dict[str, Any]:
    data = []
    for item, picture in task.finished():
        text = as_base64(picture, body.output_format, body.output_compression)
        # The server keeps no pictures, so a URL holds its picture.
        shown = {"url": f"data:image/{body.output_format};base64,{text}"} if body.response_format == "url" else None
        data.append({**(shown or {"b64_json": text}), "seed": item.seed})
    return {"created": int(time.time()), "data": data, "output_format": body.output_format}
