"""Each function returns a pipeline around a transformer, and the arguments of a request."""

import diffusers
import torch
import transformers

from tests.census.parts import clip, picture, t5, tokenizer, vae

Flow = diffusers.FlowMatchEulerDiscreteScheduler
SIZE = {"height": 16, "width": 16}
SIZED = SIZE | {"prompt": "a lighthouse", "max_sequence_length": 16}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8}
FLUX = HEADS | {
    "in_channels": 16,
    "num_layers": 2,
    "num_single_layers": 1,
    "joint_attention_dim": 16,
    "pooled_projection_dim": 16,
    "axes_dims_rope": (2, 2, 4),
}


def embeddings():
    return {"prompt_embeds": torch.randn(1, 7, 16), "prompt_attention_mask": torch.ones(1, 7, dtype=torch.long)}


def sd3():
    sizes = {"caption_projection_dim": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.SD3Transformer2DModel(8, in_channels=4, out_channels=4, num_layers=2, **HEADS | sizes)
    clips = [part for _ in range(2) for part in (clip(transformers.CLIPTextModelWithProjection), tokenizer())]
    return diffusers.StableDiffusion3Pipeline(model, Flow(), vae(shift_factor=0.06), *clips, t5(32), tokenizer()), SIZED


def flux(kind=diffusers.FluxPipeline, *more, **sizes):
    model = diffusers.FluxTransformer2DModel(**FLUX | sizes)
    return kind(Flow(), vae(shift_factor=0.1), clip(), tokenizer(), t5(), tokenizer(), model, *more), SIZED


def flux_with_controlnet():
    pipe, options = flux(diffusers.FluxControlNetPipeline, diffusers.FluxControlNetModel(**FLUX))
    return pipe, options | {"control_image": picture(), "controlnet_conditioning_scale": 0.7}


def pixart():
    sizes = {"cross_attention_dim": 16, "caption_channels": 16, "use_additional_conditions": False}
    model = diffusers.PixArtTransformer2DModel(sample_size=8, num_layers=1, **HEADS | sizes)
    pipe = diffusers.PixArtSigmaPipeline(tokenizer(), t5(), vae(), model, diffusers.DPMSolverMultistepScheduler())
    return pipe, SIZED | {"use_resolution_binning": False, "clean_caption": False}


def sana():
    crossing = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8, "cross_attention_dim": 16}
    model = diffusers.SanaTransformer2DModel(4, 4, num_layers=1, caption_channels=16, **HEADS | crossing)
    halves = {
        f"{half}_{name}": value
        for half in ("encoder", "decoder")
        for name, value in {
            "block_types": ("ResBlock", "EfficientViTBlock"),
            "block_out_channels": (8, 8),
            "layers_per_block": (1, 1),
            "qkv_multiscales": ((), (5,)),
        }.items()
    }
    pipe = diffusers.SanaPipeline(
        None, None, diffusers.AutoencoderDC(latent_channels=4, attention_head_dim=2, **halves), model, Flow()
    )
    request = {"height": 32, "width": 32, "use_resolution_binning": False, "guidance_scale": 1.0}
    return pipe, embeddings() | request


def auraflow():
    sizes = {"joint_attention_dim": 16, "caption_projection_dim": 16, "pos_embed_max_size": 64}
    model = diffusers.AuraFlowTransformer2DModel(8, num_mmdit_layers=1, num_single_dit_layers=1, **HEADS | sizes)
    return diffusers.AuraFlowPipeline(tokenizer(), t5(), vae(), model, Flow()), SIZED


def dit():
    model = diffusers.DiTTransformer2DModel(sample_size=8, num_layers=1, out_channels=8, **HEADS)
    return diffusers.DiTPipeline(model, vae(), diffusers.DDIMScheduler()), {"class_labels": [1]}


def wan():
    sizes = {"text_dim": 16, "freq_dim": 16, "ffn_dim": 16, "rope_max_seq_len": 32}
    model = diffusers.WanTransformer3DModel(num_attention_heads=2, attention_head_dim=12, num_layers=1, **sizes)
    decoder = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    pipe = diffusers.WanPipeline(
        tokenizer=tokenizer(), text_encoder=t5(), vae=decoder, transformer=model, scheduler=Flow()
    )
    return pipe, SIZED | {"num_frames": 13}


def cogvideox(num_layers=1):
    sizes = {"in_channels": 4, "out_channels": 4, "time_embed_dim": 4, "text_embed_dim": 16, "max_text_seq_length": 16}
    sample = {"sample_width": 2, "sample_height": 2, "sample_frames": 17}
    model = diffusers.CogVideoXTransformer3DModel(num_layers=num_layers, **HEADS | sizes | sample)
    decoder = diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    pipe = diffusers.CogVideoXPipeline(tokenizer(), t5(), decoder, model, diffusers.DDIMScheduler())
    return pipe, SIZED | {"num_frames": 17}


def ltx():
    sizes = {"in_channels": 8, "out_channels": 8, "cross_attention_dim": 16, "caption_channels": 16}
    model = diffusers.LTXVideoTransformer3DModel(num_layers=1, **HEADS | sizes)
    widths = {"block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4, "latent_channels": 8}
    depths = {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5}
    decoder = diffusers.AutoencoderKLLTXVideo(patch_size=1, **widths | depths)
    pipe = diffusers.LTXPipeline(Flow(), decoder, t5(), tokenizer(), model)
    return pipe, SIZED | {"height": 32, "width": 32, "num_frames": 9}


PIPELINES = {
    "SD3": sd3,
    "FLUX": flux,
    "FLUX + ControlNet": flux_with_controlnet,
    "PixArt-Sigma": pixart,
    "Sana": sana,
    "AuraFlow": auraflow,
    "DiT": dit,
    "Wan": wan,
    "CogVideoX": cogvideox,
    "LTX-Video": ltx,
}
