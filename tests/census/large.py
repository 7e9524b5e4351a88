"""The pipelines of today's large models, with language models as text encoders.

The denoisers of Lumina 2, HiDream, HunyuanVideo 1.5 and Klein keep the real ratios of tokens and feed-forward width to
model width. They are shallower than the real ones, which lowers the blocks' share of the arithmetic.
"""

import diffusers
import numpy as np
import torch
import transformers
from diffusers.pipelines import ltx2 as ltx2_parts
from PIL import Image

from tests.census import parts
from tests.census.parts import chat_tokenizer, clip, t5, tokenizer, vae
from tests.census.transformers import HEADS, SIZE, SIZED, Flow, flux

PROMPT = {"prompt": "a lamp"}


def photo(size):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (size, size, 3), dtype=np.uint8))


def lumina2():
    """The real one is 2304 wide, with 26 + 2 + 2 blocks and 4096 + 256 tokens."""
    sizes = {"hidden_size": 72, "num_attention_heads": 6, "num_kv_heads": 2, "multiple_of": 8, "cap_feat_dim": 72}
    model = diffusers.Lumina2Transformer2DModel(
        8, in_channels=4, num_layers=4, num_refiner_layers=1, axes_dim_rope=(4, 4, 4), **sizes
    )
    pipe = diffusers.Lumina2Pipeline(model, Flow(), vae(shift_factor=0.1), parts.gemma2(72), tokenizer())
    pipe.vae_scale_factor = 2
    return pipe, PROMPT | {"height": 48, "width": 48, "max_sequence_length": 12, "system_prompt": ""}


def hidream():
    """The real one is 2560 wide, with 16 + 32 blocks and 4096 + 384 tokens."""
    sizes = {"num_attention_heads": 6, "attention_head_dim": 16, "axes_dims_rope": (8, 4, 4), "text_emb_dim": 32}
    depths = {"num_layers": 2, "num_single_layers": 4, "llama_layers": (0, 1, 1, 1, 1, 1)}
    model = diffusers.HiDreamImageTransformer2DModel(
        2, 4, caption_channels=[160, 160], max_resolution=(24, 24), **sizes | depths
    )
    clips = [part for _ in range(2) for part in (clip(transformers.CLIPTextModelWithProjection), tokenizer())]
    texts = (*clips, t5(160), tokenizer(), parts.llama(160), tokenizer())
    pipe = diffusers.HiDreamImagePipeline(Flow(), vae(shift_factor=0.1), *texts, model)
    pipe.default_sample_size = 24
    return pipe, PROMPT | {"max_sequence_length": 8, "guidance_scale": 1.0}


def hunyuan_video():
    """The real one is 2048 wide, with 54 + 2 blocks, and at least 25 times as many video tokens as text tokens."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "rope_axes_dim": (4, 6, 6), "target_size": 16}
    texts = {"text_embed_dim": 64, "text_embed_2_dim": 24, "image_embed_dim": 16}
    model = diffusers.HunyuanVideo15Transformer3DModel(
        9, 4, num_layers=12, num_refiner_layers=1, task_type="t2v", **sizes | texts
    )
    shrinking = {"spatial_compression_ratio": 2, "temporal_compression_ratio": 2}
    matching = {"downsample_match_channel": False, "upsample_match_channel": False}
    decoder = diffusers.AutoencoderKLHunyuanVideo15(
        latent_channels=4, block_out_channels=(8, 8), layers_per_block=1, **shrinking | matching
    )
    guider = diffusers.ClassifierFreeGuidance(guidance_scale=1.0)
    pipe = diffusers.HunyuanVideo15Pipeline(
        parts.qwen_vl_text(64), chat_tokenizer(), model, decoder, Flow(), t5(24), tokenizer(), guider
    )
    pipe.prompt_template_encode_start_idx, pipe.tokenizer_max_length = 2, 16
    pipe.tokenizer_2_max_length, pipe.vision_num_semantic_tokens = 2, 8
    return pipe, SIZE | {"prompt": 'a "B"', "num_frames": 9}


def flux2_vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return diffusers.AutoencoderKLFlux2(
        block_out_channels=[4] * 3, layers_per_block=1, latent_channels=1, norm_num_groups=1, **blocks
    )


def klein_kv():
    """The real one is 4096 wide, with 8 + 24 blocks, 4096 + 512 tokens, and 4096 more for a reference picture."""
    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "axes_dims_rope": (4, 4, 4, 4), "in_channels": 4}
    model = diffusers.Flux2Transformer2DModel(
        num_layers=2, num_single_layers=6, joint_attention_dim=128, guidance_embeds=False, **sizes
    )
    encoder = parts.qwen3(transformers.Qwen3ForCausalLM, 64)
    pipe = diffusers.Flux2KleinKVPipeline(Flow(), flux2_vae(), encoder, chat_tokenizer(), model)
    request = {"height": 64, "width": 64, "image": photo(64), "text_encoder_out_layers": (1, 2)}
    return pipe, PROMPT | request | {"max_sequence_length": 8}


def z_image():
    sizes = {"dim": 48, "n_heads": 3, "n_kv_heads": 3, "axes_dims": [8, 4, 4], "axes_lens": [1024, 32, 32]}
    model = diffusers.ZImageTransformer2DModel(in_channels=4, n_layers=3, n_refiner_layers=1, cap_feat_dim=16, **sizes)
    for token in (model.x_pad_token, model.cap_pad_token):  # they start uninitialised
        torch.nn.init.normal_(token)
    pipe = diffusers.ZImagePipeline(Flow(), vae(shift_factor=0.1), parts.qwen3(), chat_tokenizer(), model)
    return pipe, SIZED | PROMPT | {"guidance_scale": 0.0}


def qwen_image():
    sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 16, "axes_dims_rope": (8, 12, 12)}
    model = diffusers.QwenImageTransformer2DModel(num_layers=3, num_attention_heads=2, attention_head_dim=32, **sizes)
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    decoder = diffusers.AutoencoderKLQwenImage(
        base_dim=4, z_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[False], **statistics
    )
    pipe = diffusers.QwenImagePipeline(Flow(), decoder, parts.qwen_vl(), tokenizer(), model)
    pipe.prompt_template_encode, pipe.prompt_template_encode_start_idx = "> {}", 2
    return pipe, PROMPT | {"height": 32, "width": 32, "true_cfg_scale": 1.0}


def ltx2():
    audio = {"in_channels": 4, "out_channels": 4, "num_attention_heads": 2, "attention_head_dim": 4}
    audio = {f"audio_{name}": value for name, value in (audio | {"cross_attention_dim": 8}).items()}
    model = diffusers.LTX2VideoTransformer3DModel(
        4, 4, cross_attention_dim=16, num_layers=2, caption_channels=16, rope_type="split", **HEADS | audio
    )
    each = HEADS | {"num_layers": 1, "num_learnable_registers": 4}
    both = {f"{side}_connector_{name}": value for side in ("video", "audio") for name, value in each.items()}
    connectors = ltx2_parts.LTX2TextConnectors(caption_channels=16, text_proj_in_factor=3, rope_type="split", **both)
    encoding = {"block_out_channels": (8,), "layers_per_block": (1,), "spatio_temporal_scaling": (True,)}
    decoding = {f"decoder_{name}": value for name, value in (encoding | {"layers_per_block": (1, 1)}).items()}
    scaling = {"downsample_type": ("spatial",), "upsample_residual": (False,), "upsample_factor": (1,), "patch_size": 1}
    decoder = diffusers.AutoencoderKLLTX2Video(latent_channels=4, **encoding | decoding | scaling)
    audio_vae = diffusers.AutoencoderKLLTX2Audio(4, ch_mult=(1,), num_res_blocks=1, latent_channels=2, mel_bins=8)
    upsampling = {"upsample_kernel_sizes": [4, 4], "upsample_factors": [2, 2]}
    vocoder = ltx2_parts.LTX2Vocoder(16, 32, resnet_kernel_sizes=[3], resnet_dilations=[[1, 3]], **upsampling)
    pipe = diffusers.LTX2Pipeline(Flow(), decoder, audio_vae, parts.gemma3(), tokenizer(), connectors, model, vocoder)
    plain = {"guidance_scale": 1.0, "stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
    plain |= {f"audio_{name}": value for name, value in plain.items()} | {"spatio_temporal_guidance_blocks": None}
    return pipe, SIZED | PROMPT | plain | {"height": 32, "width": 32, "num_frames": 3}


def wan_image_to_video():
    sizes = {"text_dim": 16, "freq_dim": 16, "ffn_dim": 16, "rope_max_seq_len": 32, "in_channels": 36, "image_dim": 8}
    model = diffusers.WanTransformer3DModel(num_attention_heads=2, attention_head_dim=12, num_layers=1, **sizes)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    pipe = diffusers.WanImageToVideoPipeline(
        tokenizer=tokenizer(),
        text_encoder=t5(),
        vae=diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=Flow(),
        image_processor=transformers.CLIPImageProcessor(crop_size=16, size=16),
        image_encoder=transformers.CLIPVisionModel(
            transformers.CLIPVisionConfig(image_size=16, patch_size=4, **vision)
        ),
        transformer=model,
    )
    return pipe, SIZED | {"image": photo(16), "num_frames": 5}


def modular_flux():
    classic, options = flux()
    pipe = diffusers.FluxAutoBlocks().init_pipeline()
    pipe.update_components(**{name: part for name, part in classic.components.items() if part is not None})
    return pipe, options | {"output": ["images"]}


def flux3():
    sizes = {"num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 32, "axes_dims_rope": (2, 2, 2, 2)}
    model = diffusers.Flux3Transformer2DModel(4, 4, **HEADS | sizes)
    steps = diffusers.Flux3AutoBlocks()
    steps.sub_blocks.pop("prompt_upsampler")
    pipe = steps.init_pipeline()
    text = {"text_encoder": parts.qwen3_vl(), "tokenizer": parts.qwen3_processor()}
    pipe.update_components(transformer=model, vae=flux2_vae(), scheduler=Flow(), **text)
    return pipe, SIZED | {"height": 32, "width": 32, "text_encoder_out_layers": (1, 2), "output": ["images"]}


def minimax_h3():
    sizes = {"hidden_size": 16, "ffn_dim": 32, "text_dim": 16, "time_embed_hidden_dim": 16, "time_embed_dim": 8}
    sizes |= {"in_channels": 4, "audio_in_channels": 4, "rope_freq_dim": 1, "freq_dim": 8}
    model = diffusers.MiniMaxH3Transformer3DModel(num_layers=2, num_refiner_layers=1, **HEADS | sizes)
    latents = {"latent_channels": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    decoding = {"decoder_num_layers": 2, "decoder_num_attention_heads": 2, "decoder_attention_head_dim": 8}
    decoder = diffusers.AutoencoderKLMiniMaxH3(
        block_out_channels=(4,) * 6, layers_per_block=1, norm_num_groups=2, **latents | decoding
    )
    rates = {"encoder_rates": (2, 2), "decoder_rates": (2, 2), "decoder_kernel_sizes": (4, 4), "sampling_rate": 160}
    layers = {"resblock_kernel_sizes": (3,), "resblock_dilation_sizes": ((1,),), "num_attention_heads": 2}
    audio_vae = diffusers.AutoencoderKLMiniMaxH3Audio(4, latent_dim=16, decoder_dim=16, **latents | rates | layers)
    pipe = diffusers.MiniMaxH3Blocks().init_pipeline()
    # The pipeline reads the output of the language model's 50th layer.
    text = {"text_encoder": parts.qwen3_vl(depth=51), "tokenizer": tokenizer(), "processor": parts.qwen3_processor()}
    schedulers = {"scheduler": diffusers.MiniMaxH3Scheduler(), "audio_scheduler": diffusers.MiniMaxH3Scheduler()}
    pipe.update_components(transformer=model, vae=decoder, audio_vae=audio_vae, **text | schedulers)
    return pipe, PROMPT | {"height": 32, "width": 32, "num_frames": 124, "output": ["videos", "audio"]}


PIPELINES = {
    "Lumina 2": lumina2,
    "HiDream": hidream,
    "HunyuanVideo 1.5": hunyuan_video,
    "FLUX.2 Klein KV": klein_kv,
    "Z-Image": z_image,
    "Qwen-Image": qwen_image,
    "LTX-2": ltx2,
    "Wan image to video": wan_image_to_video,
    "FLUX, modular": modular_flux,
    "FLUX 3, modular": flux3,
    "MiniMax H3, modular": minimax_h3,
}
