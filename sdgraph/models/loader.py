"""From a single-file checkpoint to the libraries' networks."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sdgraph._errors import InputError
from sdgraph.formats.spec import FAMILY_NAMES, ModelSpec, TextSpec, VaeSpec

from . import keymap
from .checkpoint import Weights, count_numbered, read_weights, under
from .filling import Dtypes, Storage, fill, mismatch, missing, prune, refuse_unused
from .infer import identify, infer_spec, text_weights
from .kinds import wrong_kind
from .model import Model, alphas_cumprod
from .networks import build_unet, build_vae
from .spellings import original_names, original_vae
from .text_encoder import TextEncoder, build_clip, layers_kept

log = logging.getLogger("sdgraph")

_ZERO_SNR_ALPHA = 1e-6  # a schedule whose last alphas_cumprod is below this has zero terminal SNR


class VaeFile(NamedTuple):
    path: Path
    weights: Weights  # by their original names

    @classmethod
    def read(cls, path: Path) -> VaeFile:
        """Read a standalone VAE in the original or the diffusers layout, or the VAE inside a full checkpoint."""
        weights = read_weights(path)
        vae = original_vae(under(weights, keymap.VAE_PREFIX) or weights)
        if "decoder.conv_in.weight" not in vae:
            raise wrong_kind(path, weights, "a VAE")
        return cls(path, vae)


def load_checkpoint(
    path: Path,
    spec: ModelSpec | None,
    dtypes: Callable[[ModelSpec], Dtypes],
    clip_skip: int | None = None,
    vae: VaeFile | None = None,
) -> Model:
    """Without a spec, the architecture is read from the shapes. `vae` replaces the checkpoint's, if it has one."""
    return assemble(read_weights(path), path, spec, dtypes, clip_skip, vae)


def assemble(
    weights: Weights,
    path: Path,
    spec: ModelSpec | None,
    dtypes: Callable[[ModelSpec], Dtypes],
    clip_skip: int | None,
    vae: VaeFile | None = None,
) -> Model:
    weights = original_names(weights)
    family = identify(weights, path)
    vae = vae or VaeFile(path, under(weights, keymap.VAE_PREFIX))
    if not vae.weights:
        raise InputError(f"{path} was saved without a VAE; pass one with --vae")
    if spec is None:
        others = {key: value for key, value in weights.items() if not key.startswith(keymap.VAE_PREFIX)}
        spec = infer_spec(others | {keymap.VAE_PREFIX + key: v for key, v in vae.weights.items()}, family, path)
        log.info("no yaml given: read %s as %s from its shapes", path.name, spec.label)
    elif spec.family != family:
        raise InputError(
            f"{path} is an {FAMILY_NAMES[family]} checkpoint, but the yaml describes {spec.label}; "
            "pass the yaml that belongs to it, or leave --config out"
        )
    alphas = _stored_schedule(weights, spec)
    spec = _apply_marker_keys(spec, weights, alphas)
    types = dtypes(spec)
    encoders = [_text_encoder(weights, text, types.text, clip_skip, path) for text in spec.text]
    if (width := sum(encoder.token_embedding.embedding_dim for encoder in encoders)) != spec.unet.context_dim:
        raise mismatch(path, f"its text encoder is {width} wide, and context_dim is {spec.unet.context_dim}")
    unet = _unet(weights, spec, types.unet, path)
    alphas = alphas_cumprod(spec) if alphas is None else alphas
    return Model(spec, path, unet, load_vae(vae, spec.vae, types.vae), encoders, alphas, "v_pred" in weights)


def _apply_marker_keys(spec: ModelSpec, weights: Weights, alphas: np.ndarray | None) -> ModelSpec:
    """Update the spec from what the checkpoint itself shows: v prediction, zero terminal SNR, or an LCM's input."""
    if "v_pred" in weights:
        spec = replace(spec, prediction="v")
    if "ztsnr" in weights or (alphas is not None and alphas[-1] < _ZERO_SNR_ALPHA):
        spec = spec.with_zero_snr()
    guidance = weights.get(f"{keymap.UNET_PREFIX}time_embed.cond_proj.weight")
    return spec if guidance is None else spec.with_guidance_input(guidance.shape[-1])


def load_vae(file: VaeFile, spec: VaeSpec, storage: Storage) -> nn.Module:
    with torch.device("meta"):
        vae = build_vae(spec)
    names = {key: keymap.vae_key(key, len(spec.widths)) for key in vae.state_dict()}
    fill(vae, {key: (f"the VAE's {name}", file.weights.get(name)) for key, name in names.items()}, storage, file.path)
    refuse_unused(file.weights, names.values(), ("encoder.", "decoder."), file.path)
    return vae


def _unet(weights: Weights, spec: ModelSpec, storage: Storage, path: Path) -> nn.Module:
    with torch.device("meta"):
        unet = build_unet(spec.unet)
    names = {key: keymap.UNET_PREFIX + keymap.unet_key(key, spec.unet) for key in unet.state_dict()}

    def pick(name: str) -> Tensor | None:
        averaged = "model_ema." + name.removeprefix("model.").replace(".", "")
        return weights.get(averaged if spec.use_ema and averaged in weights else name)

    stored = [key for key, name in names.items() if pick(name) is not None]
    if len(stored) < len(names):
        prune(unet, stored)
    fill(unet, {key: (names[key], pick(names[key])) for key in unet.state_dict()}, storage, path)
    if len(stored) < len(names):
        log.info("%s is a pruned model: its UNet has %d of %d weights", path.name, len(stored), len(names))
    blocks = tuple(keymap.UNET_PREFIX + block for block in ("input_blocks", "middle_block", "output_blocks"))
    refuse_unused(weights, names.values(), blocks, path)
    return unet


def _text_encoder(all_weights: Weights, spec: TextSpec, storage: Storage, skip: int | None, path: Path) -> TextEncoder:
    weights, is_clip = text_weights(all_weights, spec.kind), spec.kind == "clip"

    def find(key: str) -> tuple[str, Tensor | None]:
        name, third = (key, None) if is_clip else keymap.open_clip_key(key)
        value = weights.get(name)
        return f"the text encoder's {name}", value if value is None or third is None else value.tensor_split(3)[third]

    def matrix(name: str, value: Tensor | None) -> Tensor:
        if value is None or value.ndim != 2:
            raise missing(path, [name])
        return value

    stored = count_numbered(weights, "encoder.layers." if is_clip else "transformer.resblocks.")
    vocabulary, width = matrix(*find("embeddings.token_embedding.weight")).shape
    hidden = matrix(*find("encoder.layers.0.mlp.fc1.weight")).shape[0]
    with torch.device("meta"):
        clip = build_clip(width, layers_kept(spec, stored, skip), hidden, vocabulary, quick_gelu=is_clip)
    needs_norm = spec.final_norm or spec.pooled
    keys = [key for key in clip.state_dict() if needs_norm or not key.startswith("final_layer_norm")]
    fill(clip, {key: find(key) for key in keys}, storage, path)
    projection = matrix("text_projection", weights.get("text_projection")).to(storage.dtype) if spec.pooled else None
    return TextEncoder(clip, spec, stored, skip, projection).eval()


def _stored_schedule(weights: Weights, spec: ModelSpec) -> np.ndarray | None:
    """As in the original code, a schedule stored in the checkpoint replaces the yaml's."""
    stored = weights.get("denoiser.sigmas" if spec.family == "sdxl" else "alphas_cumprod")
    if stored is not None and stored.shape == (spec.timesteps,):
        values = stored.double().numpy()
        values = 1 / (1 + values**2) if spec.family == "sdxl" else values
        if ((values >= 0) & (values < 1)).all() and (np.diff(values) < 0).all():
            return values
        log.warning("the checkpoint's noise schedule is damaged; using the one computed from the yaml")
    return None
