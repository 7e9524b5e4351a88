"""Builds one of diffusers' pipelines from the separate files that people download. Large weights stay in the files."""

from __future__ import annotations

import contextlib
import importlib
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
from .checkpoint import Weights, read_weights, under
from .vocabularies import processors_for, tokenizer_for

_FEWEST_MAPPED_VALUES = 1 << 20  # a smaller half-precision matrix is simply converted to float32
_UNPACKED_ROLES = ("VAE", "audio VAE")  # these networks are small, and are dequantised while they load


def pipeline_class(name: str) -> Any:
    """Raises InputError if this version of diffusers lacks the class."""
    try:
        if name in dir(diffusers):
            return getattr(diffusers, name)
        return getattr(importlib.import_module(f"{__package__}.modular_pipelines"), name)
    except AttributeError as error:
        raise InputError(
            f"diffusers {diffusers.__version__} has no {name}; run `pip install --upgrade diffusers`"
        ) from error


def load_from_files(
    family: Family, parts: Mapping[str, Part], tokenizer_folder: Path | None, dtype: torch.dtype
) -> Any:
    """`parts` has the network for each of the pipeline's components."""
    make, settings = pipeline_class(family.pipeline), {one.component: one.settings for one in family.companions}
    components: dict[str, Any] = {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(**family.scheduler)}
    encoders = {name.replace("text_encoder", "tokenizer"): name for name in parts if name.startswith("text_encoder")}
    for name, encoder in encoders.items():  # first, since a missing vocabulary should not wait for the networks
        components[name] = tokenizer_for(parts[encoder], tokenizer_folder, bool(settings[encoder].get("is_g")))
    for name, part in parts.items():
        components[name] = load_network(part, settings.get(name, {}), dtype)
    for name, encoder in encoders.items():
        if (tokens := len(components[name])) > (rows := len(components[encoder].get_input_embeddings().weight)):
            raise InputError(
                f"{parts[encoder].path} has {rows} embeddings, and its tokenizer {tokens} tokens; check --tokenizer"
            )
    processors = processors_for(parts, components)
    taken = {
        name: part for name, part in (components | processors).items() if name in inspect.signature(make).parameters
    }
    pipeline = make(**taken, **family.options)
    # Qwen-Image's pipeline takes no processor, but its editing pipeline, which is made from this one, does.
    vars(pipeline).update({name: part for name, part in processors.items() if name not in taken})
    return pipeline


def _weights_of(part: Part) -> Weights:
    """The weights under the part's prefix, and those that belong to it outside that prefix, such as a vision tower."""
    everything = read_weights(part.path)
    weights, names = under(everything, part.prefix), part.prefix.split(".")
    for beside in KINDS[part.kind].beside:
        outer = ("".join(f"{name}." for name in names[:depth]) for depth in reversed(range(len(names))))
        found = next(filter(None, (under(everything, prefix + beside) for prefix in outer)), {})
        weights |= {beside + key: value for key, value in found.items()}
    return weights


def load_network(part: Part, settings: Mapping[str, Any], dtype: torch.dtype) -> nn.Module:
    label, weights = KINDS[part.kind].label, _weights_of(part)
    if part.role in _UNPACKED_ROLES:
        weights = {key: one.dequantize() if isinstance(one, QuantizedWeight) else one for key, one in weights.items()}
    try:
        state, make = BUILDERS[part.kind](weights, settings)
        with _parameters_on_meta():
            network: nn.Module = make()
    except (LookupError, ValueError, TypeError, RuntimeError, ZeroDivisionError, AssertionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
        raise _unknown_variant(part, label, reason) from error
    # Older versions of transformers keep CLIP's weights one level down.
    inner = [name for name, _ in network.named_children()] in (["text_model"], ["vision_model"])
    holder = next(network.children()) if inner else network
    linears = {name for name, layer in holder.named_modules() if type(layer) is nn.Linear}
    for key in [key for key in state if key.endswith(".pre_quant_scale") and key.rpartition(".")[0] in linears]:
        layer = holder.get_submodule(key.rpartition(".")[0])
        layer.__class__, layer.pre_quant_scale = _SmoothedLinear, nn.Parameter(torch.empty(state[key].shape))
    in_float32 = set(getattr(network, "_keep_in_fp32_modules", None) or ()) if part.role == "denoiser" else set()
    wanted = holder.state_dict()
    for keys, verb in ((wanted.keys() - state.keys(), "lacks {} of"), (state.keys() - wanted.keys(), "adds {} to")):
        if keys:
            raise _unknown_variant(part, label, f"the file {verb.format(len(keys))} the weights, such as {min(keys)}")
    for key, like in wanted.items():
        if [side for side in state[key].shape if side != 1] != [side for side in like.shape if side != 1]:
            raise _unknown_variant(part, label, f"{key} has shape {list(state[key].shape)}, not {list(like.shape)}")
        layer = holder.get_submodule(key.rpartition(".")[0])
        stays_float32 = not in_float32.isdisjoint(key.split("."))
        may_stay_stored = isinstance(layer, (nn.Linear, nn.Embedding)) and part.role not in _UNPACKED_ROLES
        state[key] = _as_used(state[key], like, torch.float32 if stays_float32 else dtype, may_stay_stored)
    holder.requires_grad_(False).load_state_dict(state, assign=True)
    return network.eval()


class _SmoothedLinear(nn.Linear):
    """A layer that was quantised with AWQ, which moves a factor for each input out of the weight."""

    pre_quant_scale: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input * self.pre_quant_scale)


def _unknown_variant(part: Part, label: str, reason: str) -> InputError:
    return InputError(f"{part.path} looks like {label}, but of a variant that sdgraph can't load: {reason}")


def _as_used(weight: Tensor, like: Tensor, dtype: torch.dtype, may_stay_stored: bool) -> Tensor:
    """A quantised matrix stays as it is stored. So does a large half-precision one, which float32 would double."""
    if may_stay_stored and like.dim() == 2 and weight.shape == like.shape:
        if isinstance(weight, QuantizedWeight):
            return weight.to(dtype)
        if dtype == torch.float32 and weight.dtype in HALF_FORMATS and weight.numel() >= _FEWEST_MAPPED_VALUES:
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
