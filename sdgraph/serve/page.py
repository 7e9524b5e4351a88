"""The web page's files, and the routes behind it. A job's body is an A1111 request."""

from __future__ import annotations

import re
import secrets
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi import Path as PathParameter
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from sdgraph.api.options import short_name
from sdgraph.api.request import LONGEST_PROMPT, UPSCALERS
from sdgraph.formats.spec import Defaults
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import SCHEDULES

from .a1111_fields import Img2Img, Txt2Img
from .a1111_options import Options
from .a1111_request import has_pictures, parse_request
from .errors import RequestError
from .replies import preview_of
from .request_log import RequestLog
from .service import Service
from .task import GenerationRequest
from .uploads import MAX_PIXELS
from .visitors import PageJob, Visitors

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
JobName = Annotated[str, PathParameter(pattern=r"^\w{1,64}$")]


def mount(app: FastAPI, service: Service, folder: Path, request_log: RequestLog) -> None:
    router, visitors = APIRouter(include_in_schema=False), Visitors(folder)

    async def start(body: Txt2Img, name: str, cookie: str, request: Request) -> None:
        options = Options(service.store.current, service.store.initial.options.vae)
        task = await service.admit("page", lambda: _parse(body, options, service), has_pictures(body))
        if not visitors.add(cookie, name, task):
            return service.scheduler.cancel(task)

        def log_end(_: object) -> None:
            request_log.write(
                request.state.id, "JOB", request.url.path, 200, task.outcome, time.monotonic() - task.accepted
            )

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
        """`edition` is a version of the visitor's picture list. The list is sent only if it differs from `seen`."""
        visitor = visitors.find(cookie)
        version = f"{len(visitor.pictures)}-{next(reversed(visitor.pictures), '')}"
        return {
            "jobs": [_job_status(service, name, job) for name, job in visitor.jobs.items()],
            "edition": version,
            "pictures": None if seen == version else list(visitor.pictures.values()),
            "activity": service.activity(),
            **_report_tables(service),
        }

    @router.get("/page/pictures/{name}")
    def picture(name: str, cookie: Cookie) -> Response:
        if (path := visitors.file(cookie, name)) is None:
            raise RequestError("there is no such picture", status=404)
        return FileResponse(path, headers={"Cache-Control": "private, max-age=86400"})

    @router.delete("/page/pictures/{name}")
    def remove(name: str, cookie: Cookie) -> None:
        visitors.remove(cookie, name)

    app.include_router(router)
    app.mount("/static", StaticFiles(directory=_STATIC))


def _parse(body: Txt2Img, options: Options, service: Service) -> GenerationRequest:
    request = parse_request(body, options, service.store, service.limits)
    if request.model.capabilities.follows_markup:
        return request
    # This pipeline refuses prompt weights, and A1111's syntax would read every bracket of a sentence as one.
    return replace(request, settings=replace(request.settings, prompt_syntax="auto"))


def _choices(service: Service, name: str) -> dict[str, Any]:
    """Return the menus, defaults and limits that the page shows for a model."""
    store = service.store
    model = store.find(name, "model")
    defaults = model.defaults or Defaults()
    models = store.models()
    return {
        "model": models.name_of(model.path),
        "is_native": model.capabilities.settings is None,  # the page then shows every field
        "has_defaults": model.defaults is not None,
        "factor": model.info.factor if model.info else 8,
        "defaults": asdict(defaults) | {"sampler": SAMPLERS[defaults.sampler or "euler"].label},
        "limits": asdict(service.limits) | {"prompt": LONGEST_PROMPT, "pixels": MAX_PIXELS},
        "samplers": [sampler.label for sampler in SAMPLERS.values()],
        "schedules": list(SCHEDULES.values()),
        "upscalers": list(UPSCALERS.values()),
        "models": models.names(),
        "refiners": store.refiners().names(),
        "vaes": store.vaes().names(),
        "controlnets": store.controlnets().names(),
        "loras": list(store.loras().values()),
        "embeddings": list(dict.fromkeys(short_name(str(path)) for path in store.embeddings())),
    }


def _job_status(service: Service, name: str, job: PageJob) -> dict[str, Any]:
    clean = service.store.without_paths
    status = {"name": name, "count": job.count, "made": len(job.saved), "outcome": job.outcome}
    status |= {"warnings": list(map(clean, job.warnings)), "error": job.error and clean(str(job.error))}
    if task := job.task:
        status |= {"is_running": bool(task.running), "progress": task.progress, "step": task.step}
        status |= {"activity": service.activity(task), "preview": preview_of(task) if task.running else None}
    return status


def _report_tables(service: Service) -> dict[str, Any]:
    workers, clean = service.status()["workers"], service.store.without_paths

    def rows(kind: str, keys: tuple[str, ...]) -> list[list[str]]:
        return [[one["device"], *(clean(str(entry[key])) for key in keys)] for one in workers for entry in one[kind]]

    return {"stages": rows("stages", _STAGE_KEYS), "fallbacks": rows("fallbacks", _FALLBACK_KEYS)}
