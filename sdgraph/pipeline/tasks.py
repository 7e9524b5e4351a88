"""Chooses among a family's diffusers pipelines: from text, img2img, inpainting, editing, and image to video."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import diffusers
from PIL import Image

from sdgraph._errors import InputError
from sdgraph.api.request import Settings

_SHARED_ATTRIBUTES = ("device", "_execution_device")  # `NetworkPlacer` overrides these in the first pipeline's class


def call_defaults(kind: Any) -> dict[str, Any]:
    return {key: value.default for key, value in inspect.signature(kind.__call__).parameters.items()}


def makes_video(pipeline: Any) -> bool:
    return "num_frames" in call_defaults(type(pipeline))


class Tasks:
    """The pipelines of one model. They share its networks, and so their graphs."""

    def __init__(self, pipeline: Any, picture_pipeline: str | None) -> None:
        """`picture_pipeline` names the class that takes a picture to edit, if `pipeline` doesn't."""
        self._pipeline, name, defaults = pipeline, type(pipeline).__name__, call_defaults(type(pipeline))
        self._is_video = makes_video(pipeline)
        if self._is_video and pipeline.config.get("expand_timesteps", True):  # only Wan's 5B model does both
            picture_pipeline = _sibling(name, "ImageToVideo")
        self._editing = name if "image" in defaults else picture_pipeline
        self.needs_picture = "ImageToVideo" in name or name.startswith("QwenImageEdit")
        self._img2img, self._inpainting = (_sibling(name, task) for task in ("Img2Img", "Inpaint"))
        self._edits_input = bool(self._editing) and not self._img2img  # as FLUX.1 Kontext does
        self._made: dict[str, Any] = {name: pipeline}

    @property
    def settings(self) -> set[str]:
        """The fields of `Settings` that some task takes."""
        taken = {"reference"} if self._editing and not self._is_video else set()
        taken |= {"init_image"} if self._img2img or self._edits_input else set()
        taken |= {"init_image", "strength"} if self._img2img else set()
        return taken | ({"init_image", "mask", "strength"} if self._inpainting else set())

    def draws_singly(self, settings: Settings) -> bool:
        """Whether the pipeline for this request takes only one prompt at a time."""
        has_picture = bool(settings.reference or (settings.init_image and self._edits_input))
        is_qwen_edit = has_picture and str(self._editing).startswith("QwenImageEdit")
        return self._is_video or is_qwen_edit or isinstance(self._pipeline, diffusers.ModularPipeline)

    @property
    def edits_input(self) -> bool:
        """Whether img2img without a mask takes its picture as a reference, and so has no strength."""
        return self._edits_input

    def choose(self, settings: Settings, keywords: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return the pipeline for a request, and its keywords with the pictures among them."""
        references, picture, count = list(settings.reference or ()), settings.init_image, len(keywords["prompt"])
        if picture is not None and settings.mask is None and self._edits_input:
            if settings.strength is not None:
                raise InputError("this model edits its picture by the prompt, and has no --strength without --mask")
            references, picture = [picture, *references], None
        if references and picture is not None:
            raise InputError("this model takes --reference only without --init-img and --mask; use txt2img")
        if picture is not None:
            if int(settings.step_count * (settings.strength or 0)) < 1:
                raise InputError(
                    f"a strength of {settings.strength} leaves none of {settings.steps} steps; raise either"
                )
            name = self._img2img if settings.mask is None else self._inpainting
            more: dict[str, Any] = {
                "image": [picture.resize(settings.size, Image.Resampling.LANCZOS)] * count,
                "strength": settings.strength,
            }
            more |= {} if settings.mask is None else {"mask_image": [settings.mask.resize(settings.size)] * count}
        elif references:
            name, more = self._editing, {"image": references[0] if self._is_video else references}
            self._require_vision_tower()
            if "Kontext" in str(name):  # it reads a list as one picture for each prompt
                if len(references) > 1:
                    raise InputError("FLUX.1 Kontext takes one picture; put several side by side in one")
                more = {"image": references * count}
        elif self.needs_picture:
            command = "img2vid" if self._is_video else "img2img"
            raise InputError(f"this model works from a picture; use {command} with --init-img, or pass init_image")
        else:
            name, more = type(self._pipeline).__name__, {}
        if name is None:
            raise InputError(f"diffusers has no img2img for {type(self._pipeline).__name__}; give a --mask")
        pipeline = self._made.get(name) or self._made.setdefault(name, self._with_our_networks(name))
        if "max_area" in call_defaults(type(pipeline)):  # without it, Kontext draws a megapixel whatever the size
            more["max_area"] = settings.size[0] * settings.size[1]
        if "output_resolution" in call_defaults(type(pipeline)):  # Qwen-Image 2.1 resizes references to this, squared
            more["output_resolution"] = round((settings.size[0] * settings.size[1]) ** 0.5)
        return pipeline, {**keywords, **more}

    def _require_vision_tower(self) -> None:
        """Qwen-Image's editors and MiniMax H3 show their pictures to the text encoder too."""
        language = getattr(self._pipeline.text_encoder, "model", None)
        if getattr(language, "visual", True) is None and not str(self._editing).startswith("Flux"):
            raise InputError(
                "this text encoder's file has no vision tower, so it can't see a picture; take its .safetensors file"
            )

    def _with_our_networks(self, name: str) -> Any:
        first, kind = self._pipeline, getattr(diffusers, name)
        known = {**first.config, **first.components, "processor": getattr(first, "processor", None)}
        pipeline = kind(**{key: known[key] for key in inspect.signature(kind).parameters if key in known})
        members = {key: getattr(first, key) for key in _SHARED_ATTRIBUTES} | {"__module__": kind.__module__}
        pipeline.__class__, pipeline.progress_bar = type(name, (kind,), members), first.progress_bar
        return pipeline


def _sibling(name: str, task: str) -> str | None:
    """diffusers names the img2img class of `FluxPipeline` `FluxImg2ImgPipeline`, and so on."""
    sibling = f"{name.removesuffix('Pipeline')}{task}Pipeline"
    return sibling if sibling in dir(diffusers) else None
