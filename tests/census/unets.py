"""Each function returns a pipeline around a UNet, and the arguments of a request."""

import diffusers
import torch
import transformers

from tests.census.parts import clip, picture, tokenizer, vae

PROMPT = {"prompt": "a lighthouse"}
SIZED = PROMPT | {"height": 16, "width": 16}


def unet(**options):
    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    sizes = {"block_out_channels": (16, 32), "layers_per_block": 1, "cross_attention_dim": 16, "norm_num_groups": 4}
    return diffusers.UNet2DConditionModel(sample_size=8, attention_head_dim=2, **blocks | sizes | options)


def xl_unet():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    return unet(cross_attention_dim=32, use_linear_projection=True, projection_class_embeddings_input_dim=40, **added)


def control(model):
    return diffusers.ControlNetModel.from_unet(model, conditioning_embedding_out_channels=(4, 8))


def sd(kind=diffusers.StableDiffusionPipeline, **parts):
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    usual = {"vae": vae(), "text_encoder": clip(), "tokenizer": tokenizer(), "unet": unet(), "scheduler": scheduler}
    return kind(safety_checker=None, feature_extractor=None, requires_safety_checker=False, **usual | parts)


def sdxl(kind=diffusers.StableDiffusionXLPipeline, **parts):
    encoders = {"text_encoder": clip(), "text_encoder_2": clip(transformers.CLIPTextModelWithProjection)}
    usual = {"vae": vae(), "unet": xl_unet(), "scheduler": diffusers.EulerDiscreteScheduler()}
    return kind(tokenizer=tokenizer(), tokenizer_2=tokenizer(), add_watermarker=False, **encoders | usual | parts)


def lora_weights(model):
    layers = {name: layer for name, layer in model.named_modules() if name.endswith(("to_q", "to_v"))}
    return {
        f"unet.{name}.lora_{side}.weight": torch.randn(shape) * 0.3
        for name, layer in layers.items()
        for side, shape in (("A", (2, layer.in_features)), ("B", (layer.out_features, 2)))
    }


def with_lora():
    pipe = sd()
    pipe.load_lora_weights(lora_weights(pipe.unet), adapter_name="style")
    return pipe, SIZED


def with_ip_adapter():
    pipe, layers = sd(), {}
    crossing = [name.removesuffix(".processor") for name in pipe.unet.attn_processors if "attn2" in name]
    for number, name in enumerate(crossing):
        shape = pipe.unet.get_submodule(name).to_k.weight.shape
        layers |= {f"{2 * number + 1}.to_{part}_ip.weight": torch.randn(shape) * 0.3 for part in "kv"}
    projection = {"proj.weight": torch.randn(64, 8), "proj.bias": torch.randn(64)}
    projection |= {"norm.weight": torch.ones(16), "norm.bias": torch.zeros(16)}
    pipe.unet._load_ip_adapter_weights({"image_proj": projection, "ip_adapter": layers})
    return pipe, SIZED | {"ip_adapter_image_embeds": [torch.randn(2, 1, 8)]}


def with_controlnet():
    return sd(diffusers.StableDiffusionControlNetPipeline, controlnet=control(unet())), PROMPT | {"image": picture()}


def with_two_controlnets():
    pipe = sd(diffusers.StableDiffusionControlNetPipeline, controlnet=[control(unet()), control(unet())])
    return pipe, PROMPT | {"image": [picture(), picture()], "control_guidance_end": [1.0, 0.5]}


def with_t2i_adapter():
    adapter = diffusers.T2IAdapter(channels=[16, 32], num_res_blocks=1, downscale_factor=2)
    model = unet(down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"))
    return sd(diffusers.StableDiffusionAdapterPipeline, adapter=adapter, unet=model), SIZED | {"image": picture()}


def with_freeu_and_tiles():
    pipe = sd(vae=vae(sample_size=8))
    pipe.enable_freeu(0.9, 0.2, 1.2, 1.4)
    pipe.vae.enable_tiling()
    return pipe, SIZED


def lcm():
    parts = {"unet": unet(time_cond_proj_dim=8), "scheduler": diffusers.LCMScheduler()}
    return sd(diffusers.LatentConsistencyModelPipeline, **parts), SIZED


def animatediff():
    sizes = {"motion_layers_per_block": 1, "motion_norm_num_groups": 4, "motion_num_attention_heads": 2}
    motion = diffusers.MotionAdapter(block_out_channels=(16, 32), **sizes)
    pipe = diffusers.AnimateDiffPipeline(vae(), clip(), tokenizer(), unet(), motion, diffusers.DDIMScheduler())
    return pipe, SIZED | {"num_frames": 2}


def ddim():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    model = diffusers.UNet2DModel(sample_size=8, block_out_channels=(16, 16), norm_num_groups=4, **blocks)
    return diffusers.DDIMPipeline(model, diffusers.DDIMScheduler()), {}


PIPELINES = {
    "Stable Diffusion": lambda: (sd(), SIZED),
    "SD image to image": lambda: (sd(diffusers.StableDiffusionImg2ImgPipeline), PROMPT | {"image": picture()}),
    "SD inpainting": lambda: (
        sd(diffusers.StableDiffusionInpaintPipeline, unet=unet(in_channels=9)),
        SIZED | {"image": picture(), "mask_image": picture()[:, :1]},
    ),
    "InstructPix2Pix": lambda: (
        sd(diffusers.StableDiffusionInstructPix2PixPipeline, unet=unet(in_channels=8)),
        PROMPT | {"image": picture()},
    ),
    "SD + LoRA": with_lora,
    "SD + ControlNet": with_controlnet,
    "SD + two ControlNets": with_two_controlnets,
    "SD + T2I-Adapter": with_t2i_adapter,
    "SD + IP-Adapter": with_ip_adapter,
    "SD + PAG": lambda: (sd(diffusers.StableDiffusionPAGPipeline), SIZED),
    "SD + FreeU, tiled VAE": with_freeu_and_tiles,
    "LCM": lcm,
    "SDXL": lambda: (sdxl(), SIZED),
    "SDXL + ControlNet": lambda: (
        sdxl(diffusers.StableDiffusionXLControlNetPipeline, controlnet=control(xl_unet())),
        PROMPT | {"image": picture(), "guess_mode": True},
    ),
    "AnimateDiff": animatediff,
    "DDIM, unconditional": ddim,
}
