"""A stock diffusers pipeline with a checkpoint's weights, as the peer for whole pictures."""

import copy
from pathlib import Path

import diffusers
import torch

from sdgraph.formats.config import read_config
from sdgraph.models import tokenizer
from sdgraph.models.loader import Dtypes, Storage, load_checkpoint


class StockPipeline:
    def __init__(self, ckpt, config, device="cpu", dtype=torch.float32):
        spec = read_config(Path(config))
        model = load_checkpoint(Path(ckpt), spec, lambda spec: Dtypes(*[Storage(dtype)] * 3))
        model.vae.register_to_config(scaling_factor=spec.scale_factor)
        model.unet.register_to_config(sample_size=64)
        scheduler = diffusers.DDIMScheduler(
            beta_start=spec.beta_range[0],
            beta_end=spec.beta_range[1],
            beta_schedule="scaled_linear",
            clip_sample=False,
            set_alpha_to_one=False,
            steps_offset=1,
            prediction_type={"v": "v_prediction", "eps": "epsilon"}[spec.prediction],
        )
        self.encoder, self.device = model.text_encoders[0].to(device), device
        self.pipe = diffusers.StableDiffusionPipeline(
            model.vae, None, None, model.unet, scheduler, None, None, requires_safety_checker=False
        ).to(device)
        self.pipe.set_progress_bar_config(disable=True)

    def compiled(self, compiler):
        """A copy whose UNet and decoder went through `compiler`."""
        other = copy.deepcopy(self)
        other.pipe.unet, other.pipe.vae.decoder = compiler(other.pipe.unet), compiler(other.pipe.vae.decoder)
        return other

    @torch.no_grad()
    def __call__(self, prompt, steps, scale, size, seed=42):
        ids = [tokenizer.frame(tokenizer.encode(text), self.encoder.padding) for text in (prompt, "")]
        tokens = torch.tensor(ids, device=self.device)
        context = self.encoder(tokens, tokens == tokenizer.END)[0]
        return self.pipe(
            prompt_embeds=context[:1],
            negative_prompt_embeds=context[1:],
            num_inference_steps=steps,
            guidance_scale=scale,
            height=size,
            width=size,
            generator=torch.Generator().manual_seed(seed),
        ).images
