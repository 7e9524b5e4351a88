"""Runs small seeded models in a real ComfyUI, with and without the node, as a user changes one thing after another.

    COMFYUI=path/to/ComfyUI python benchmarks/comfyui/workflows.py [--precision full] [GROUP ...]

Each row gives the traces of a first run, the latents' distance from stock's, the captured share, the speed of a later
run against stock's, and the fallbacks. A group is unet, patches, hooks, control, families, vae, or a FLUX file.
"""

import argparse
import time

import host
import torch
from host import comfy, node, prompt

from sdgraph.runtime import specialization

traces = []


def counting(trace):
    def counted(*args, **kwargs):
        traces.append(None)
        return trace(*args, **kwargs)

    return counted


def timed(run):
    started = time.perf_counter()
    return run(), time.perf_counter() - started


def row(name, stock, fast, patcher):
    """`stock` and `fast` each make one run. Each runs several times in a row, since a switch reloads the model."""
    wanted, stock_seconds = stock(), min(timed(stock)[1] for _ in range(2))
    runner, traces[:] = host.runner_of(patcher), []
    known = len(runner.report()["fallbacks"])
    first, count = fast(), len(traces)
    (second, _), (third, seconds) = timed(fast), timed(fast)
    report = runner.report()
    error = max(host.relative_error(got, wanted) for got in (first, second, third))
    share = min(stage["captured_share"] for stage in report["stages"])
    print(f"{name:34} traces {count:3} +{len(traces) - count}  error {error:.1e}  share {share:.2f}", end="  ")
    print(f"{stock_seconds / seconds:.2f}x stock ({1000 * seconds:.0f} ms)", flush=True)
    for fallback in report["fallbacks"][known:]:
        print(f"    {fallback['shape']}: {fallback['error'][:200]}")


def compare(name, model, positive=None, negative=None, **settings):
    conditions, fast = (positive or prompt(1), negative or prompt(2)), accelerated(model)
    row(name, *(lambda one=one: host.sample(one, *conditions, **settings) for one in (model, fast)), fast)


def accelerated(model):
    return node("SdgraphAccelerate", model=model, precision=options.precision)


def lora(model, seed):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, layer in model.model.named_modules():
        if hasattr(layer, "in_features") and ("attn" in name or "linear1" in name):
            tensors[f"{name}.lora_up.weight"] = torch.randn(layer.out_features, 4, generator=generator) / 10
            tensors[f"{name}.lora_down.weight"] = torch.randn(4, layer.in_features, generator=generator) / 10
    return tensors


def with_lora(model, seed, strength):
    return comfy.sd.load_lora_for_models(model, None, lora(model, seed), strength, 0)[0]


def in_low_vram(model):
    """On a CPU ComfyUI loads every model whole. This makes it leave half, as it does on a small card."""
    patcher_class, load = type(model), type(model).load
    patcher_class.load = lambda self, device_to, **_: load(self, device_to, lowvram_model_memory=self.size // 2)
    return lambda: setattr(patcher_class, "load", load)


def unet():
    model = host.unet()
    compare("UNet", model)
    compare("  new seed, prompt and steps", model, prompt(3), seed=5, steps=6)
    for name, seed, strength in (("a LoRA", 1, 1.0), ("another strength", 1, 0.5), ("another LoRA", 2, 1.0)):
        compare(f"  {name}", with_lora(model, seed, strength))
    undo = in_low_vram(model)
    compare("  low-vram mode", with_lora(model, 0, 0.0))
    compare("  low-vram mode and a LoRA", with_lora(model, 1, 1.0))
    compare("  low-vram mode, another strength", with_lora(model, 1, 0.5))
    undo()


def patches():
    host.load_nodes(*(f"nodes_{name}.py" for name in ("pag", "sag", "freelunch", "model_downscale", "easycache")))
    model = host.unet()
    compare("UNet", model)
    compare("  PAG", node("PerturbedAttentionGuidance", model=model, scale=2.0))
    compare("  PAG, another scale", node("PerturbedAttentionGuidance", model=model, scale=1.0))
    compare("  SAG", node("SelfAttentionGuidance", model=model, scale=0.5, blur_sigma=2.0), shape=(1, 4, 32, 32))
    for b1 in (1.3, 1.2):
        compare(f"  FreeU {b1}", node("FreeU_V2", model=model, b1=b1, b2=1.4, s1=0.9, s2=0.2))
    shrink = {"block_number": 3, "downscale_factor": 2.0, "start_percent": 0.0, "end_percent": 0.35}
    shrink |= {"downscale_after_skip": True, "downscale_method": "bicubic", "upscale_method": "bicubic"}
    compare("  Deep Shrink", node("PatchModelAddDownscale", model=model, **shrink))
    cache = {"reuse_threshold": 1.0, "start_percent": 0.15, "end_percent": 0.95, "verbose": False}
    compare("  EasyCache", node("EasyCache", model=model, **cache), steps=10)


def hooks():
    model = host.unet()
    group = comfy.hooks.create_hook_lora(lora(model, 1), 1.0, 0.0)
    compare("UNet", model)
    compare("  hook LoRA on the prompt only", model, prompt(1, hooks=group), steps=8)
    compare("  hook LoRA on both prompts", model, prompt(1, hooks=group), prompt(2, hooks=group), steps=8)


def control():
    model = host.unet()
    config = comfy.supported_models.SD15(host.SMALL_UNET).unet_config | {"hint_channels": 3}
    config.pop("out_channels")
    network = host.seed_weights(comfy.cldm.cldm.ControlNet(**config), 1)
    stock = comfy.controlnet.ControlNet(network, load_device=model.load_device)
    fast = node("SdgraphAccelerateControlNet", control_net=stock, precision=options.precision)
    hint = torch.rand(1, 128, 128, 3)
    for strength in (1.0, 0.5):
        runs = []
        for one, net in ((model, stock), (accelerated(model), fast)):
            positive = node("ControlNetApply", conditioning=prompt(1), control_net=net, image=hint, strength=strength)
            runs.append(lambda one=one, positive=positive: host.sample(one, positive, prompt(2)))
        row(f"ControlNet at {strength}", *runs, fast.control_model_wrapped)


def families():
    wan = {"image_model": "wan2.1", "model_type": "t2v", "dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 4}
    compare("Wan", host.patcher_of(comfy.supported_models.WAN21_T2V(wan)), *texts(4096), shape=(1, 16, 2, 16, 16))
    qwen = {"image_model": "qwen_image", "num_layers": 4, "num_attention_heads": 2}
    model = host.patcher_of(comfy.supported_models.QwenImage(qwen))
    compare("Qwen-Image", model, *texts(3584), shape=(1, 16, 1, 16, 16))
    for tokens in (20, 33, 47):
        compare(f"  {tokens} tokens", model, *texts(3584, tokens), shape=(1, 16, 1, 16, 16))


def texts(width, tokens=32):
    return [prompt(seed, tokens, width, pooled_output=torch.ones(1, 768)) for seed in (1, 2)]


def flux(path):
    host.load_nodes("nodes_slg.py")
    model = host.flux(path)
    settings = {"positive": texts(4096)[0], "negative": texts(4096)[1], "shape": (1, 16, 16, 16)}
    compare(path.rpartition("/")[2], model, **settings)
    compare("  new seed and steps", model, seed=3, steps=5, **settings)
    skipped = {"scale": 2.0, "start_percent": 0.0, "end_percent": 1.0, "double_layers": "1", "single_layers": "0"}
    compare("  SkipLayerGuidance", node("SkipLayerGuidanceDiT", model=model, **skipped), **settings)
    for strength in (1.0, 0.5):
        compare(f"  a LoRA at {strength}", with_lora(model, 1, strength), **settings)


def vae():
    decoder = {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 32}
    decoder |= {"ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [], "dropout": 0.0}
    config = {"params": {"embed_dim": 4, "ddconfig": decoder}}
    weights = host.seed_weights(comfy.sd.AutoencoderKL(**config["params"])).state_dict()
    stock, latent, picture = comfy.sd.VAE(weights, config=config), torch.randn(1, 4, 16, 16), torch.rand(1, 128, 128, 3)
    fast = node("SdgraphAccelerateVAE", vae=stock, precision=options.precision)
    row("VAE decode", lambda: stock.decode(latent), lambda: fast.decode(latent), fast.patcher)
    row("VAE encode", lambda: stock.encode(picture), lambda: fast.encode(picture), fast.patcher)
    target = comfy.supported_models.SD15({}).clip_target()
    stock = comfy.sd.CLIP(target)
    host.seed_weights(stock.cond_stage_model)
    fast = node("SdgraphAccelerateCLIP", clip=stock, precision=options.precision)
    for text in ("a lighthouse", "a (red:1.2) door at dusk"):
        runs = (lambda one=one, text=text: node("CLIPTextEncode", clip=one, text=text)[0][0] for one in (stock, fast))
        row(f"CLIP: {text}", *runs, fast.patcher)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    groups = {group.__name__: group for group in (unet, patches, hooks, control, families, vae)}
    parser.add_argument("groups", nargs="*", default=list(groups))
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    specialization.trace = counting(specialization.trace)
    with torch.inference_mode():  # as ComfyUI runs every node
        for name in options.groups:
            groups[name]() if name in groups else flux(name)
