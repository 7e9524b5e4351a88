"""Step caches, offloading and the like. Each function changes a pipeline as its user would."""

import tempfile

import accelerate
import diffusers
import torch
from diffusers.hooks import apply_group_offloading

from tests.census import transformers


def networks(pipe):
    return [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]


def _cache(config):
    return lambda pipe: pipe.transformer.enable_cache(config(lambda: pipe.current_timestep))


def _sequentially(pipe, device="cpu"):
    if device != "cpu":
        pipe.enable_sequential_cpu_offload(device=device)
    else:  # that method would name the device "cpu:0", on which accelerate's hooks fail
        for network in networks(pipe):
            accelerate.cpu_offload(network, device)


def _in_groups(to_disk=False, **options):
    def offload(pipe, device="cpu"):
        for network in networks(pipe):
            if to_disk and hasattr(network, "shared"):  # diffusers alone gives wrong pictures with T5's tied weight
                network.shared.weight = torch.nn.Parameter(network.shared.weight.clone())
            folder = tempfile.TemporaryDirectory() if to_disk else None
            vars(pipe).setdefault("folders", []).append(folder)  # removed with the pipeline
            apply_group_offloading(network, device, offload_to_disk_path=folder and folder.name, **options)

    return offload


def deep_flux():
    pipe, options = transformers.flux(
        num_layers=2, num_single_layers=4, attention_head_dim=16, axes_dims_rope=(4, 6, 6)
    )
    return pipe, options | {"height": 32, "width": 32, "num_inference_steps": 8}


def deep_cogvideox():
    pipe, options = transformers.cogvideox(num_layers=4)
    return pipe, options | {"num_inference_steps": 8}


FLUX_CACHES = {
    "first-block cache": _cache(lambda now: diffusers.FirstBlockCacheConfig(threshold=0.6)),
    "TaylorSeer": _cache(
        lambda now: diffusers.TaylorSeerCacheConfig(2, disable_cache_before_step=2, taylor_factors_dtype=torch.float32)
    ),
}
COGVIDEOX_CACHES = {
    "attention broadcast": _cache(
        lambda now: diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=now)
    ),
    "FasterCache": _cache(
        lambda now: diffusers.FasterCacheConfig(
            current_timestep_callback=now, attention_weight_callback=lambda _: 0.5, tensor_format="BFCHW"
        )
    ),
}
OFFLOADING = {
    "model offloading": lambda pipe, device="cpu": pipe.enable_model_cpu_offload(device=device),
    "sequential offloading": _sequentially,
    "group offloading": _in_groups(num_blocks_per_group=1),
    "group offloading to disk": _in_groups(True, num_blocks_per_group=1),
    "leaf offloading": _in_groups(offload_type="leaf_level"),
    "leaf offloading to disk": _in_groups(True, offload_type="leaf_level"),
}


def compile_blocks(pipe):
    pipe.transformer.compile_repeated_blocks(backend="eager")


# For each name: the pipeline's builder, and the change.
WITH_CACHES = {f"FLUX + {name}": (deep_flux, change) for name, change in FLUX_CACHES.items()}
WITH_CACHES |= {f"CogVideoX + {name}": (deep_cogvideox, change) for name, change in COGVIDEOX_CACHES.items()}
SETUPS = WITH_CACHES | {"FLUX + `compile_repeated_blocks`": (deep_flux, compile_blocks)}
SETUPS |= {f"FLUX + {name}": (transformers.flux, change) for name, change in OFFLOADING.items()}
