"""Cross-attention that skips a prompt's padding, and adds IP-Adapters' pictures."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from sdgraph.models.image_adapter import cross_attentions


class Context(NamedTuple):
    """Passed to the UNet as `encoder_hidden_states`. diffusers hands it on unread to each `_Processor`."""

    prompt: Tensor
    padding: Tensor | None  # added to the attention scores
    pictures: list[list[tuple[Tensor, Tensor]]]  # for each adapter and layer, its keys and values


class _Processor:
    def __init__(self, original: Any, layer: int) -> None:
        self.original, self.layer = original, layer

    def __call__(
        self, attention: Any, hidden_states: Tensor, encoder_hidden_states: Any, attention_mask: None = None
    ) -> Tensor:
        context = encoder_hidden_states
        if isinstance(context, Tensor):
            return self.original(attention, hidden_states, context)

        def by_head(tensor: Tensor) -> Tensor:
            return tensor.reshape(*tensor.shape[:2], attention.heads, -1).transpose(1, 2)

        def attend(keys: Tensor, values: Tensor, padding: Tensor | None = None) -> Tensor:
            return nn.functional.scaled_dot_product_attention(queries, by_head(keys), by_head(values), padding)

        queries = by_head(attention.to_q(hidden_states))
        mixed = attend(attention.to_k(context.prompt), attention.to_v(context.prompt), context.padding)
        for layers in context.pictures:
            mixed = mixed + attend(*layers[self.layer])
        return attention.to_out[0](mixed.transpose(1, 2).reshape(*hidden_states.shape[:2], -1))


def accept_contexts(network: Any) -> None:
    """Let the network's cross-attention layers take a `Context` as well as a tensor."""
    for layer, attention in enumerate(cross_attentions(network)):
        if not isinstance(attention.processor, _Processor):
            attention.set_processor(_Processor(attention.processor, layer))
