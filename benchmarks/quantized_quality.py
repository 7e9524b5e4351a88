"""The error of sdgraph's kernels on trained weights that were quantised.

For each model and format it prints three relative errors: of the quantisation itself, and then of eager PyTorch and of
sdgraph in `mixed` precision, both against float32 on the same stored weights.
"""

import copy

import diffusers
import skimage.data
import torch
import transformers
from torch import nn

import sdgraph
from sdgraph.quantized.formats import FORMATS
from sdgraph.quantized.operators import Unrounded
from sdgraph.quantized.tensor import QuantizedWeight

TEXT = "A lighthouse on a rocky coast at dusk, waves breaking below it, and gulls in an orange sky. " * 4


class QuantizedConv(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight.dequantize().view(self.out_channels, -1, *self.kernel_size), self.bias)


def quantized(model, name):
    model, format = copy.deepcopy(model), FORMATS[name]
    for layer in model.modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d)) and layer.weight[0].numel() % max(format.block, 32) == 0:
            layer.weight = nn.Parameter(QuantizedWeight(name, format.quantize(layer.weight.flatten(1))), False)
            layer.__class__ = QuantizedConv if isinstance(layer, nn.Conv2d) else nn.Linear
    return model


def models():
    name = "google-t5/t5-small"
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    yield name, transformers.T5EncoderModel.from_pretrained(name), ids
    vae = diffusers.AutoencoderKL.from_pretrained(name := "stabilityai/sd-vae-ft-mse")
    photo = torch.tensor(skimage.data.astronaut()[::4, ::4]).permute(2, 0, 1)[None] / 127.5 - 1
    yield name, vae.decoder, vae.post_quant_conv(vae.encode(photo).latent_dist.mode())


def error(actual, expected):
    return f"{float((actual[0] - expected[0]).norm() / expected[0].norm()):.1e}"


@torch.no_grad()
def main():
    for name, model, x in models():
        original = model.eval()(x)
        for format in ("q8_0", "q4_k", "fp8_e4m3", "nvfp4", "int8_convrot"):
            small, runner = quantized(model, format), sdgraph.GraphRunner("cpu", precision="mixed")
            with Unrounded():
                exact = small(x)
            errors = error(exact, original), error(small(x), exact), error(runner.wrap(small)(x), exact)
            report = runner.report()
            print(name, format, *errors, report["stages"][0]["arithmetic"], f"{len(report['fallbacks'])} fallbacks")


if __name__ == "__main__":
    main()
