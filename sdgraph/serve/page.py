"""The web page's files, and the routes behind it. A job's body is an A1111 request."""

from __future__ import annotations

import re
import secrets
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi import Path as Part
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from sdgraph.api.options import short_name
from sdgraph.api.request import LONGEST_PROMPT, UPSCALERS
from sdgraph.formats.spec import Defaults
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import SCHEDULES

from .a1111_canvas import Canvas
from .a1111_fields import Img2Img, Txt2Img
from .a1111_options import Options
from .a1111_order import has_pictures, order_of
from .errors import Refusal
from .replies import preview_of
from .request_log import RequestLog
from .service import Service
from .task import Order
from .uploads import MOST_PIXELS
from .visitors import Job, Visitors

_STATIC = Path(__file__).with_name("static")
_COOKIE, _COOKIE_SECONDS = "sdgraph_visitor", 30 * 86_400
_STAGE_KEYS = ("stage", "backend", "captures", "replays", "eager_calls", "shape")
_FALLBACK_KEYS = ("stage", "from", "to", "error", "fix")


def _cookie(request: Request, response: Response) -> str:
    cookie = request.cookies.get(_COOKIE, "")
    if not re.fullmatch(r"[0-9a-f]{32}", cookie):
        cookie = secrets.token_hex(16)
        response.set_cookie(_COOKIE, cookie, max_age=_COOKIE_SECONDS, httponly=True, samesite="strict")
    return cookie


Cookie = Annotated[str, Depends(_cookie)]
JobName = Annotated[str, Part(pattern=r"^\w{1,64}$")]


def mount(app: FastAPI, service: Service, folder: Path, lines: RequestLog) -> None:
    router, visitors = APIRouter(include_in_schema=False), Visitors(folder)

    async def start(body: Txt2Img, name: str, cookie: str, request: Request) -> None:
        options = Options(service.store.current, service.store.first.options.vae)
        task, canvas = await service.admit("page", lambda: _order(body, options, service), has_pictures(body))
        if not visitors.add(cookie, name, task, canvas):
            return service.scheduler.cancel(task)

        def log_end(done: Any) -> None:
            outcome = "failed" if done.exception() else "cancelled" if task.cancelled else "done"
            lines.write(request.state.id, "JOB", request.url.path, 200, outcome, time.monotonic() - task.accepted)

        task.done.add_done_callback(log_end)

    @router.get("/")
    def index() -> Response:
        return FileResponse(_STATIC / "index.html", headers={"Cache-Control": "no-cache"})

    @router.get("/page/choices")
    def choices(_: Cookie, model: str = "") -> dict[str, Any]:
        return _choices(service, model)

    @router.post("/page/txt2img/{name}")
    async def txt2img(body: Txt2Img, name: JobName, cookie: Cookie, request: Request) -> None:
        await start(body, name, cookie, request)

    @router.post("/page/img2img/{name}")
    async def img2img(body: Img2Img, name: JobName, cookie: Cookie, request: Request) -> None:
        await start(body, name, cookie, request)

    @router.post("/page/cancel/{name}")
    def cancel(name: JobName, cookie: Cookie) -> None:
        if (job := visitors.find(cookie).jobs.get(name)) and (task := job.task):
            service.scheduler.cancel(task)

    @router.get("/page/state")
    def state(cookie: Cookie, seen: str = "") -> dict[str, Any]:
        """The pictures are listed only if they aren't those that the page has `seen`."""
        visitor = visitors.find(cookie)
        edition = f"{len(visitor.pictures)}-{next(reversed(visitor.pictures), '')}"
        return {
            "jobs": [_job(service, name, job) for name, job in visitor.jobs.items()],
            "edition": edition,
            "pictures": None if seen == edition else list(visitor.pictures.values()),
            "activity": service.activity(),
            **_tables(service),
        }

    @router.get("/page/pictures/{name}")
    def picture(name: str, cookie: Cookie) -> Response:
        if (path := visitors.file(cookie, name)) is None:
            raise Refusal("there is no such picture", status=404)
        return FileResponse(path, headers={"Cache-Control": "private, max-age=86400"})

    @router.delete("/page/pictures/{name}")
    def remove(name: str, cookie: Cookie) -> None:
        visitors.remove(cookie, name)

    app.include_router(router)
    app.mount("/static", StaticFiles(directory=_STATIC))


def _order(body: Txt2Img, options: Options, service: Service) -> tuple[Order, Canvas | None]:
    """diffusers' own pipelines refuse weights, and in A1111's syntax every bracket of a sentence would be one."""
    order, canvas = order_of(body, options, service)
    if not order.model.is_native:
        order = replace(order, settings=replace(order.settings, prompt_syntax="auto"))
    return order, canvas


def _choices(service: Service, name: str) -> dict[str, Any]:
    store = service.store
    model = store.find(name, "model")
    defaults = model.info.defaults if model.info else Defaults()
    files = {"refiners": store.refiners, "vaes": store.vaes, "loras": store.loras, "embeddings": store.embeddings}
    files |= {"models": store.paths, "controlnets": lambda: store.controlnets() + store.ip_adapters()}
    return {
        "model": short_name(str(model.path)),
        "is_native": model.is_native,
        "is_loaded": model.info is not None,
        "factor": model.info.factor if model.info else 8,
        "defaults": asdict(defaults) | {"sampler": SAMPLERS[defaults.sampler or "euler"].label},
        "limits": asdict(service.limits) | {"prompt": LONGEST_PROMPT, "pixels": MOST_PIXELS},
        "samplers": [sampler.label for sampler in SAMPLERS.values()],
        "schedules": list(SCHEDULES.values()),
        "upscalers": list(UPSCALERS.values()),
        **{kind: list(dict.fromkeys(short_name(str(path)) for path in paths())) for kind, paths in files.items()},
    }


def _job(service: Service, name: str, job: Job) -> dict[str, Any]:
    clean = service.store.without_paths
    facts = {"name": name, "count": job.count, "made": len(job.saved), "outcome": job.outcome}
    facts |= {"warnings": list(map(clean, job.warnings)), "error": job.error and clean(str(job.error))}
    if task := job.task:
        facts |= {"is_running": bool(task.running), "progress": task.progress, "step": task.step}
        facts |= {"activity": service.activity(task), "preview": preview_of(task) if task.running else None}
    return facts


def _tables(service: Service) -> dict[str, Any]:
    workers, clean = service.status()["workers"], service.store.without_paths

    def rows(kind: str, keys: tuple[str, ...]) -> list[list[str]]:
        return [[one["device"], *(clean(str(entry[key])) for key in keys)] for one in workers for entry in one[kind]]

    return {"stages": rows("stages", _STAGE_KEYS), "fallbacks": rows("fallbacks", _FALLBACK_KEYS)}
