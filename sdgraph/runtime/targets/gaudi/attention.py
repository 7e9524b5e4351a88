"""Runs attention through Gaudi's FusedSDPA kernel, in a graph or in an eager module.

The bridge leaves torch's own attention to the math kernel, which holds the whole score matrix in float32.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from sdgraph.runtime.passes.nodes import arguments, aten, find, info, replace
from sdgraph.runtime.passes.plan import Pass, Plan

_ATTENTION = (nn.functional.scaled_dot_product_attention, aten.scaled_dot_product_attention.default)
_DEFAULTS = dict.fromkeys(("query", "key", "value", "attn_mask")) | {
    "dropout_p": 0.0,
    "is_causal": False,
    "scale": None,
}


def _suits(call: dict[str, Any], describe: Any) -> bool:
    """Whether FusedSDPA can do this call. `describe` gives an operand's shape and type."""
    operands = [describe(call[name]) for name in ("query", "key", "value")]
    is_regular = all(len(operand.shape) == 4 and operand.dtype == operands[0].dtype for operand in operands)
    return is_regular and not call["dropout_p"] and not call.get("enable_gqa")


def _fused(kernel: Any, softmax_mode: str) -> Any:
    def fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: object) -> Tensor:
        mode = softmax_mode if query.dtype == torch.bfloat16 else "None"  # the fast softmax takes only bfloat16
        if mask is None:
            return kernel.apply(query, key, value, None, *options, mode)
        mask = mask.reshape((1,) * (4 - mask.dim()) + tuple(mask.shape))
        if mask.dtype != torch.bool:
            return kernel.apply(query, key, value, mask.to(query.dtype), *options, mode)
        bias = (~mask).to(query.dtype) * torch.finfo(query.dtype).min
        # torch gives zeros for a query that may see nothing.
        return kernel.apply(query, key, value, bias, *options, mode) * mask.any(-1, keepdim=True)

    return fused_attention


def gaudi_attention(kernel: Any, softmax_mode: str) -> Pass:
    fused_attention = _fused(kernel, softmax_mode)

    def rewrite(graph: fx.Graph, plan: Plan) -> None:
        for node in find(graph, aten.scaled_dot_product_attention.default):
            call = arguments(node)
            if _suits(call, info) and not plan.is_constant(node):
                replace(node, fused_attention, *(call[name] for name in _DEFAULTS))

    return rewrite


class FusedAttention(TorchFunctionMode):
    def __init__(self, kernel: Any, softmax_mode: str, device_type: str) -> None:
        super().__init__()
        self._attend, self._device_type = _fused(kernel, softmax_mode), device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ATTENTION:
            call = _DEFAULTS | dict(zip(_DEFAULTS, args, strict=False)) | kwargs
            needs_gradients = torch.is_grad_enabled() and any(call[n].requires_grad for n in ("query", "key", "value"))
            if call["query"].device.type == self._device_type and _suits(call, lambda t: t) and not needs_gradients:
                return self._attend(*(call[name] for name in _DEFAULTS))
        return func(*args, **kwargs)
