"""`sdgraph.load` and `sdgraph.load_upscaler`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sdgraph._errors import InputError
from sdgraph.api.extras import require
from sdgraph.api.frontend import Frontend
from sdgraph.api.options import ModelOptions, checked_loras, weights_file
from sdgraph.runtime.runner import GraphRunner

from .opening import load_pipeline, open_runner
from .supervision import Supervision

if TYPE_CHECKING:
    from sdgraph.pipeline.upscaling import Upscaler

PathLike = str | os.PathLike[str]


def load(
    ckpt: PathLike | None = None,
    config: PathLike | None = None,
    *,
    device: Any = "auto",
    use_graph: bool = True,
    backend: str = "auto",
    precision: str = "auto",
    strict: bool = False,
    capture: str = "blocking",
    max_memory: float | None = None,
    vae: PathLike | None = None,
    audio_vae: PathLike | None = None,
    text_encoder: PathLike | Iterable[PathLike] | None = None,
    tokenizer: PathLike | None = None,
    models_dir: PathLike | None = None,
    loras: Iterable[Any] = (),
    lora_dir: PathLike | None = None,
    embeddings_dir: PathLike | None = None,
    upscaler_dir: PathLike | None = None,
    controlnet: PathLike | Iterable[PathLike] | None = None,
    ip_adapter: PathLike | Iterable[PathLike] | None = None,
    image_encoder: PathLike | Iterable[PathLike] | None = None,
    refiner: PathLike | None = None,
    refiner_loras: Iterable[Any] = (),
    zero_snr: bool = False,
    clip_skip: int | None = None,
    text_device: str | None = None,
    vae_device: str | None = None,
    solver_device: str | None = None,
    supervised: bool = False,
    capture_timeout: float = Supervision.capture_timeout,
    step_timeout: float = Supervision.step_timeout,
) -> Frontend:
    """Load a checkpoint, a transformer's file, a diffusers folder or `hf:owner/repo[/file]`, or else the demo model.

    With `supervised`, the model lives in a worker process, which is restarted if it crashes or hangs.
    """
    options = ModelOptions(
        ckpt=_name(ckpt),
        config=_name(config),
        vae=_name(vae),
        audio_vae=_name(audio_vae),
        text_encoders=_names(text_encoder),
        tokenizer=_name(tokenizer),
        models_dir=_name(models_dir),
        loras=tuple((str(path), strength) for path, strength in checked_loras(loras)),
        lora_dir=_name(lora_dir),
        embeddings_dir=_name(embeddings_dir),
        upscaler_dir=_name(upscaler_dir),
        controlnets=_names(controlnet),
        ip_adapters=_names(ip_adapter),
        image_encoders=_names(image_encoder),
        refiner=_name(refiner),
        refiner_loras=tuple((str(path), strength) for path, strength in checked_loras(refiner_loras)),
        zero_snr=zero_snr,
        clip_skip=clip_skip,
        device=str(device),
        text_device=text_device,
        vae_device=vae_device,
        solver_device=solver_device,
        backend=backend if use_graph or backend != "auto" else "eager",
        precision=precision,
        strict=strict,
        capture=capture,
        max_memory=max_memory,
    ).checked()
    if supervised:
        from .remote import RemotePipeline

        return RemotePipeline(options, Supervision(capture_timeout, step_timeout, has_flags=False))
    return load_pipeline(options, open_runner(options))


def load_upscaler(
    path: PathLike, *, device: Any = "auto", use_graph: bool = True, backend: str = "auto", strict: bool = False
) -> Upscaler:
    """Load an upscaler network such as ESRGAN from a file or `hf:owner/repo/file`. This needs the package spandrel."""
    file = weights_file(_name(path) or "")
    require("spandrel", "an upscaler network")
    runner = GraphRunner(device, backend if use_graph or backend != "auto" else "eager", strict)
    from sdgraph.pipeline.upscaling import Upscaler  # it imports torch, after the runner has set the device's variables

    return Upscaler(file, runner)


def _name(path: PathLike | None) -> str | None:
    if not (path is None or isinstance(path, (str, os.PathLike))):
        raise InputError(f"a file's name must be text or a path, not a {type(path).__name__}")
    return None if path is None else os.fspath(path)


def _names(paths: PathLike | Iterable[PathLike] | None) -> tuple[str, ...]:
    several = paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    return tuple(name for path in several if (name := _name(path)))
