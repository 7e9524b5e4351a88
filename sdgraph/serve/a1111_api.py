"""The part of A1111's API that makes pictures, and the lists that its clients ask for first."""

from __future__ import annotations

import asyncio
import json
import time
from typing import Any

from fastapi import APIRouter, Request, Response

from sdgraph.api.infotext import sampler_label
from sdgraph.api.request import Item, Settings
from sdgraph.formats.spec import Defaults
from sdgraph.sampling.samplers import SAMPLERS

from .a1111_canvas import Canvas, prepare
from .a1111_fields import (
    SCHEDULERS,
    Img2Img,
    Txt2Img,
    fixed_options,
    refuse_other_options,
    refuse_unsupported,
    sampling,
)
from .replies import encoded, wait_for
from .service import Service, chosen_seed
from .task import ServerTask

API = "a1111"


def routes(service: Service) -> APIRouter:
    router, store = APIRouter(prefix="/sdapi/v1"), service.store

    async def generate(body: Txt2Img, request: Request) -> Response:
        task, canvas = await asyncio.to_thread(_submit, service, body)
        await wait_for(task, service, request)
        return Response(await asyncio.to_thread(_reply, task, body, canvas), media_type="application/json")

    @router.post("/txt2img")
    async def txt2img(body: Txt2Img, request: Request) -> Response:
        return await generate(body, request)

    @router.post("/img2img")
    async def img2img(body: Img2Img, request: Request) -> Response:
        return await generate(body, request)

    @router.get("/progress")
    def progress() -> dict[str, Any]:
        return _progress([task for task in service.scheduler.tasks() if task.api == API])

    @router.post("/interrupt")
    def interrupt() -> dict[str, Any]:
        tasks = [task for task in service.scheduler.tasks() if task.api == API]
        for task in [task for task in tasks if task.started] or tasks[:1]:
            service.scheduler.cancel(task)
        return {}

    @router.get("/samplers")
    def samplers() -> list[dict[str, Any]]:
        return [{"name": sampler.label, "aliases": [name], "options": {}} for name, sampler in SAMPLERS.items()]

    @router.get("/schedulers")
    def schedulers() -> list[dict[str, Any]]:
        return [{"name": name, "label": label, "aliases": None} for name, label in SCHEDULERS.items()]

    @router.get("/sd-models")
    def models() -> list[dict[str, Any]]:
        unknown = {"hash": None, "sha256": None, "config": None}
        return [{"title": p.name, "model_name": p.stem, "filename": p.name, **unknown} for p in store.paths()]

    @router.get("/loras")
    def loras() -> list[dict[str, Any]]:
        return [{"name": path.stem, "alias": path.stem, "path": path.name, "metadata": {}} for path in store.loras()]

    @router.get("/options")
    def options() -> dict[str, Any]:
        return {"sd_model_checkpoint": store.current.path.name, **fixed_options(store)}

    @router.post("/options")
    def set_options(given: dict[str, Any]) -> None:
        refuse_other_options(given, store)
        store.current = store.find(given.get("sd_model_checkpoint"), "sd_model_checkpoint")

    return router


def _submit(service: Service, body: Txt2Img) -> tuple[ServerTask, Canvas | None]:
    refuse_unsupported(body)
    overrides = body.override_settings or {}
    refuse_other_options(overrides, service.store)
    model = service.store.find(overrides.get("sd_model_checkpoint"), "sd_model_checkpoint")
    service.check_size(body.width, body.height)
    side = model.info.defaults.size if model.info else Defaults.size
    width, height = body.width or side, body.height or side
    canvas = prepare(body, (width, height), service.limits.side) if isinstance(body, Img2Img) else None
    settings = Settings(
        min(Settings.steps, service.limits.steps) if body.steps is None else body.steps,
        **sampling(body, model),
        height=height,
        width=width,
        prompt_syntax="a1111",
        init_image=canvas.picture if canvas else None,
        mask=canvas.mask if canvas else None,
        strength=body.denoising_strength if canvas else None,
    )
    scale = body.cfg_scale if model.is_native or "cfg_scale" in body.model_fields_set else None
    first = Item(body.prompt, chosen_seed(body.seed), body.negative_prompt or "", scale)
    return service.submit(API, model, settings, first, body.batch_size * body.n_iter), canvas


def _reply(task: ServerTask, body: Txt2Img, canvas: Canvas | None) -> str:
    made, settings, first = task.finished(), task.settings, task.items[0]
    info = {
        "prompt": first.prompt,
        "negative_prompt": first.negative_prompt,
        "seed": first.seed,
        "all_prompts": [item.prompt for item, _ in made],
        "all_negative_prompts": [item.negative_prompt for item, _ in made],
        "all_seeds": [item.seed for item, _ in made],
        "infotexts": [picture.info["parameters"] for _, picture in made],
        "width": settings.width,
        "height": settings.height,
        "steps": settings.steps,
        "sampler_name": sampler_label(settings, task.model.info),
        "cfg_scale": first.scale,
        "denoising_strength": settings.strength,
        "batch_size": body.batch_size,
        "sd_model_name": task.model.path.stem,
        "sd_model_hash": task.model.hash.get(),
        "index_of_first_image": 0,
        "interrupted": task.cancelled,
    }
    parameters = body.model_dump()
    if isinstance(body, Img2Img) and not body.include_init_images:
        parameters |= {"init_images": None, "mask": None}
    images = [encoded(canvas.finish(picture) if canvas else picture) for _, picture in made if body.send_images]
    return json.dumps({"images": images, "parameters": parameters, "info": json.dumps(info)})


def _progress(tasks: list[ServerTask]) -> dict[str, Any]:
    """That of the oldest request."""
    fraction, seconds, step = 0.0, 0.0, (0, 0)
    if tasks and (started := tasks[0].started):
        fraction, seconds, step = tasks[0].progress, time.monotonic() - started, tasks[0].step
    state = {"skipped": False, "interrupted": False, "job": "", "job_no": 0, "job_count": len(tasks)}
    return {
        "progress": fraction,
        "eta_relative": seconds / fraction - seconds if fraction else 0.0,
        "state": {**state, "sampling_step": step[0], "sampling_steps": step[1]},
        "current_image": None,
        "textinfo": None,
    }
