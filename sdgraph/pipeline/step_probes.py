"""The inputs on which a captured step is checked.

A request's own first step tells little: an eps model returns its input there whatever the prompt, the clean
estimate is a difference of two near-equal terms, and guidance multiplies the rounding. These inputs depend on no
request, and every result is mostly what the network computed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sdgraph.sampling.solvers import Coefficients

from .step import Conditioning

_TIMESTEPS = (131.0, 877.0)
_GUIDANCE = 2.0  # both halves count, and unequally
_STRENGTH = 0.7
_SIDE_TERMS = 0.25


def step_probes(held: Conditioning, x: Tensor, *others: Tensor) -> list[tuple[Any, ...]]:
    """Arguments shaped like these, on the host; then at another timestep, and with another prompt, hint or picture."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def latent(like: Tensor) -> Tensor:
        """Smooth, as a picture is: the network must then tell it from noise, and not just pass it on."""
        smooth = nn.functional.interpolate(noise(*like.shape[:2], 3, 3), like.shape[2:], mode="bilinear")
        return smooth + 0.1 * noise(*like.shape)

    def prompt(like: Tensor) -> Tensor:
        """Attention would average independent tokens away, so each prompt's tokens share a part."""
        return 1.5 * (noise(*like.shape) + noise(len(like), 1, like.shape[2]))

    def held_value(name: str, like: Tensor) -> Tensor:
        if name == "scale":
            return torch.full(like.shape, _GUIDANCE)
        if name in ("strength", "rescale"):
            return torch.full(like.shape, _STRENGTH)
        if name in ("context", "pictures"):
            return prompt(like)
        if name == "padding":
            return 2 * noise(*like.shape)
        return noise(*like.shape) * (_SIDE_TERMS if like.dim() == 4 else 1)

    held = held.mapped(held_value)
    state = [latent(x), *(_SIDE_TERMS * noise(*like.shape) for like in others[:-1])]
    mixing = _SIDE_TERMS * noise(4, 6)
    mixing[:, 1] = 1
    first = Coefficients(
        input_scale=1,
        timestep=_TIMESTEPS[0],
        d_from_x=_SIDE_TERMS,
        d_from_output=1,
        sigma_next=0.5,
        clean_from_x=-_SIDE_TERMS,
        clean_from_output=1,
        forecast=0,
        mixing=mixing.flatten().tolist(),
    )
    row, other_row = (torch.tensor(first._replace(timestep=timestep).joined()) for timestep in _TIMESTEPS)

    def with_other(varied: str) -> Conditioning:
        return held.mapped(lambda name, tensor: held_value(name, tensor) if name == varied else tensor)

    varied = ["context", *(name for name in ("hints", "pictures") if getattr(held, name))]
    return [(held, *state, row), (held, *state, other_row), *((with_other(name), *state, row) for name in varied)]
