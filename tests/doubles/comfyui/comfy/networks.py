"""Small networks with ComfyUI's habits: an options dict for every block, writes in place, and layers that cast."""

import comfy.ldm.modules.attention
import comfy.model_management
import torch
from torch import nn

WIDTH = 192
gate = 1.0  # a global setting that the blocks read


class Int8Weight(torch.Tensor):
    """As with ComfyUI-GGUF, it holds bytes, `shape` is that of the unpacked weight, and LoRAs are attributes."""

    @staticmethod
    def of(weight):
        packed = (
            (weight * 256).round().clamp(-127, 127).to(torch.int8).view(2 * len(weight), -1).as_subclass(Int8Weight)
        )
        packed.unpacked_shape, packed.patches = weight.shape, []
        return packed

    @property
    def shape(self):
        return getattr(self, "unpacked_shape", self.size())

    def detach(self):
        return self


class LowVramLora:
    def __init__(self, name, patches):
        self.name, self.patches = name, patches

    def __call__(self, weight):
        return with_loras(weight, self.patches[self.name])


def with_loras(weight, patches):
    for strength, (up, down) in patches:
        weight += (strength * torch.mm(up, down)).type(weight.dtype)
    return weight


class Linear(nn.Linear):
    weight_function = []

    def forward(self, x):
        comfy.model_management.throw_exception_if_processing_interrupted()
        if isinstance(self.weight, Int8Weight):
            unpacked = (self.weight.to(x.dtype) / 256).reshape(self.weight.shape).as_subclass(torch.Tensor)
            weight = with_loras(unpacked, self.weight.patches)
        else:
            weight = self.weight.to(x.device, x.dtype, copy=bool(self.weight_function))
        for function in self.weight_function:
            weight = function(weight)
        return nn.functional.linear(x, weight, self.bias.to(x.device))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up, self.down = Linear(WIDTH, 3 * WIDTH), Linear(WIDTH, 8 * WIDTH), Linear(8 * WIDTH, WIDTH)

    @classmethod
    def make(cls):
        return cls()

    def forward(self, x, transformer_options):
        extras = {key: transformer_options[key] for key in transformer_options if key != "patches_replace"}
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        chosen, replaced = comfy.ldm.modules.attention.optimized_attention, transformer_options.get("patches_replace")
        if replaced and extras["block_index"] in replaced:
            attended = replaced[extras["block_index"]](q, k, v, extras)
        elif "optimized_attention_override" in extras:
            attended = extras["optimized_attention_override"](chosen, q, k, v)
        else:
            attended = chosen(q, k, v)
        x += attended.transpose(1, 2).flatten(2)
        x += gate * self.down(nn.functional.gelu(self.up(x)))
        return x


class Transformer(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        self.first, self.blocks = Linear(WIDTH, WIDTH), nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x, transformer_options=None, control=None):
        options, x = dict(transformer_options or {}), self.first(x)
        for options["block_index"], block in enumerate(self.blocks):
            if options["block_index"] not in options.get("skipped", ()):
                x = block(x, options)
        return x if control is None else x + control

    def decode(self, x):
        return self(x).tanh()

    encode_token_weights = decode
