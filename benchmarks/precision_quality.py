"""PSNR of `mixed` and `int8` against `full`, on the trained models that are at hand."""

import json

import diffusers
import numpy as np
import torch

import sdgraph
from sdgraph.host.paths import bundled


def demo(name):
    def draw(precision):
        pipe = sdgraph.load(bundled("ckpt", name), device="cpu", precision=precision, strict=True)
        return np.stack(pipe(["a red circle on a white background", "a blue square"], steps=20, n_samples=4)) / 255

    return draw


def cifar(precision):
    pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipe.set_progress_bar_config(disable=True)
    sdgraph.accelerate(pipe, strict=True, precision=precision)
    return pipe(8, torch.Generator().manual_seed(0), num_inference_steps=12, output_type="np").images


if __name__ == "__main__":
    for model, draw in {"demo": demo("demo.safetensors"), "eps": demo("demo-eps.safetensors"), "cifar": cifar}.items():
        exact = draw("full")
        errors = {precision: np.mean((draw(precision) - exact) ** 2) for precision in ("mixed", "int8")}
        print(
            json.dumps({"model": model, **{key: round(-10 * np.log10(float(mse)), 1) for key, mse in errors.items()}})
        )
