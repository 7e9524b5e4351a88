"""Loads an upscaler network such as ESRGAN. spandrel recognises the architecture from the weights."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sdgraph._errors import InputError
from sdgraph.diagnosis.matcher import is_out_of_memory

from .checkpoint import read_weights, under
from .kinds import wrong_kind

# Training programs save the weights under one of these keys. The averaged weights are preferred, as in spandrel.
_WRAPPERS = ("model_state_dict.", "params_ema.", "params-ema.", "params.", "net.", "generator.")


class UpscalerNetwork(nn.Module):
    """Maps a batch of one RGB picture, with values from 0 to 1, to one that is `scale` times as large."""

    def __init__(self, descriptor: Any) -> None:
        super().__init__()
        self.network, self.scale, self._descriptor = descriptor.model, int(descriptor.scale), descriptor

    def forward(self, pixels: Tensor) -> Tensor:
        return self._descriptor(pixels)  # this pads to a size that the network takes, and clamps the result


def load_upscaler_network(path: Path) -> UpscalerNetwork:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some of its architectures use deprecated parts of torch
        import spandrel
    stored = read_weights(path)
    weights = next(filter(None, (under(stored, prefix) for prefix in _WRAPPERS)), stored)
    try:
        descriptor = spandrel.ModelLoader().load_from_state_dict(weights)
    except spandrel.UnsupportedModelError:
        raise wrong_kind(path, stored, "an upscaler") from None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"spandrel can't load {path} as an upscaler: {' '.join(str(error).split())[:200]}") from error
    name, channels = descriptor.architecture.name, (descriptor.input_channels, descriptor.output_channels)
    if descriptor.purpose not in ("SR", "Restoration"):
        raise InputError(f"{path} is not an upscaler, but a {name} model for faces or inpainting")
    if channels != (3, 3):
        raise InputError(f"{path} is a {name} model for pictures of {channels[0]} channel(s); pass one for RGB")
    return UpscalerNetwork(descriptor).float().eval().requires_grad_(False)
