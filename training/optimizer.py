"""Muon for the hidden matrices and Adam for the rest: far fewer steps than Adam alone.

torch's own Muon takes no convolution kernels and works in bfloat16, which most CPUs emulate.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of a stack of matrices towards 1 (Newton-Schulz)."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class MuonAdam(torch.optim.Adam):
    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        hidden: list[Tensor] = []
        others: list[Tensor] = []
        for parameter in parameters:
            is_hidden = parameter.ndim > 1 and min(parameter.shape[:2]) >= 32
            (hidden if is_hidden else others).append(parameter)
        super().__init__([{"params": others}, {"params": hidden}], lr=lr, betas=(0.9, 0.99), fused=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._muon_step(self.param_groups[1])
        super().step()
        return loss

    @torch.no_grad()
    def _muon_step(self, group: dict[str, Any]) -> None:
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = {}
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if not state:
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
            direction = parameter.grad.lerp(state["momentum"].lerp_(parameter.grad, 0.07), 0.93)
            by_shape.setdefault(parameter.shape, []).append((parameter, direction.flatten(1)))
            parameter.grad = None  # so that Adam passes it over
        for shape, pairs in by_shape.items():
            updates = orthogonalise(torch.stack([direction for _, direction in pairs]))
            rate = group["lr"] * 0.2 * max(updates.shape[1:]) ** 0.5  # Adam's usual update size
            for (parameter, _), update in zip(pairs, updates, strict=True):
                parameter.mul_(1 - 0.02 * group["lr"]).sub_(update.reshape(shape), alpha=rate)
