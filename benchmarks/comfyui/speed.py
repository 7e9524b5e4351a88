"""Times one sampling step at 512 px in a real ComfyUI: stock, with the node, and with TorchCompileModel, in turns.

    COMFYUI=path/to/ComfyUI python benchmarks/comfyui/speed.py sd15|FLUX_FILE [--contenders stock,sdgraph,compile]

`sd15` is a full-size UNet with seeded weights, at batch 2 for guidance. With one contender, the peak memory is its own.
"""

import argparse
import resource
import statistics
import time

import host
import torch
from host import comfy, node, prompt
from workflows import lora, with_lora


def load(name):
    """Return the patcher, and the sampler's arguments."""
    if name == "sd15":
        return host.unet(host.SD15_UNET), {"positive": prompt(1), "negative": prompt(2), "shape": (1, 4, 64, 64)}
    text = prompt(1, 256, 4096, pooled_output=torch.ones(1, 768))
    return host.flux(name), {"positive": text, "negative": text, "shape": (1, 16, 64, 64), "cfg": 1.0}


def step_seconds(model, settings, steps):
    """The time of a whole run, and that of each step but the first."""
    marks = [time.perf_counter()]
    latent = host.sample(model, **settings, steps=steps, callback=lambda *_: marks.append(time.perf_counter()))
    return latent, marks[-1] - marks[0], [after - before for before, after in zip(marks[1:], marks[2:], strict=False)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--contenders", default="stock,sdgraph,compile")
    parser.add_argument(
        "--extra", choices=("lora", "hook", "pag"), help="add a LoRA, a hook LoRA on the prompt, or PAG"
    )
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    host.load_nodes("nodes_torch_compile.py", "nodes_pag.py")
    changes = {
        "stock": lambda model: model,
        "sdgraph": lambda model: node("SdgraphAccelerate", model=model),
        "compile": lambda model: node("TorchCompileModel", model=model, backend="inductor"),
    }
    runs, times, latents = {}, {}, {}
    for name in options.contenders.split(","):  # each has a model of its own, so that none unloads another
        model, settings = load(options.model)
        if options.extra == "hook":
            settings["positive"] = prompt(1, hooks=comfy.hooks.create_hook_lora(lora(model, 1), 0.1, 0.0))
        elif options.extra:
            is_lora = options.extra == "lora"
            model = with_lora(model, 1, 0.1) if is_lora else node("PerturbedAttentionGuidance", model=model, scale=2.0)
        runs[name], times[name] = (changes[name](model), settings, options.steps), []
        latents[name], seconds, _ = step_seconds(*runs[name])
        print(f"{name}: first run {seconds:.1f} s", flush=True)
    for _ in range(options.rounds):
        for name, run in runs.items():
            times[name] += step_seconds(*run)[2]
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        line = f"{name}: {seconds:.2f} s a step"
        if "stock" in runs and name != "stock":
            line += (
                f", {medians['stock'] / seconds:.2f}x, error {host.relative_error(latents[name], latents['stock']):.1e}"
            )
        print(line)
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
