"""Tells a v model from an eps model by what it does; their weights have the same names and shapes."""

from __future__ import annotations

import torch

from sdgraph._float32 import InFloat32
from sdgraph.formats.spec import Prediction

from . import tokenizer
from .model import Model


@torch.no_grad()
def observed_prediction(model: Model) -> Prediction | None:
    """Return None unless the answer is clear. The model must be on the CPU.

    At the noisiest step the input is all noise, so an eps model returns it, and a v model returns
    something unrelated. At a middle step any trained model's output follows the noise, which an
    untrained one's doesn't.
    """
    spec = model.spec
    side = max(16, 1 << (len(spec.unet.widths) - 1))
    noise = torch.randn((1, spec.unet.out_channels, side, side), generator=torch.Generator().manual_seed(0))
    steps = [spec.timesteps - 1, spec.timesteps // 3]
    noisy = torch.cat([noise * float(1 - model.schedule[step]) ** 0.5 for step in steps])
    noisy = torch.nn.functional.pad(noisy, (0, 0, 0, 0, 0, spec.unet.in_channels - spec.unet.out_channels))
    tokens = [torch.tensor([tokenizer.frame([], encoder.padding)] * 2) for encoder in model.text_encoders]
    with InFloat32():  # CPUs are slow at half
        encoded = [encoder(ids, ids == tokenizer.END) for encoder, ids in zip(model.text_encoders, tokens, strict=True)]
        context, pooled, more = torch.cat([context for context, _ in encoded], -1), encoded[-1][1], {}
        if spec.unet.vector_dim:  # SDXL's pooled text, with zeros for its size embeddings
            vector = torch.nn.functional.pad(pooled, (0, spec.unet.vector_dim - pooled.shape[1]))
            more["added_cond_kwargs"] = {"text_embeds": vector, "time_ids": vector[:, :0]}
        outputs = model.unet(noisy, torch.tensor(steps), context, **more).sample
    noisiest, middle = (_correlation(output, noise[0]) for output in outputs)
    if noisiest > 0.9 and middle > 0.6:
        return "eps"
    return "v" if noisiest < 0.5 and middle > 0.6 else None


def _correlation(output: torch.Tensor, noise: torch.Tensor) -> float:
    # Subtract each channel's mean, because a v model puts the picture's overall colour there.
    centred = [(tensor - tensor.mean((1, 2), keepdim=True)).flatten() for tensor in (output, noise)]
    return float(torch.cosine_similarity(centred[0], centred[1], dim=0))
