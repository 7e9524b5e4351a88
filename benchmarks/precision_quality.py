"""PSNR of `mixed` against `full`, on the two demo models and on google/ddpm-cifar10-32."""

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
        error = float(np.mean((draw("mixed") - draw("full")) ** 2))
        print(json.dumps({"model": model, "decibels": round(-10 * np.log10(error), 1)}))
