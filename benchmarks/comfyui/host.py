"""Starts a real ComfyUI checkout inside this process, and makes small seeded models for it.

Run these scripts with the Python of ComfyUI's own environment. COMFYUI names its folder.
"""

import asyncio
import logging
import os
import sys
from pathlib import Path

sys.path[:0] = [os.environ["COMFYUI"], str(Path(__file__).parents[2])]

import comfy.cli_args  # noqa: E402

comfy.cli_args.args.cpu = not os.environ.get("COMFYUI_GPU")

import comfy.model_patcher  # noqa: E402
import comfy.sample  # noqa: E402
import comfy.sd  # noqa: E402
import comfy.supported_models  # noqa: E402
import nodes  # noqa: E402
import torch  # noqa: E402
import utils.install_util  # noqa: E402, F401  (ComfyUI's server needs this `utils`, which `nodes` would hide)

from sdgraph.comfyui.nodes import NODE_CLASS_MAPPINGS  # noqa: E402

logging.basicConfig(level=logging.INFO if os.environ.get("VERBOSE") else logging.WARNING, force=True)
SMALL_UNET = {
    **{"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 32, "channel_mult": [1, 2, 4]},
    **{"num_res_blocks": [2, 2, 2], "transformer_depth": [1, 1, 1, 1, 0, 0], "transformer_depth_middle": 1},
    **{"transformer_depth_output": [1] * 6 + [0] * 3, "context_dim": 768, "use_linear_in_transformer": False},
    **{"use_spatial_transformer": True, "legacy": False, "adm_in_channels": None, "dtype": torch.float32},
}
SD15_UNET = SMALL_UNET | {
    **{"model_channels": 320, "channel_mult": [1, 2, 4, 4], "num_res_blocks": [2] * 4},
    **{"transformer_depth": [1] * 6 + [0] * 2, "transformer_depth_output": [1] * 9 + [0] * 3},
}


def load_nodes(*files):
    """Load the files of `comfy_extras`, or the folders of `custom_nodes`, with these names."""
    for name in files:
        path = Path(os.environ["COMFYUI"], "comfy_extras" if name.endswith(".py") else "custom_nodes", name)
        assert asyncio.run(nodes.load_custom_node(str(path))), name


def node(name, **inputs):
    """Run one node, and return its first output."""
    kind = (nodes.NODE_CLASS_MAPPINGS | NODE_CLASS_MAPPINGS)[name]
    return (kind.execute if hasattr(kind, "define_schema") else getattr(kind(), kind.FUNCTION))(**inputs)[0]


def seed_weights(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, weight in module.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        is_norm = weight.dim() == 1 and not name.endswith("bias")
        weight.data.copy_(values / weight[0].numel() ** 0.5 if weight.dim() > 1 else values / 10 + is_norm)
    return module


def patcher_of(config):
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({})
    seed_weights(model.diffusion_model)
    return comfy.model_patcher.ModelPatcher(model, comfy.model_management.get_torch_device(), torch.device("cpu"))


def unet(config=SMALL_UNET):
    return patcher_of(comfy.supported_models.SD15(config))


def flux(path):
    if not path.endswith(".gguf"):
        return comfy.sd.load_diffusion_model(path)
    if "UnetLoaderGGUF" not in nodes.NODE_CLASS_MAPPINGS:
        load_nodes("ComfyUI-GGUF")
    nodes.folder_paths.get_full_path = lambda folder, name: name
    return node("UnetLoaderGGUF", unet_name=path)


def prompt(seed, tokens=77, width=768, **extras):
    return [[torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(seed)), extras]]


def sample(model, positive, negative, shape=(1, 4, 16, 16), seed=0, steps=4, cfg=3.0, callback=None):
    latent = torch.zeros(shape)
    noise = comfy.sample.prepare_noise(latent, seed)
    settings = steps, cfg, "euler", "simple", positive, negative, latent
    return comfy.sample.sample(model, noise, *settings, seed=seed, disable_pbar=True, callback=callback)


def runner_of(patcher):
    return patcher.callbacks["on_detach_after"]["sdgraph"][0].__self__.runner


def relative_error(got, wanted):
    return float((got - wanted).norm() / wanted.norm())
