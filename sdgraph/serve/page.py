"""The web page's files, and the routes behind it."""

from __future__ import annotations

import asyncio
import hashlib
import re
import secrets
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, FastAPI, Request, Response
from fastapi import Path as PathParameter
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from sdgraph.api import control
from sdgraph.api.infotext_reading import parse, text_of
from sdgraph.api.options import short_name
from sdgraph.api.request import LONGEST_PROMPT
from sdgraph.api.upscalers import UPSCALERS
from sdgraph.formats.spec import Defaults
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import SCHEDULES

from .a1111_upscaling import networks
from .access import Access
from .errors import RequestError
from .page_jobs import PageJobs
from .page_request import PageImg2Img, PageTxt2Img
from .page_reuse import differences, request_from
from .request_log import RequestLog
from .service import Service
from .uploads import MAX_PIXELS, open_upload

_STATIC = Path(__file__).with_name("static")
_COOKIE = "sdgraph_visitor"
_COOKIE_SECONDS = 400 * 86_400  # the most that browsers allow
_STAGE_KEYS = ("stage", "backend", "captures", "replays", "eager_calls", "shape")
_FALLBACK_KEYS = ("stage", "from", "to", "error", "fix")


def _visitor(request: Request, response: Response) -> str:
    """Return the browser's cookie, or a new one. Each reply renews it, since the pictures are found only by it."""
    cookie = request.cookies.get(_COOKIE, "")
    cookie = cookie if re.fullmatch(r"[0-9a-f]{32}", cookie) else secrets.token_hex(16)
    # With "strict", a link from another site would arrive without the cookie, and a new one would replace it.
    response.set_cookie(_COOKIE, cookie, max_age=_COOKIE_SECONDS, httponly=True, samesite="lax")
    return cookie


Visitor = Annotated[str, Depends(_visitor)]
JobName = Annotated[str, PathParameter(pattern=r"^\w{1,64}$")]
Text = Annotated[str, Body()]


class _RevalidatedFiles(StaticFiles):
    """After an upgrade, a browser must not mix its cached scripts with the new page."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"
        return response


def mount(app: FastAPI, service: Service, access: Access, jobs: PageJobs, request_log: RequestLog) -> None:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    def index() -> Response:
        return FileResponse(_STATIC / "index.html", headers={"Cache-Control": "no-cache"})

    @router.post("/page/key")
    def key(request: Request, response: Response) -> None:
        """Only a request with the right key gets here. Without a path, the cookie is sent only to /page/."""
        if access.key:
            name, value = access.page_cookie(request.headers)
            response.set_cookie(name, value, max_age=30 * 86_400, path=None, httponly=True, samesite="strict")

    @router.get("/page/choices")
    def choices(_: Visitor, model: str = "") -> dict[str, Any]:
        return _choices(service, model)

    _add_job_routes(router, service, jobs, request_log)
    _add_picture_routes(router, jobs)
    app.include_router(router)
    app.mount("/static", _RevalidatedFiles(directory=_STATIC))


def _add_job_routes(router: APIRouter, service: Service, jobs: PageJobs, request_log: RequestLog) -> None:
    async def start(body: PageTxt2Img, name: str, visitor: str, request: Request) -> None:
        if await asyncio.to_thread(jobs.store.has_job, visitor, name):  # the page got no reply, and has sent it again
            return
        task = await jobs.prepare(body)

        def log_end(_: object) -> None:
            request_log.write(
                request.state.id, "JOB", request.url.path, 200, task.outcome, time.monotonic() - task.accepted
            )

        if await asyncio.to_thread(jobs.start, visitor, name, body, task):
            task.done.add_done_callback(log_end)

    @router.post("/page/txt2img/{name}")
    async def txt2img(body: PageTxt2Img, name: JobName, visitor: Visitor, request: Request) -> None:
        await start(body, name, visitor, request)

    @router.post("/page/img2img/{name}")
    async def img2img(body: PageImg2Img, name: JobName, visitor: Visitor, request: Request) -> None:
        await start(body, name, visitor, request)

    @router.post("/page/cancel/{name}")
    def cancel(name: JobName, visitor: Visitor) -> None:
        jobs.cancel(visitor, name)

    @router.get("/page/state")
    def state(visitor: Visitor, seen: str = "") -> dict[str, Any]:
        """The list of the visitor's pictures is sent only if its `version` differs from `seen`."""
        statuses = jobs.statuses(visitor)  # first, since it saves the finished pictures
        version = hashlib.sha256(" ".join(jobs.store.picture_names(visitor)).encode()).hexdigest()[:16]
        return {
            "jobs": statuses,
            "version": version,
            "pictures": None if seen == version else list(map(_with_settings, jobs.store.pictures(visitor))),
            "deleted": len(jobs.store.deleted_names(visitor)),
            "why_full": jobs.why_full(visitor),
            "activity": service.activity(),
            **_report_tables(service),
        }


def _add_picture_routes(router: APIRouter, jobs: PageJobs) -> None:
    store = jobs.store

    def find(visitor: str, name: str) -> dict[str, Any]:
        picture = store.picture(visitor, name)
        if picture is None or not (store.picture_folder / picture["name"]).is_file():
            raise RequestError("there is no such picture", status=404)
        return picture

    def settings_in(text: str, visitor: str) -> dict[str, Any]:
        """A picture that the visitor made here has its own request, with the input pictures."""
        request, fields = request_from(text), parse(text).fields
        if stored := store.request_for(visitor, text):
            # These differ between the pictures of one job.
            others = {key: fields.get(key, value) for key, value in stored.get("other_settings", {}).items()}
            request = stored | {"seed": fields["Seed"], "other_settings": others}
        return {"text": text, "fields": fields, "request": request}

    @router.get("/page/pictures/{name}")
    def picture(name: str, visitor: Visitor) -> Response:
        path = store.picture_folder / find(visitor, name)["name"]
        return FileResponse(path, headers={"Cache-Control": "private, max-age=86400"})

    @router.delete("/page/pictures/{name}")
    def delete(name: str, visitor: Visitor) -> None:
        store.delete(visitor, name)

    @router.post("/page/undelete")
    def undelete(visitor: Visitor) -> dict[str, str]:
        """Bring back the picture that was deleted last."""
        if not (names := store.deleted_names(visitor)):
            raise RequestError("no picture was deleted in the last day", status=404)
        store.undelete(visitor, names[-1])
        return {"name": names[-1]}

    @router.get("/page/settings/{name}")
    def settings_of_stored(name: str, visitor: Visitor) -> dict[str, Any]:
        return settings_in(find(visitor, name)["text"], visitor)

    @router.post("/page/settings")
    def settings_of_upload(image: Annotated[str, Body(embed=True)], visitor: Visitor) -> dict[str, Any]:
        return settings_in(text_of(open_upload(image, "image")), visitor)

    @router.post("/page/differences/txt2img")
    async def txt2img_differences(text: Text, request: PageTxt2Img) -> list[str]:
        task = await jobs.prepare(request)
        return await asyncio.to_thread(differences, text, task.request)

    @router.post("/page/differences/img2img")
    async def img2img_differences(text: Text, request: PageImg2Img) -> list[str]:
        return await txt2img_differences(text, request)


def _with_settings(picture: dict[str, Any]) -> dict[str, Any]:
    read = parse(picture.pop("text"))
    return picture | {"prompt": read.prompt, "negative_prompt": read.negative_prompt, "fields": read.fields}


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
        "has_default_refiner": model.options.refiner is not None,
        "has_model_folder": store.folders.ckpt is not None,
        "factor": model.info.factor if model.info else 8,
        "defaults": asdict(defaults) | {"sampler": SAMPLERS[defaults.sampler or "euler"].label},
        "limits": asdict(service.limits) | {"prompt": LONGEST_PROMPT, "pixels": MAX_PIXELS},
        "samplers": [sampler.label for sampler in SAMPLERS.values()],
        "schedules": list(SCHEDULES.values()),
        "upscalers": [*UPSCALERS.values(), *networks(store).names()],
        "preprocessors": list(control.LABELS.values()),
        "models": models.names(),
        "refiners": store.refiners().names(),
        "vaes": store.vaes().names(),
        "controlnets": store.controlnets().names(),
        "loras": list(store.loras().values()),
        "embeddings": list(dict.fromkeys(short_name(str(path)) for path in store.embeddings())),
    }


def _report_tables(service: Service) -> dict[str, Any]:
    workers, clean = service.status()["workers"], service.store.without_paths

    def rows(kind: str, keys: tuple[str, ...]) -> list[list[str]]:
        return [[one["device"], *(clean(str(entry[key])) for key in keys)] for one in workers for entry in one[kind]]

    return {"stages": rows("stages", _STAGE_KEYS), "fallbacks": rows("fallbacks", _FALLBACK_KEYS)}
