"""The families of transformer models that load from separate files.

A family is an entry of `FAMILIES`. Each of its networks also needs a kind in `contents.py`, and a builder in
`models/builders`. This module imports no torch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from .contents import Part, parts_in
from .spec import Defaults
from .weight_files import tensor_entries

Shapes = Mapping[str, tuple[int, ...]]  # of a transformer's weights, by their keys without the file's prefix


class Companion(NamedTuple):
    """A network that a transformer needs."""

    component: str  # its name in diffusers' pipeline
    kind: str
    usual_file: str
    width: int | None = None  # an encoder's hidden size, or a VAE's latent channels. None allows any.
    # If this isn't 0, it replaces `width`: the transformer's text input is this many of the encoder's hidden states.
    layers_joined: int = 0
    settings: Mapping[str, Any] = {}  # for its builder: what its file doesn't show

    def width_for(self, transformer: Part) -> int | None:
        return transformer.width // self.layers_joined if self.layers_joined else self.width


@dataclass(frozen=True)
class Family:
    label: str
    kind: str  # of its transformer
    pipeline: str  # a class of diffusers, or of `models/modular_pipelines.py`
    companions: tuple[Companion, ...]
    defaults: Defaults
    scheduler: Mapping[str, Any]  # for FlowMatchEulerDiscreteScheduler. MiniMax H3 takes only the shift from it.
    when: Callable[[Shapes], bool] = lambda shapes: True  # whether a transformer of that kind is of this family
    options: Mapping[str, Any] = field(default_factory=dict)  # for the pipeline's constructor
    keywords: Mapping[str, Any] = field(default_factory=dict)  # for every call of the pipeline
    picture_pipeline: str | None = None  # the class that edits or animates a picture, if `pipeline` doesn't
    edits: bool = False  # `--init-img` is a reference to edit, since the family has no img2img pipeline
    distilled_sigmas: tuple[float, ...] = ()  # the noise levels for a request with exactly this many steps
    takes_second_expert: bool = False
    needs_second_expert: bool = False


def _has(key: str) -> Callable[[Shapes], bool]:
    return lambda shapes: key in shapes


def _wan_inputs(channels: int) -> Callable[[Shapes], bool]:
    return lambda shapes: shapes["patch_embedding.weight"][1:2] == (channels,)


_AE = Companion("vae", "vae", "ae.safetensors", 16, settings={"scaling_factor": 0.3611, "shift_factor": 0.1159})
_FLUX_COMPANIONS = (
    Companion("text_encoder", "clip", "clip_l.safetensors", 768),
    Companion("text_encoder_2", "t5", "t5xxl_fp16.safetensors", layers_joined=1),
    _AE,
)
_FLUX2_VAE = Companion("vae", "flux2_vae", "flux2-vae.safetensors", 32)
_QWEN_VAE = Companion("vae", "wan_vae", "qwen_image_vae.safetensors", 16, settings={"for_pictures": True})
_UMT5 = Companion("text_encoder", "umt5", "umt5_xxl_fp8_e4m3fn_scaled.safetensors", layers_joined=1)
_WAN_COMPANIONS = _UMT5, Companion("vae", "wan_vae", "wan_2.1_vae.safetensors", 16)
_DYNAMIC_SHIFT = {"use_dynamic_shifting": True}
_QWEN_SHIFT = _DYNAMIC_SHIFT | {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}

_QWEN_IMAGE = Family(
    "Qwen-Image",
    "qwen_image",
    "QwenImagePipeline",
    (Companion("text_encoder", "qwen2_vl", "qwen_2.5_vl_7b_fp8_scaled.safetensors", layers_joined=1), _QWEN_VAE),
    Defaults(1328, 4.0, "euler", steps=20),
    _QWEN_SHIFT,
    picture_pipeline="QwenImageEditPlusPipeline",
)
_FLUX3 = Family(
    "FLUX 3 klein base",
    "flux3",
    "Flux3Pipeline",
    (Companion("text_encoder", "qwen3_vl", "qwen3vl_4b_int8_convrot.safetensors", layers_joined=8), _FLUX2_VAE),
    Defaults(1024, 3.5, "euler", steps=50),
    {"shift": 6.93},
    edits=True,
)

# A transformer belongs to the first family of its kind whose `when` holds. The defaults are those of ComfyUI's
# templates, or of diffusers. Where a distilled model has the same keys as its base model, they are the distilled one's.
# `Defaults` begins with the height, the guidance scale and the sampler. `refiner_start` is 1 - timestep / 1000.
FAMILIES = (
    Family(
        "FLUX.1 dev",
        "flux",
        "FluxPipeline",
        _FLUX_COMPANIONS,
        Defaults(1024, 3.5, "euler", steps=20),
        _DYNAMIC_SHIFT,
        when=_has("guidance_in.in_layer.weight"),
        picture_pipeline="FluxKontextPipeline",
    ),
    Family(
        "FLUX.1 schnell",
        "flux",
        "FluxPipeline",
        _FLUX_COMPANIONS,
        Defaults(1024, None, "euler", steps=4),
        {"shift": 1.0},
        keywords={"max_sequence_length": 256},
    ),
    Family(
        "FLUX.2 dev",
        "flux2",
        "Flux2Pipeline",
        (Companion("text_encoder", "mistral", "mistral_3_small_flux2_bf16.safetensors", layers_joined=3), _FLUX2_VAE),
        Defaults(1024, 4.0, "euler", steps=20),
        _DYNAMIC_SHIFT,
        when=_has("guidance_in.in_layer.weight"),
        edits=True,
    ),
    Family(
        "FLUX.2 klein",
        "flux2",
        "Flux2KleinPipeline",
        (
            Companion("text_encoder", "qwen3", "qwen_3_4b.safetensors or qwen_3_8b.safetensors", layers_joined=3),
            _FLUX2_VAE,
        ),
        Defaults(1024, 1.0, "euler", steps=4),
        _DYNAMIC_SHIFT,
        edits=True,
    ),
    replace(
        _FLUX3,
        label="FLUX 3 klein",
        pipeline="Flux3DistilledPipeline",
        defaults=Defaults(1024, None, "euler", steps=16),
        when=_has("ref_time_in.in_layer.weight"),
    ),
    _FLUX3,
    Family(
        "Z-Image",
        "z_image",
        "ZImagePipeline",
        (Companion("text_encoder", "qwen3", "qwen_3_4b.safetensors", layers_joined=1), _AE),
        Defaults(1024, 0.0, "euler", steps=8),
        {"shift": 3.0},
    ),
    replace(
        _QWEN_IMAGE,
        label="Qwen-Image-Edit 2511",
        pipeline="QwenImageEditPlusPipeline",
        defaults=Defaults(1024, 4.0, "euler", steps=40),
        when=_has("__index_timestep_zero__"),  # an empty tensor, by which ComfyUI marks this model
        edits=True,
    ),
    _QWEN_IMAGE,
    Family(
        "Qwen-Image 2.1",
        "qwen_image21",
        "QwenImage21Pipeline",
        (
            Companion("text_encoder", "qwen3_vl", "qwen3vl_8b_int8_convrot.safetensors", layers_joined=1),
            _QWEN_VAE._replace(usual_file="qwen_image_2.1_vae_bf16.safetensors", width=64),
        ),
        Defaults(1024, 1.0, "euler", steps=25),
        _QWEN_SHIFT,
        edits=True,
    ),
    Family(
        "Krea 2",
        "krea2",
        "Krea2Pipeline",
        (Companion("text_encoder", "qwen3_vl", "qwen3vl_4b_fp8_scaled.safetensors", layers_joined=1), _QWEN_VAE),
        Defaults(1024, 0.0, "euler", steps=8),
        _DYNAMIC_SHIFT,
        options={"is_distilled": True},
    ),
    Family(
        "SD 3.5",
        "sd3",
        "StableDiffusion3Pipeline",
        (
            Companion("text_encoder", "clip", "clip_l.safetensors", 768, settings={"projects": True}),
            Companion("text_encoder_2", "clip", "clip_g.safetensors", 1280, settings={"projects": True, "is_g": True}),
            Companion("text_encoder_3", "t5", "t5xxl_fp16.safetensors", layers_joined=1),
            Companion(
                "vae", "vae", "sd3.5_vae.safetensors", 16, settings={"scaling_factor": 1.5305, "shift_factor": 0.0609}
            ),
        ),
        Defaults(1024, 4.0, "euler", steps=20),
        {"shift": 3.0},
    ),
    Family(
        "Wan text to video",
        "wan",
        "WanPipeline",
        _WAN_COMPANIONS,
        Defaults(480, 5.0, "unipc", steps=30, width=832, frames=81, fps=16, refiner_start=0.125),
        {"shift": 5.0},
        when=_wan_inputs(16),
        takes_second_expert=True,
    ),
    Family(
        "Wan 2.1 image to video",
        "wan",
        "WanImageToVideoPipeline",
        (*_WAN_COMPANIONS, Companion("image_encoder", "clip_vision", "clip_vision_h.safetensors", 1280)),
        Defaults(480, 5.0, "unipc", steps=20, width=832, frames=81, fps=16),
        {"shift": 5.0},
        when=_has("img_emb.proj.0.weight"),
    ),
    Family(
        "Wan 2.2 image to video",
        "wan",
        "WanImageToVideoPipeline",
        _WAN_COMPANIONS,
        Defaults(480, 3.5, "euler", steps=20, width=832, frames=81, fps=16, refiner_start=0.1),
        {"shift": 5.0},
        when=_wan_inputs(36),
        takes_second_expert=True,
        needs_second_expert=True,
    ),
    Family(
        "Wan 2.2 5B",
        "wan",
        "WanPipeline",
        (_UMT5, Companion("vae", "wan_vae", "wan2.2_vae.safetensors", 48)),
        Defaults(704, 5.0, "unipc", steps=20, width=1280, frames=121, fps=24),
        {"shift": 5.0},
        options={"expand_timesteps": True},
    ),
    Family(
        "LTX-2",
        "ltx2",
        "LTX2Pipeline",
        (
            Companion("text_encoder", "gemma3", "gemma_3_12B_it_fp4_mixed.safetensors", 3840),
            Companion("connectors", "ltx2_connectors", "ltx-2-19b-embeddings_connector_dev_bf16.safetensors"),
            Companion("vae", "ltx2_vae", "LTX2_video_vae_bf16.safetensors"),
            Companion("audio_vae", "ltx2_audio_vae", "LTX2_audio_vae_bf16.safetensors"),
            Companion("vocoder", "ltx2_vocoder", "LTX2_audio_vae_bf16.safetensors"),
        ),
        Defaults(512, 1.0, "euler", steps=8, width=768, frames=121, fps=24),
        _DYNAMIC_SHIFT | {"base_shift": 0.95, "max_shift": 2.05, "base_image_seq_len": 1024, "shift_terminal": 0.1},
        distilled_sigmas=(1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875),
    ),
    Family(
        "MiniMax H3",
        "h3",
        "MiniMaxH3Pipeline",
        (
            Companion("text_encoder", "qwen3_vl", "qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors", layers_joined=1),
            Companion("vae", "h3_vae", "minimax_h3_video_vae_fp16.safetensors", 24),
            Companion("audio_vae", "h3_audio_vae", "minimax_h3_audio_vae_fp32.safetensors"),
        ),
        Defaults(480, None, "res_multistep", steps=20, width=864, frames=124, fps=24),
        {"shift": 12.0},
    ),
)


def transformer_in(path: Path) -> Part | None:
    """The file's transformer, if it is of one of the families."""
    return next((part for part in parts_in(path) if any(part.kind == family.kind for family in FAMILIES)), None)


def family_of(transformer: Part) -> Family:
    entries, prefix = tensor_entries(transformer.path), transformer.prefix
    shapes = {key.removeprefix(prefix): entry.shape for key, entry in entries.items() if key.startswith(prefix)}
    return next(family for family in FAMILIES if family.kind == transformer.kind and family.when(shapes))
