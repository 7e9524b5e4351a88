"""Small seeded models as people download them: separate files, with the published keys. Each comes with diffusers'
own pipeline of the same networks."""

from dataclasses import replace

import torch
from safetensors.torch import save_file

from sdgraph.formats import families

from . import parts, pictures, videos

FOLDERS = ("diffusion_models", "text_encoders", "vae")
FOURTH_FOLDERS = {"wan_i2v": "clip_vision", "wan_experts": "diffusion_models"}


def write(name, folder):
    """Return the pipeline, its keywords for the family's defaults, and the paths of the files."""
    torch.manual_seed(0)
    pipe, files, defaults = getattr(pictures if hasattr(pictures, name) else videos, name)()
    pipe.set_progress_bar_config(disable=True)
    folders = (*FOLDERS, FOURTH_FOLDERS.get(name, "vae"))[: len(files)]
    paths = [folder / kind / f"{name}_{number}.safetensors" for number, kind in enumerate(folders)]
    for path, state in zip(paths, files, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({key: value.contiguous().clone() for key, value in state.items()}, path)
    for network in pipe.components.values():
        if isinstance(network, torch.nn.Module):
            network.eval()
    words = getattr(pipe, "tokenizer_3", None) or getattr(pipe, "tokenizer", None) or pipe.processor
    getattr(words, "tokenizer", words).save_pretrained(folder / "tokenizer")
    return pipe, defaults, paths


def narrow_encoders(monkeypatch):
    """Have the families ask for encoders as narrow as those of these models."""

    def narrowed(family):
        companions = (one._replace(width=parts.NARROWED.get(one.width, one.width)) for one in family.companions)
        return replace(family, companions=tuple(companions))

    monkeypatch.setattr(families, "FAMILIES", tuple(map(narrowed, families.FAMILIES)))
