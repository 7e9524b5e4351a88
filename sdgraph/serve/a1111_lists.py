"""The routes that A1111's clients call to fill their menus."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import psutil
from fastapi import APIRouter

from sdgraph.api.control import A1111_RESOLUTION, LABELS, PREPROCESSORS, RESOLUTIONS, Number
from sdgraph.api.upscalers import UPSCALERS
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import SCHEDULES

from .a1111_controlnet import MAX_UNITS, MODULES
from .a1111_upscaling import networks
from .model_store import ModelStore

_EMPTY_LISTS = ("hypernetworks", "prompt-styles", "face-restorers", "realesrgan-models", "extensions")
_REFRESH_ROUTES = ("checkpoints", "vae", "loras", "embeddings")  # no-ops, since every request lists the folders anew


def routes(store: ModelStore) -> APIRouter:
    router, lists = APIRouter(), _Lists(store)
    answers: dict[str, Callable[[], Any]] = {
        **{f"/sdapi/v1/{name}": lambda: [] for name in _EMPTY_LISTS},
        "/sdapi/v1/samplers": lists.samplers,
        "/sdapi/v1/schedulers": _schedulers,
        "/sdapi/v1/upscalers": lists.upscalers,
        "/sdapi/v1/latent-upscale-modes": lambda: [{"name": name} for name in UPSCALERS.values() if "Latent" in name],
        "/sdapi/v1/sd-models": lists.models,
        "/sdapi/v1/sd-vae": lists.vaes,
        "/sdapi/v1/loras": lists.loras,
        "/sdapi/v1/embeddings": lists.embeddings,
        "/sdapi/v1/scripts": lambda: {"txt2img": ["controlnet"], "img2img": ["controlnet"]},
        "/sdapi/v1/script-info": _script_info,
        "/sdapi/v1/cmd-flags": lambda: {"api": True},
        "/sdapi/v1/memory": _memory,
        "/internal/ping": lambda: {},
        "/queue/status": lambda: {},  # Krita's test of the connection
        "/controlnet/version": lambda: {"version": 3},
        "/controlnet/settings": lambda: {"control_net_unit_count": MAX_UNITS},
        "/controlnet/model_list": lambda: {"model_list": store.controlnets().names()},
        "/controlnet/module_list": _modules,
        "/controlnet/control_types": lists.control_types,
    }
    for path, answer in answers.items():
        router.add_api_route(path, answer, name=path.rpartition("/")[2], response_model=None)
    for name in _REFRESH_ROUTES:
        router.add_api_route(f"/sdapi/v1/refresh-{name}", lambda: None, methods=["POST"], name=f"refresh {name}")
    return router


class _Lists:
    def __init__(self, store: ModelStore) -> None:
        self._store = store

    def samplers(self) -> list[dict[str, Any]]:
        names = self._store.current.capabilities.samplers
        return [{"name": SAMPLERS[name].label, "aliases": [name], "options": {}} for name in names]

    def models(self) -> list[dict[str, Any]]:
        unknown = {"hash": None, "sha256": None, "config": None}
        models = self._store.models()
        names = [(models.name_of(path, path.name), models.name_of(path, path.stem)) for path in models]
        return [{"title": title, "model_name": name, "filename": title, **unknown} for title, name in names]

    def vaes(self) -> list[dict[str, Any]]:
        vaes = self._store.vaes()
        return [dict.fromkeys(("model_name", "filename"), vaes.name_of(path, path.name)) for path in vaes]

    def loras(self) -> list[dict[str, Any]]:
        names = self._store.loras()
        return [{"name": name, "alias": name, "path": path.name, "metadata": {}} for path, name in names.items()]

    def embeddings(self) -> dict[str, Any]:
        unread = {"step": None, "sd_checkpoint": None, "sd_checkpoint_name": None, "shape": 0, "vectors": 0}
        return {"loaded": {path.stem: unread for path in self._store.embeddings()}, "skipped": {}}

    def upscalers(self) -> list[dict[str, Any]]:
        """The files aren't opened, so each has A1111's default scale."""
        names = ["None", *(name for name in UPSCALERS.values() if "Latent" not in name), *networks(self._store).names()]
        return [{"name": name, "model_name": None, "model_path": None, "model_url": None, "scale": 4} for name in names]

    def control_types(self) -> dict[str, Any]:
        lists = {"module_list": MODULES, "model_list": ["None", *self._store.controlnets().names()]}
        return {"control_types": {"All": {**lists, "default_option": "none", "default_model": "None"}}}


def _schedulers() -> list[dict[str, Any]]:
    labels = {"automatic": "Automatic", **SCHEDULES}
    return [{"name": name, "label": label, "aliases": None} for name, label in labels.items()]


def _script_info() -> list[dict[str, Any]]:
    return [{"name": "controlnet", "is_alwayson": True, "is_img2img": kind, "args": []} for kind in (False, True)]


def _modules() -> dict[str, Any]:
    sliders: dict[str, list[Any]] = {name: [] for name in MODULES}
    for name, preprocessor in PREPROCESSORS.items():
        # Clients take the sliders as processor_res, threshold_a and threshold_b, in that order.
        resolution = Number("Resolution", A1111_RESOLUTION, *RESOLUTIONS) if preprocessor.package else None
        numbers = [resolution, *preprocessor.numbers] if resolution or preprocessor.numbers else []
        sliders[LABELS[name]] = [
            one and {"name": one.name, "value": one.default, "min": one.low, "max": one.high} for one in numbers
        ]
    details = {name: {"model_free": False, "sliders": sliders[name]} for name in MODULES}
    return {"module_list": MODULES, "module_detail": details}


def _memory() -> dict[str, Any]:
    memory = psutil.virtual_memory()
    ram = {"free": memory.available, "used": memory.total - memory.available, "total": memory.total}
    return {"ram": ram, "cuda": {"error": "unavailable"}}
