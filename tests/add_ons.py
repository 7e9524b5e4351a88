"""Seeded ControlNets, IP-Adapters and a refiner for the reference models, in the layouts that they are shared in."""

from dataclasses import replace

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from sdgraph.bench import seeded
from sdgraph.formats.config import read_config
from sdgraph.models import keymap
from tests import reference


def picture(seed, size=(64, 64)):
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BILINEAR)


def controlnet(unet, seed=0, kind=diffusers.ControlNetModel, **changes):
    torch.manual_seed(seed)
    shared = kind.extract_init_dict(dict(unet.config))[0]
    network = kind(**shared | {"conditioning_embedding_out_channels": (4, 8, 8, 16)} | changes)
    with torch.no_grad():
        for name, weight in network.named_parameters():
            if name.startswith("controlnet_") and weight.ndim > 1:  # most of these start as zeros
                weight.normal_(std=1.5 / weight[0].numel() ** 0.5)
    return network.eval()


def original_layout(network, name):
    spec = read_config(reference.config(name)).unet
    return {f"control_model.{keymap.controlnet_key(key, spec, 6)}": v for key, v in network.state_dict().items()}


def image_encoder():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "projection_dim": 48, "image_size": 32, "patch_size": 8}
    config = transformers.CLIPVisionConfig(num_hidden_layers=3, num_attention_heads=2, hidden_act="gelu", **sizes)
    return transformers.CLIPVisionModelWithProjection(config).eval()


def ip_adapter(unet, kind, seed=0):
    """As in a .bin file. A "plus" one reads the patches, through a resampler."""
    generator, width = torch.Generator().manual_seed(seed), unet.config.cross_attention_dim
    shapes = {"proj.weight": (4 * width, 48), "proj.bias": (4 * width,), "norm.weight": (width,), "norm.bias": (width,)}
    if kind == "plus":
        shapes = {"latents": (1, 6, 64), "proj_in.weight": (64, 64), "proj_in.bias": (64,)}
        shapes |= {"proj_out.weight": (width, 64), **dict.fromkeys(["proj_out.bias"], (width,))}
        shapes |= dict.fromkeys(["norm_out.weight", "norm_out.bias"], (width,))
        for layer in (f"layers.{number}" for number in range(4)):
            norms = [f"{layer}.{norm}.{part}" for norm in ("0.norm1", "0.norm2", "1.0") for part in ("weight", "bias")]
            shapes |= dict.fromkeys(norms, (64,))
            shapes |= {f"{layer}.0.to_{part}.weight": (64 * len(part), 64) for part in ("q", "kv")}
            shapes |= {f"{layer}.0.to_out.weight": (64, 64)}
            shapes |= {f"{layer}.1.1.weight": (256, 64), f"{layer}.1.3.weight": (64, 256)}
    layers = {
        f"{number}.to_{part}_ip.weight": (unet.get_submodule(name.removesuffix(".processor")).inner_dim, width)
        for number, name in enumerate(unet.attn_processors)
        for part in "kv"
        if "attn2" in name
    }

    def drawn(wanted):
        spread = {key: shape[-1] ** -0.5 if len(shape) == 2 else 1 for key, shape in wanted.items()}
        return {key: torch.randn(shape, generator=generator) * spread[key] for key, shape in wanted.items()}

    return {"image_proj": drawn(shapes), "ip_adapter": drawn(layers)}


def save_ip_adapter(adapter, path):
    if path.suffix == ".bin":
        torch.save(adapter, path)
    else:
        save_file({f"{part}.{key}": value for part, values in adapter.items() for key, value in values.items()}, path)
    return path


def write_refiner(path):
    """SDXL's second text encoder alone, five sizes, and no attention on the first and last levels."""
    base = read_config(reference.config("sdxl"))
    levels = {"widths": (64,) * 3, "depths": (0, 1, 0), "heads": (1,) * 3, "middle_depth": 1}
    spec = replace(
        base, unet=replace(base.unet, context_dim=128, vector_dim=128 + 5 * 32, **levels), text=base.text[1:]
    )
    weights = seeded.drawn(seeded.shapes(spec, [(128, 3)]), torch.float32)
    save_file(weights, path)
    return weights


def upscaler(path, seed=0, scale=2):
    """Save a small Real-ESRGAN "compact" network as its trainer does, and return it. It sees 3 pixels to each side."""
    from spandrel.architectures.Compact import Compact

    torch.manual_seed(seed)
    network = Compact(num_feat=8, num_conv=1, upscale=scale).eval()
    unaveraged = {key: torch.zeros_like(value) for key, value in network.state_dict().items()}
    torch.save({"params": unaveraged, "params_ema": network.state_dict()}, path)
    return network
