"""Builds one of diffusers' pipelines from the separate files that people download. The weights stay in those files."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from sdgraph._errors import InputError
from sdgraph.formats.contents import KINDS, Part
from sdgraph.formats.families import Family
from sdgraph.quantized.formats import HALF_FORMATS, Parts
from sdgraph.quantized.tensor import QuantizedWeight
from sdgraph.runtime.weights.weight import release_pages

from .builders import BUILDERS
from .checkpoint import read_weights, under
from .vocabularies import tokenizer_for

_FEWEST_MAPPED_VALUES = 1 << 20


def load_from_files(
    family: Family, parts: Mapping[str, Part], tokenizer_folder: Path | None, dtype: torch.dtype
) -> Any:
    """`parts` has the network for each of the pipeline's components."""
    kind = getattr(diffusers, family.pipeline)
    components: dict[str, Any] = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(**family.scheduler)}
    for name, part in parts.items():
        if part.role == "text encoder":
            components[name.replace("text_encoder", "tokenizer")] = tokenizer_for(part, tokenizer_folder)
    for name, part in parts.items():
        components[name] = load_network(part, family.vae if part.role == "VAE" else {}, dtype)
    for name in (name for name, part in parts.items() if part.role == "text encoder"):
        words = len(components[name].get_input_embeddings().weight)
        if (known := len(components[name.replace("text_encoder", "tokenizer")])) > words:
            raise InputError(f"{parts[name].path} knows {words} tokens, and its tokenizer {known}; check --tokenizer")
    return kind(**{name: part for name, part in components.items() if name in inspect.signature(kind).parameters})


def load_network(part: Part, settings: Mapping[str, Any], dtype: torch.dtype) -> nn.Module:
    label, weights = KINDS[part.kind].label, under(read_weights(part.path), part.prefix)
    try:
        state, make = BUILDERS[part.kind](weights, settings)
        with _parameters_on_meta():
            network: nn.Module = make()
    except (LookupError, ValueError, RuntimeError, ZeroDivisionError, AssertionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
        raise _unknown_variant(part, label, reason) from error
    # Older versions of transformers keep CLIP's weights one level down.
    holder = network.text_model if isinstance(vars(network)["_modules"].get("text_model"), nn.Module) else network
    assert isinstance(holder, nn.Module)
    wanted = holder.state_dict()
    for keys, verb in ((wanted.keys() - state.keys(), "lacks"), (state.keys() - wanted.keys(), "has no place for")):
        if keys:
            raise _unknown_variant(
                part, label, f"sdgraph's network {verb} {len(keys)} of the weights, such as {min(keys)}"
            )
    for key, like in wanted.items():
        if [side for side in state[key].shape if side != 1] != [side for side in like.shape if side != 1]:
            raise _unknown_variant(part, label, f"{key} has shape {list(state[key].shape)}, not {list(like.shape)}")
        layer = holder.get_submodule(key.rpartition(".")[0])
        state[key] = _as_used(
            state[key], like, dtype, isinstance(layer, (nn.Linear, nn.Embedding)) and part.role != "VAE"
        )
    holder.requires_grad_(False).load_state_dict(state, assign=True)
    return network.eval()


def _unknown_variant(part: Part, label: str, reason: str) -> InputError:
    return InputError(f"{part.path} looks like {label}, but of a variant that sdgraph can't load: {reason}")


def _as_used(weight: Tensor, like: Tensor, dtype: torch.dtype, may_stay_stored: bool) -> Tensor:
    """A quantised matrix stays as it is stored. So does a large half-precision one, which widening would double."""
    if may_stay_stored and like.dim() == 2 and weight.shape == like.shape:
        if isinstance(weight, QuantizedWeight):
            return weight.to(dtype)
        if weight.dtype != dtype and weight.dtype in HALF_FORMATS and weight.numel() >= _FEWEST_MAPPED_VALUES:
            return QuantizedWeight(HALF_FORMATS[weight.dtype], Parts(weight.contiguous().view(torch.uint8)), dtype)
    values = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
    return values.to(dtype if like.is_floating_point() else like.dtype).reshape(like.shape).contiguous()


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Build a network without initialising its parameters. Its buffers, such as RoPE's frequencies, stay real."""
    builder = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        is_ours = threading.get_ident() == builder and not parameter.is_meta
        return nn.Parameter(parameter.to("meta")) if is_ours else None

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def release_network(network: nn.Module) -> None:
    """Free the memory of the weights that are mapped from a file. They are read again when they are next used."""
    for weight in network.parameters():
        release_pages(weight.codes if isinstance(weight, QuantizedWeight) else weight)
