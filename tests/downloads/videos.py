"""Video models. Each function returns what those of `pictures.py` do."""

import diffusers
import torch
import transformers
from diffusers import FlowMatchEulerDiscreteScheduler as Flow
from diffusers.pipelines import ltx2 as ltx2_parts

from sdgraph.models.builders import autoencoders, minimax_h3

from . import parts
from .parts import renamed


def _wan_transformer(channels, outputs=16, **options):
    sizes = {"num_layers": 2, "num_attention_heads": 1, "text_dim": 32, "ffn_dim": 32}
    model = diffusers.WanTransformer3DModel(in_channels=channels, out_channels=outputs, **sizes, **options)
    rules = [(r"^condition_embedder\.", ""), (r"(time|text)_embedder\.linear_1", r"\1_embedding.0")]
    rules += [(r"(time|text)_embedder\.linear_2", r"\1_embedding.2"), ("^time_proj", "time_projection.1")]
    rules += [(r"image_embedder\.norm1", "img_emb.proj.0"), (r"image_embedder\.ff\.net\.0\.proj", "img_emb.proj.1")]
    rules += [(r"image_embedder\.ff\.net\.2", "img_emb.proj.3"), (r"image_embedder\.norm2", "img_emb.proj.4")]
    rules += [
        ("attn1", "self_attn"),
        ("attn2", "cross_attn"),
        (r"to_out\.0", "o"),
        ("to_([qkv])", r"\1"),
        ("norm2", "norm3"),
    ]
    rules += [("add_(.)_proj", r"\1_img"), ("norm_added_k", "norm_k_img"), ("^scale_shift_table", "head.modulation")]
    rules += [("scale_shift_table", "modulation"), ("^proj_out", "head.head"), (r"net\.0\.proj", "0"), (r"net\.2", "2")]
    return model, renamed(model.state_dict(), *rules)


def _wan(kind, model, state, vae=None, **others):
    vae = vae or diffusers.AutoencoderKLWan(base_dim=4)
    unipc = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0)
    pipe = kind(parts.t5_tokenizer(), parts.t5("UMT5"), vae, unipc, transformer=model, **others)
    return pipe, [state, pipe.text_encoder.state_dict(), parts.wan_vae_keys(vae)], {"guidance_scale": 5.0}


def wan():
    return _wan(diffusers.WanPipeline, *_wan_transformer(16))


def wan_i2v():
    sizes = {"hidden_size": 128, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 16}
    config = transformers.CLIPVisionConfig(**sizes, image_size=28, patch_size=14, hidden_act="gelu")
    eyes = {"image_encoder": transformers.CLIPVisionModel(config)}
    eyes["image_processor"] = transformers.CLIPImageProcessor(size={"height": 28, "width": 28}, do_center_crop=False)
    transformer = _wan_transformer(36, image_dim=128, added_kv_proj_dim=128)
    pipe, files, defaults = _wan(diffusers.WanImageToVideoPipeline, *transformer, **eyes)
    vision = renamed(pipe.image_encoder.state_dict(), (r"^(vision_model\.)?", "vision_model."))
    return pipe, [*files, vision | {"visual_projection.weight": torch.ones(4, 128)}], defaults


def wan_experts():
    second, state = _wan_transformer(36)
    others = {"transformer_2": second, "boundary_ratio": 0.9}
    pipe, files, _ = _wan(diffusers.WanImageToVideoPipeline, *_wan_transformer(36), **others)
    pipe.scheduler = Flow(shift=5.0)
    set_timesteps = pipe.scheduler.set_timesteps  # ComfyUI's "simple" schedule, for three steps
    pipe.scheduler.set_timesteps = lambda steps, device: set_timesteps(sigmas=[1, 2 / 3, 1 / 3])
    pipe.register_to_config(boundary_ratio=0.9)
    return pipe, [*files, state], {"guidance_scale": 3.5}


def wan_5b():
    sizes = {"base_dim": 4, "decoder_base_dim": 8, "z_dim": 48, "in_channels": 12, "out_channels": 12, "patch_size": 2}
    statistics = {"latents_mean": autoencoders._WAN22_MEAN, "latents_std": autoencoders._WAN22_STD}
    vae = diffusers.AutoencoderKLWan(**sizes, **statistics, is_residual=True, scale_factor_spatial=16)
    return _wan(diffusers.WanPipeline, *_wan_transformer(48, 48), vae, expand_timesteps=True)


def gemma3(depth=48):
    rope = {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    rope["full_attention"] = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}
    sizes = parts._language(128, depth) | {"head_dim": 8, "sliding_window": 1024, "rope_parameters": rope}
    return transformers.Gemma3TextModel(transformers.Gemma3TextConfig(**sizes))


def _ltx2_vae(is_later):
    options = {"block_out_channels": (8, 16, 32, 64), "decoder_block_out_channels": (8, 16, 32)}
    if is_later:
        options = {"block_out_channels": (8, 16, 32, 32), "decoder_block_out_channels": (8, 16, 16, 32)}
        options |= dict.fromkeys(("layers_per_block", "decoder_layers_per_block"), (4, 6, 4, 2, 2))
        options |= {"decoder_spatio_temporal_scaling": (True,) * 4, "decoder_inject_noise": (False,) * 5}
        options |= {"upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial")}
        options |= {
            "upsample_residual": (False,) * 4,
            "upsample_factor": (2, 2, 1, 2),
            "decoder_spatial_padding_mode": "zeros",
        }
    ratios = {"spatial_compression_ratio": 32, "temporal_compression_ratio": 8}
    vae = diffusers.AutoencoderKLLTX2Video(latent_channels=4, decoder_causal=False, **ratios, **options)
    vae.latents_mean.normal_()
    rules = [
        (r"down_blocks\.(\d)(\.downsamplers\.0)?", lambda found: f"down_blocks.{2 * int(found[1]) + bool(found[2])}"),
        (r"up_blocks\.(\d)(\.upsamplers\.0)?", lambda found: f"up_blocks.{2 * int(found[1]) + 2 - bool(found[2])}"),
    ]
    rules += [(r"encoder\.mid_block", "encoder.down_blocks.8"), ("mid_block", "up_blocks.0"), ("resnets", "res_blocks")]
    return vae, renamed(vae.state_dict(), *rules, LTX2_STATISTICS, ("^", "vae."))


LTX2_STATISTICS = r"^latents_(mean|std)", r"per_channel_statistics.\1-of-means"


def ltx2(is_later=False):
    """One file holds every network but the text encoder."""
    sizes = {"in_channels": 4, "out_channels": 4, "attention_head_dim": 8, "cross_attention_dim": 256}
    sizes |= {
        "audio_in_channels": 16,
        "audio_out_channels": 16,
        "audio_attention_head_dim": 4,
        "audio_cross_attention_dim": 128,
    }
    flags = ("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod", "perturbed_attn")
    sizes |= dict.fromkeys(flags, is_later) | {"use_prompt_embeddings": not is_later, "caption_channels": 128}
    model = diffusers.LTX2VideoTransformer3DModel(num_layers=1, rope_type="split", **sizes)
    sides = {
        "video_hidden_dim": 256,
        "audio_hidden_dim": 128,
        "per_modality_projections": is_later,
        "proj_bias": is_later,
    }
    for side, head in (("video", 8), ("audio", 4)):
        sides |= {f"{side}_connector_num_attention_heads": 32 if is_later else 1, f"{side}_connector_num_layers": 1}
        sides |= {f"{side}_connector_attention_head_dim": head if is_later else 128, f"{side}_gated_attn": is_later}
    connectors = ltx2_parts.LTX2TextConnectors(caption_channels=128, rope_type="split", **sides)
    (vae, whole), audio_vae = _ltx2_vae(is_later), diffusers.AutoencoderKLLTX2Audio(16, latent_channels=1)
    vocoder = (
        ltx2_parts.LTX2VocoderWithBWE(hidden_channels=64, bwe_hidden_channels=32)
        if is_later
        else ltx2_parts.LTX2Vocoder(hidden_channels=32)
    )
    words = {text: number for number, text in enumerate(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *"▁afox"])}
    tokenizer = transformers.GemmaTokenizer(words, [], add_bos_token=True)
    pipe = diffusers.LTX2Pipeline(Flow(), vae, audio_vae, gemma3(), tokenizer, connectors, model, vocoder)
    norms, inside = ("norm_([qk])", r"\1_norm"), ("^", "model.diffusion_model.")
    rules = [
        ("proj_in", "patchify_proj"),
        (r"^(audio_)?time_embed", r"\1adaln_single"),
        ("prompt_adaln", "prompt_adaln_single"),
    ]
    rules += [
        (r"av_cross_attn_(\w+_scale_shift)\.", r"av_ca_\1_adaln_single."),
        (r"av_cross_attn_[a-z]+_(\w+_gate)", r"av_ca_\1_adaln_single"),
    ]
    rules += [(r"(video|audio)_a2v_cross_attn_scale_shift_table", r"scale_shift_table_a2v_ca_\1")]
    whole |= renamed(model.state_dict(), *rules, norms, inside)
    rules = [("_connector", "_embeddings_connector"), ("transformer_blocks", "transformer_1d_blocks"), norms, inside]
    whole |= renamed(
        connectors.state_dict(), *rules, (r".*\.(\w*)text_proj_in", r"text_embedding_projection.\1aggregate_embed")
    )
    whole |= renamed(audio_vae.state_dict(), LTX2_STATISTICS, ("^", "audio_vae."))
    rules = [("upsamplers", "ups"), ("resnets", "resblocks"), ("conv_in", "conv_pre"), ("(conv|act)_out", r"\1_post")]
    whole |= renamed(vocoder.state_dict(), *rules, (r"downsample\.", "downsample.lowpass."), ("^", "vocoder."))
    plain = {"guidance_scale": 1.0, "stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
    plain |= {f"audio_{name}": value for name, value in plain.items()}
    return (
        pipe,
        (whole, renamed(pipe.text_encoder.state_dict(), ("^", "model."))),
        plain | {"sigmas": ltx2_parts.utils.DISTILLED_SIGMA_VALUES},
    )


def ltx23():
    return ltx2(is_later=True)


def h3(is_pruned=False):
    """The text encoder's file ends with its 50th layer. A pruned file tabulates the time's embedding."""
    sizes = {"num_layers": 2, "num_refiner_layers": 1, "num_attention_heads": 1, "hidden_size": 32, "ffn_dim": 48}
    model = diffusers.MiniMaxH3Transformer3DModel(**sizes, text_dim=32, time_embed_hidden_dim=32, time_embed_dim=8)
    sizes = {"block_out_channels": (32,) * 6, "decoder_num_layers": 1, "decoder_num_attention_heads": 2}
    vae = diffusers.AutoencoderKLMiniMaxH3(**sizes, latents_mean=minimax_h3._MEAN, latents_std=minimax_h3._STD)
    for name, weight in vae.named_parameters():
        if ".scale" in name:  # these start at zero, which would hide the blocks
            torch.nn.init.ones_(weight)
    statistics = {"latents_mean": torch.randn(32), "latents_std": torch.rand(32)}
    lists = {name: values.tolist() for name, values in statistics.items()}
    audio_vae = diffusers.AutoencoderKLMiniMaxH3Audio(2, latent_dim=64, decoder_dim=128, **lists)
    encoder, processor, text = parts.qwen_vl(3, 51)
    pipe = diffusers.MiniMaxH3Blocks().init_pipeline()
    pipe.__class__ = type("Short", (type(pipe),), {"min_duration": 0})
    pipe.update_components(transformer=model, vae=vae, audio_vae=audio_vae, text_encoder=encoder, processor=processor)
    schedulers = {"scheduler": diffusers.MiniMaxH3Scheduler(12.0), "audio_scheduler": diffusers.MiniMaxH3Scheduler(3.0)}
    pipe.update_components(tokenizer=processor.tokenizer, **schedulers)

    def gate_first(state):
        return {key: torch.cat(one.chunk(2)[::-1]) if ".ff.net.0." in key else one for key, one in state.items()}

    rules = [("refiner_blocks", "blocks"), ("^transformer_blocks", "blocks"), ("^proj_in", "video_patch_proj")]
    rules += [
        ("^audio_proj_in", "audio_patch_proj"),
        ("context_embedder", "condition_proj"),
        ("^proj_out", "final_layer.video_out"),
    ]
    rules += [
        ("^audio_proj_out", "final_layer.audio_out"),
        (r"^norm_out\.linear", "final_layer.adaln_proj.linear"),
        ("^norm_out", "final_layer"),
    ]
    rules += [
        ("linear_1", "proj_in"),
        ("linear_2", "proj_out"),
        ("norm_([qk])", r"\1_norm"),
        (r"to_out\.0", "out_proj"),
    ]
    rules += [
        (r"ff\.net\.0\.proj", "mlp.fc1"),
        (r"ff\.net\.2", "mlp.fc2"),
        *((f"to_{name}", f"qkv_proj#{n}") for n, name in enumerate("qkv")),
    ]
    state = renamed(gate_first(model.state_dict()), *rules)
    if is_pruned:
        table = torch.nn.functional.silu(model.time_embedder(model.time_proj(torch.linspace(0, 1, 1025)))).detach()
        state = {key: one for key, one in state.items() if "time_embedder" not in key} | {"adaln_t_table": table}
    rules = [
        (r"down_blocks\.(\d)\.resnets", r"down.\1.block"),
        (r"down_blocks\.(\d)\.downsamplers\.0", r"down.\1.downsample"),
    ]
    rules += [("conv_shortcut", "nin_shortcut"), (r"decoder\.proj_in", "decoder.x_embedder"), (r"to_out\.0", "to_out")]
    rules += [
        (r"net\.0\.proj", "w1"),
        (r"net\.2", "w2"),
        *((rf"to_{name}\.", f"to_qkv#{n}.") for n, name in enumerate("qkv")),
    ]
    pixels = renamed(gate_first(vae.state_dict()), *rules)
    pixels |= {
        key: one.unflatten(0, (3, 2, 64)).transpose(0, 1).flatten(0, 2)
        for key, one in pixels.items()
        if "to_qkv" in key
    }
    sound = {key: one for key, one in audio_vae.state_dict().items() if not key.endswith(("weight_g", "weight_v"))}
    sound |= {
        f"{name}.weight": one.weight.detach() for name, one in audio_vae.named_modules() if hasattr(one, "weight_g")
    }
    text = {key: one for key, one in text.items() if not key.startswith(("model.layers.50.", "model.norm."))}
    return pipe, (state, text, pixels, sound | statistics), {}


def h3_pruned():
    return h3(is_pruned=True)
