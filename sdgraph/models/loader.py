"""Builds the networks on the meta device and hands them the mapped weights: no initialisation, no copy."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sdgraph._errors import InputError
from sdgraph.formats.spec import ModelSpec, TextSpec, VaeSpec

from . import keymap
from .checkpoint import Weights, read_weights
from .infer import count_numbered, identify, infer_spec, text_weights, under
from .mapped_layers import keep_mapped
from .model import Model, alphas_cumprod
from .networks import build_unet, build_vae
from .text_encoder import TextEncoder, build_clip, layers_used

log = logging.getLogger("sdgraph")

_FAMILY_NAMES = {"sd1": "SD 1.x", "sd2": "SD 2.x", "sdxl": "SDXL"}
_OLD_ATTENTION_NAMES = {".to_q.": ".query.", ".to_k.": ".key.", ".to_v.": ".value.", ".to_out.0.": ".proj_attn."}


@dataclass(frozen=True)
class Storage:
    dtype: torch.dtype = torch.float32
    is_mapped: bool = False  # large layers read the file, whatever its type


@dataclass(frozen=True)
class Dtypes:
    text: Storage = Storage()
    unet: Storage = Storage()
    vae: Storage = Storage()


def load_checkpoint(
    path: Path, spec: ModelSpec | None, dtypes: Callable[[ModelSpec], Dtypes], clip_skip: int | None = None
) -> Model:
    """Load a single-file checkpoint. Without a spec, the architecture is read from the shapes."""
    return assemble(read_weights(path), path, spec, dtypes, clip_skip)


def assemble(
    weights: Weights, path: Path, spec: ModelSpec | None, dtypes: Callable[[ModelSpec], Dtypes], clip_skip: int | None
) -> Model:
    family, inferred = identify(weights, path), spec is None
    if spec is None:
        spec = infer_spec(weights, family, path)
        log.info("no yaml given: read %s as %s from its shapes", path.name, _FAMILY_NAMES[family])
    elif spec.family != family:
        raise InputError(
            f"{path} is an {_FAMILY_NAMES[family]} checkpoint, but the yaml describes {_FAMILY_NAMES[spec.family]}; "
            "pass the yaml that belongs to it, or leave --config out"
        )
    if "v_pred" in weights:
        spec = replace(spec, prediction="v")
    types = dtypes(spec)
    encoders = [_text_encoder(weights, text, types.text, clip_skip, path) for text in spec.text]
    if (width := sum(encoder.token_embedding.embedding_dim for encoder in encoders)) != spec.unet.context_dim:
        raise _mismatch(path, f"its text encoder is {width} wide, and context_dim is {spec.unet.context_dim}")
    unet = _unet(weights, spec, types.unet, path)
    vae = _vae(under(weights, keymap.VAE_PREFIX), spec.vae, types.vae, path, keymap.VAE_PREFIX)
    assumed = inferred and family == "sd2" and "v_pred" not in weights
    return Model(spec, path, unet, vae, encoders, _schedule(weights, spec), assumed)


def load_vae(path: Path, spec: VaeSpec, storage: Storage) -> nn.Module:
    """Load a VAE on its own, in the original or the diffusers layout, or out of a whole checkpoint."""
    weights = read_weights(path)
    weights = under(weights, keymap.VAE_PREFIX) or weights
    if "decoder.conv_in.weight" not in weights:
        raise InputError(f"{path} is not a VAE; pass a VAE file to --vae")
    if "decoder.conv_norm_out.weight" in weights:
        for new, old in _OLD_ATTENTION_NAMES.items():
            weights = {key.replace(old, new): value for key, value in weights.items()}
        weights = {keymap.vae_key(key, spec): value for key, value in weights.items()}
    return _vae(weights, spec, storage, path, "")


def _mismatch(path: Path, detail: str) -> InputError:
    return InputError(f"{path} doesn't match the yaml or model: {detail}. Pass the right --config, or leave it out")


def _fill(module: nn.Module, found: dict[str, tuple[str, Tensor | None]], storage: Storage, path: Path) -> None:
    """`found` gives, for each of the module's weights, its name in the file and its value."""
    state = {}
    for key, wanted in module.state_dict().items():
        name, value = found.get(key, (key, None))
        if value is None:
            continue
        if value.shape != wanted.shape and value.squeeze().shape != wanted.squeeze().shape:  # 1x1 conv or linear
            raise _mismatch(path, f"{name} has shape {list(value.shape)}, not {list(wanted.shape)}")
        state[key] = value.reshape(wanted.shape)
    if missing := [name for name, value in found.values() if value is None]:
        raise InputError(
            f"{path} is missing {len(missing)} weight(s), such as {missing[0]}. "
            "It is incomplete, or the yaml is for another model: download it again, or pass the right --config"
        )
    if storage.is_mapped:
        keep_mapped(module, state)
    state = {key: value.to(storage.dtype).contiguous() for key, value in state.items()}
    module.load_state_dict(state, strict=False, assign=True)
    module.eval().requires_grad_(False)


def _refuse_unused(stored: Iterable[str], used: Iterable[str], blocks: tuple[str, ...], path: Path) -> None:
    """A yaml with too few blocks would otherwise run part of the network without a word."""
    if extra := sorted(key for key in set(stored) - set(used) if key.startswith(blocks)):
        raise _mismatch(path, f"{len(extra)} weight(s) have no place in it, such as {extra[0]}")


def _unet(weights: Weights, spec: ModelSpec, storage: Storage, path: Path) -> nn.Module:
    with torch.device("meta"):
        unet = build_unet(spec.unet)
    names = {key: keymap.UNET_PREFIX + keymap.unet_key(key, spec.unet) for key in unet.state_dict()}

    def pick(name: str) -> Tensor | None:
        averaged = "model_ema." + name.removeprefix("model.").replace(".", "")
        return weights.get(averaged if spec.use_ema and averaged in weights else name)

    _fill(unet, {key: (name, pick(name)) for key, name in names.items()}, storage, path)
    blocks = tuple(keymap.UNET_PREFIX + block for block in ("input_blocks", "middle_block", "output_blocks"))
    _refuse_unused(weights, names.values(), blocks, path)
    return unet


def _vae(weights: Weights, spec: VaeSpec, storage: Storage, path: Path, prefix: str) -> nn.Module:
    with torch.device("meta"):
        vae = build_vae(spec)
    names = {key: keymap.vae_key(key, spec) for key in vae.state_dict()}
    _fill(vae, {key: (prefix + name, weights.get(name)) for key, name in names.items()}, storage, path)
    _refuse_unused(weights, names.values(), ("encoder.", "decoder."), path)
    return vae


def _text_encoder(all_weights: Weights, spec: TextSpec, storage: Storage, skip: int | None, path: Path) -> TextEncoder:
    weights, is_clip = text_weights(all_weights, spec.kind), spec.kind == "clip"

    def find(key: str) -> tuple[str, Tensor | None]:
        name, third = (key, None) if is_clip else keymap.open_clip_key(key)
        value = weights.get(name)
        return f"the text encoder's {name}", value if value is None or third is None else value.tensor_split(3)[third]

    def matrix(name: str, value: Tensor | None) -> Tensor:
        if value is None or value.ndim != 2:
            raise InputError(f"{path} is missing {name}. It is incomplete: download it again")
        return value

    stored = count_numbered(weights, "encoder.layers." if is_clip else "transformer.resblocks.")
    used = layers_used(spec, stored, skip)
    vocabulary, width = matrix(*find("embeddings.token_embedding.weight")).shape
    hidden = matrix(*find("encoder.layers.0.mlp.fc1.weight")).shape[0]
    with torch.device("meta"):
        clip = build_clip(width, max(used, stored) if spec.pooled else used, hidden, vocabulary, quick_gelu=is_clip)
    needs_norm = spec.final_norm or spec.pooled
    keys = [key for key in clip.state_dict() if needs_norm or not key.startswith("final_layer_norm")]
    _fill(clip, {key: find(key) for key in keys}, storage, path)
    projection = matrix("text_projection", weights.get("text_projection")).to(storage.dtype) if spec.pooled else None
    return TextEncoder(clip, spec, used, projection).eval()


def _schedule(weights: Weights, spec: ModelSpec) -> np.ndarray:
    """As in the original code, a schedule stored in the checkpoint replaces the yaml's."""
    stored = weights.get("denoiser.sigmas" if spec.family == "sdxl" else "alphas_cumprod")
    if stored is not None and stored.shape == (spec.timesteps,):
        values = stored.double().numpy()
        values = 1 / (1 + values**2) if spec.family == "sdxl" else values
        if ((values > 0) & (values < 1)).all() and (np.diff(values) < 0).all():
            return values
        log.warning("the checkpoint's noise schedule is damaged; using the one computed from the yaml")
    return alphas_cumprod(spec)
