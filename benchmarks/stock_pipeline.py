"""A plain diffusers pipeline with a checkpoint's weights: the baseline for timing complete pictures."""

import copy
from pathlib import Path

import diffusers
import torch

from sdgraph.formats.config import read_config
from sdgraph.models import tokenizer
from sdgraph.models.filling import Dtypes, Storage
from sdgraph.models.loader import load_checkpoint


class StockPipeline:
    def __init__(self, ckpt, config, device="cpu", dtype=torch.float32):
        spec = read_config(Path(config))
        model = load_checkpoint(Path(ckpt), spec, lambda spec: Dtypes(*[Storage(dtype)] * 3))
        model.vae.register_to_config(scaling_factor=spec.scale_factor)
        model.unet.register_to_config(sample_size=64, addition_time_embed_dim=spec.size_embedding_dim)
        scheduler = diffusers.DDIMScheduler(
            beta_start=spec.beta_range[0],
            beta_end=spec.beta_range[1],
            beta_schedule="scaled_linear",
            clip_sample=False,
            set_alpha_to_one=False,
            steps_offset=1,
            prediction_type={"v": "v_prediction", "eps": "epsilon"}[spec.prediction],
        )
        self.encoders, self.device = torch.nn.ModuleList(model.text_encoders).to(device), device
        if spec.family == "sdxl":  # diffusers casts its VAE to float32 for each picture
            self.pipe = diffusers.StableDiffusionXLPipeline(
                model.vae, None, None, None, None, model.unet, scheduler, add_watermarker=False
            )
        else:
            self.pipe = diffusers.StableDiffusionPipeline(
                model.vae, None, None, model.unet, scheduler, None, None, requires_safety_checker=False
            )
        self.pipe.to(device)
        self.pipe.set_progress_bar_config(disable=True)

    def compiled(self, compiler):
        """A copy whose UNet and decoder went through `compiler`."""
        other = copy.deepcopy(self)
        other.pipe.unet, other.pipe.vae.decoder = compiler(other.pipe.unet), compiler(other.pipe.vae.decoder)
        return other

    @torch.no_grad()
    def __call__(self, prompt, steps, scale, size, seed=42):
        contexts = []
        for encoder in self.encoders:
            ids = [tokenizer.frame(tokenizer.encode(text), encoder.padding) for text in (prompt, "")]
            tokens = torch.tensor(ids, device=self.device)
            context, pooled = encoder(tokens, torch.nn.functional.one_hot(tokens.argmax(1), 77).to(self.pipe.dtype))
            contexts.append(context)
        context = torch.cat(contexts, -1)
        more = (
            {} if pooled is None else {"pooled_prompt_embeds": pooled[:1], "negative_pooled_prompt_embeds": pooled[1:]}
        )
        return self.pipe(
            prompt_embeds=context[:1],
            negative_prompt_embeds=context[1:],
            num_inference_steps=steps,
            guidance_scale=scale,
            height=size,
            width=size,
            generator=torch.Generator().manual_seed(seed),
            **more,
        ).images
