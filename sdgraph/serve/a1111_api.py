"""The part of A1111's API that makes pictures."""

from __future__ import annotations

import asyncio
import itertools
import json
import time
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from PIL import Image
from pydantic import BaseModel

from sdgraph._errors import SdgraphError
from sdgraph.api import a1111_names
from sdgraph.api.infotext import sampler_label
from sdgraph.api.infotext_reading import parse, text_of
from sdgraph.host.files import write_new
from sdgraph.host.logs import warn_once
from sdgraph.jobs.picture_files import encode, natural_format
from sdgraph.jobs.record import PICTURE_NAME, numbered
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import SCHEDULES

from .a1111_fields import Img2Img, Txt2Img
from .a1111_options import Options
from .a1111_request import has_pictures, parse_request
from .a1111_upscaling import Upscale, parse_upscale
from .errors import RequestError
from .replies import as_base64, preview_of, wait_for
from .service import Service
from .task import ServerTask
from .uploads import open_upload

API = "a1111"


class _Upload(BaseModel):
    image: str


def routes(service: Service) -> APIRouter:
    router, store = APIRouter(prefix="/sdapi/v1"), service.store
    options = Options(store.initial, store.initial.options.vae)

    def tasks() -> list[ServerTask]:
        return [task for task in service.scheduler.tasks() if task.api == API]

    async def generate(body: Txt2Img, request: Request) -> Response:
        if body.save_images and not body.send_images and store.folders.out is None:
            raise RequestError("save_images: this server has no --outdir, so send_images must be true", "save_images")
        task = await service.admit(API, lambda: parse_request(body, options, store, service.limits), has_pictures(body))
        if not body.override_settings_restore_afterwards:
            await asyncio.to_thread(set_options, body.override_settings)
        await wait_for(task, service, request)
        reply = await asyncio.to_thread(_reply, task, body, store.folders.out)
        return Response(reply, media_type="application/json")

    @router.post("/txt2img")
    async def txt2img(body: Txt2Img, request: Request) -> Response:
        return await generate(body, request)

    @router.post("/img2img")
    async def img2img(body: Img2Img, request: Request) -> Response:
        return await generate(body, request)

    @router.post("/extra-single-image")
    async def upscale(body: Upscale, request: Request) -> dict[str, str]:
        task = await service.admit(API, lambda: parse_upscale(body, options, store, service.limits), True)
        await wait_for(task, service, request)
        if not (results := task.finished()):
            raise RequestError("the request was interrupted before the picture was enlarged", status=409)
        image = await asyncio.to_thread(lambda: as_base64(task.request.postprocess(results[0][1])))
        return {"html_info": "", "image": image}

    @router.get("/progress")
    def progress(skip_current_image: bool = False) -> dict[str, Any]:
        return _progress(tasks(), with_preview=not skip_current_image)

    @router.post("/interrupt")
    def interrupt() -> dict[str, Any]:
        for task in [task for task in tasks() if task.started] or tasks()[:1]:
            service.scheduler.cancel(task)
        return {}

    @router.post("/png-info")
    def png_info(body: _Upload) -> Response:
        text = text_of(open_upload(body.image, "image"))
        reply = {"info": text, "items": {}, "parameters": parameters_of(text) if text else {}}
        return Response(json.dumps(reply), media_type="application/json")

    @router.get("/options")
    def get_options() -> dict[str, Any]:
        return options.as_json(store)

    @router.post("/options")
    def set_options(given: dict[str, Any]) -> None:
        nonlocal options
        options = options.changed(given, store)
        store.current = options.model

    return router


def parameters_of(text: str) -> dict[str, str]:
    """Parse a picture's parameters text into the fields that A1111's /png-info returns."""
    read = parse(text)
    fields = {"Prompt": read.prompt, "Negative prompt": read.negative_prompt, **read.fields}
    for key in ("Size", "Hires resize"):
        width, _, height = fields.get(key, "").partition("x")
        fields |= {f"{key}-1": width, f"{key}-2": height} if height else {}
    sampler, schedule = a1111_names.sampler_named(fields.get("Sampler", "")) or ("", None)
    if schedule in SCHEDULES:  # older texts have both in one name, as in "DPM++ 2M Karras"
        fields |= {"Sampler": SAMPLERS[sampler].label, "Schedule type": SCHEDULES[schedule]}
    return fields


def _reply(task: ServerTask, body: Txt2Img, outdir: str | None) -> str:
    results, settings, first = task.finished(), task.settings, task.items[0]
    width, height = settings.size
    info = {
        "prompt": first.prompt,
        "negative_prompt": first.negative_prompt,
        "seed": first.seed,
        "all_prompts": [item.prompt for item, _ in results],
        "all_negative_prompts": [item.negative_prompt for item, _ in results],
        "all_seeds": [item.seed for item, _ in results],
        "subseed": first.second_seed if first.variation_strength else -1,
        "subseed_strength": first.variation_strength or 0,
        "all_subseeds": [item.second_seed if item.variation_strength else -1 for item, _ in results],
        "infotexts": [picture.info["parameters"] for _, picture in results],
        "width": width,
        "height": height,
        "steps": settings.steps or (task.model.info and task.model.info.defaults.steps),
        "sampler_name": sampler_label(settings, task.model.info),
        "cfg_scale": first.scale,
        "denoising_strength": settings.hires_strength if settings.hires_scale else settings.strength,
        "clip_skip": settings.clip_skip or task.model.options.clip_skip or 1,
        "batch_size": body.batch_size,
        "sd_model_name": task.model.path.stem,
        "sd_model_hash": task.model.hash,
        "index_of_first_image": 0,
        "interrupted": task.cancelled,
    }
    # What a client sent may hold NaN, which JSON doesn't have.
    parameters = json.loads(json.dumps(dict(body)), parse_constant=lambda _: None)
    if isinstance(body, Img2Img) and not body.include_init_images:
        parameters |= {"init_images": None, "mask": None}
    pictures = [task.request.postprocess(picture) for _, picture in results]
    if body.save_images:
        _save(pictures, outdir)
    images = [as_base64(picture) for picture in pictures if body.send_images]
    return json.dumps({"images": images, "parameters": parameters, "info": json.dumps(info)})


def _save(pictures: list[Image.Image], outdir: str | None) -> None:
    if outdir is None:  # several clients always ask for it, and use the pictures in the reply
        return warn_once("a request asks to save its pictures; they are saved only if the server has --outdir")
    try:
        first = max((number + 1 for number, _ in numbered(Path(outdir), PICTURE_NAME)), default=0)
        for picture in pictures:
            kind = natural_format(picture)
            write_new(encode(picture, kind), (Path(outdir, f"{number:05}.{kind}") for number in itertools.count(first)))
    except OSError as error:
        raise SdgraphError(f"can't save a picture: {error.strerror or error}") from error


def _progress(tasks: list[ServerTask], with_preview: bool) -> dict[str, Any]:
    """Return the reply of /progress, which describes the oldest request."""
    fraction, seconds, step, preview = 0.0, 0.0, (0, 0), None
    if tasks and (started := tasks[0].started):
        fraction, seconds, step = tasks[0].progress, time.monotonic() - started, tasks[0].step
        preview = preview_of(tasks[0]) if with_preview else None
    state = {"skipped": False, "interrupted": False, "stopping_generation": False, "job": "", "job_no": 0}
    return {
        "progress": fraction,
        "eta_relative": seconds / fraction - seconds if fraction else 0.0,
        "state": {**state, "job_count": len(tasks), "sampling_step": step[0], "sampling_steps": step[1]},
        "current_image": preview,
        "textinfo": None,
    }
