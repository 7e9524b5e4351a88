"""Each function returns diffusers' pipeline of a small model, its files' weights, and the keywords for its defaults."""

import diffusers
import torch
import transformers
from diffusers import FlowMatchEulerDiscreteScheduler as Flow

from sdgraph.models.tokenizer import vocabulary_and_merges

from . import parts
from .parts import _vae, flux_vae, original_vae, qwen3, qwen_tokenizer, renamed


def z_image():
    model = diffusers.ZImageTransformer2DModel(
        dim=256, n_layers=2, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=32
    )
    for token in (model.x_pad_token, model.cap_pad_token):
        torch.nn.init.normal_(token)
    pipe = diffusers.ZImagePipeline(Flow(shift=3.0), flux_vae(), qwen3(3), qwen_tokenizer(), model)
    rules = (r"^all_(\w+)\.2-1", r"\1"), (r"to_out\.0", "out"), (r"norm_([qk])", r"\1_norm")
    rules += (("to_q", "qkv#0"), ("to_k", "qkv#1"), ("to_v", "qkv#2"))
    files = renamed(model.state_dict(), *rules), pipe.text_encoder.state_dict(), original_vae(pipe.vae)
    return pipe, files, {"num_inference_steps": 8, "guidance_scale": 0.0}


def _flux2_keys(model):
    state = model.state_dict()
    state["norm_out.linear.weight"] = torch.cat(state["norm_out.linear.weight"].chunk(2)[::-1])
    rules = [("x_embedder", "img_in"), ("context_embedder", "txt_in"), (r"(modulation\w*)\.linear", r"\1.lin")]
    rules += [
        (r".*guidance_embedder\.linear_1", "guidance_in.in_layer"),
        (r".*guidance_embedder\.linear_2", "guidance_in.out_layer"),
    ]
    rules += [
        (r".*timestep_embedder\.linear_1", "time_in.in_layer"),
        (r".*timestep_embedder\.linear_2", "time_in.out_layer"),
    ]
    rules += [(r"^proj_out", "final_layer.linear"), (r"^norm_out\.linear", "final_layer.adaLN_modulation.1")]
    rules += [("single_transformer_blocks", "single_blocks"), ("transformer_blocks", "double_blocks")]
    rules += [
        (r"attn\.to_qkv_mlp_proj", "linear1"),
        (r"attn\.to_out\.w", "linear2.w"),
        (r"attn\.to_out\.0", "img_attn.proj"),
    ]
    rules += [(r"attn\.to_add_out", "txt_attn.proj"), (r"\.ff\.", ".img_mlp."), (r"\.ff_context\.", ".txt_mlp.")]
    rules += [("linear_in", "0"), ("linear_out", "2")]
    for number, (letter, name) in enumerate({"q": "query", "k": "key", "v": "value"}.items()):
        rules += [
            (rf"\.attn\.to_{letter}\.", f".img_attn.qkv#{number}."),
            (rf"\.attn\.add_{letter}_proj", f".txt_attn.qkv#{number}"),
        ]
        rules += [(rf"(single_blocks\.\d+)\.attn\.norm_{letter}\.weight", rf"\1.norm.{name}_norm.scale")]
        rules += [(rf"\.attn\.norm_{letter}\.weight", f".img_attn.norm.{name}_norm.scale")]
        rules += [(rf"\.attn\.norm_added_{letter}\.weight", f".txt_attn.norm.{name}_norm.scale")]
    return renamed(state, *rules)


def _flux2_vae(**options):
    vae = _vae(diffusers.AutoencoderKLFlux2, **options)
    vae.bn.running_mean.normal_(), vae.bn.running_var.uniform_(0.5, 2)
    return vae


FLUX2_SIZES = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "joint_attention_dim": 96}


def klein():
    model, vae = diffusers.Flux2Transformer2DModel(**FLUX2_SIZES, guidance_embeds=False), _flux2_vae()
    pipe = diffusers.Flux2KleinPipeline(Flow(use_dynamic_shifting=True), vae, qwen3(28), qwen_tokenizer(), model, True)
    files = _flux2_keys(model), pipe.text_encoder.state_dict(), vae.state_dict()
    return pipe, files, {"num_inference_steps": 4, "guidance_scale": 1.0}


def flux2():
    """Its text encoder's file ends after the last layer that is read, and its VAE has a narrower decoder."""
    model = diffusers.Flux2Transformer2DModel(**FLUX2_SIZES)
    vae = _flux2_vae(widths=(64, 64), decoder_block_out_channels=(32, 32))
    rope = {"rope_type": "default", "rope_theta": 1e9}
    config = transformers.MistralConfig(
        **parts._language(32, 31), head_dim=128, rope_parameters=rope, rms_norm_eps=1e-5, sliding_window=None
    )
    tokenizer = transformers.TokenizersBackend(tokenizer_object=qwen_tokenizer().backend_tokenizer, padding_side="left")
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.chat_template = (
        "<s>{% for one in messages %}{% set mark = 'INST' if one.role == 'user' else 'SYSTEM_PROMPT' %}"
        "[{{ mark }}]{{ one.content[0].text }}[/{{ mark }}]{% endfor %}"
    )
    encoder = transformers.MistralForCausalLM(config)
    pipe = diffusers.Flux2Pipeline(Flow(use_dynamic_shifting=True), vae, encoder, tokenizer, model)
    text = {key: value for key, value in encoder.state_dict().items() if ".30." not in key and ".norm." not in key}
    return pipe, (_flux2_keys(model), text, vae.state_dict()), {"num_inference_steps": 20, "guidance_scale": 4.0}


def flux3(is_distilled=False):
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1, "joint_attention_dim": 256}
    model, vae = diffusers.Flux3Transformer2DModel(**sizes, flow_map=is_distilled), _flux2_vae()
    encoder, processor, text = parts.qwen_vl(3, 33)
    blocks = diffusers.Flux3DistilledAutoBlocks() if is_distilled else diffusers.Flux3AutoBlocks()
    blocks.sub_blocks.pop("prompt_upsampler")
    pipe = blocks.init_pipeline()
    pipe.update_components(transformer=model, vae=vae, text_encoder=encoder, tokenizer=processor)
    state = model.state_dict()
    state["norm_out.linear.weight"] = torch.cat(state["norm_out.linear.weight"].chunk(2)[::-1])
    rules = [("x_embedders", "emb_in"), ("context_embedder", "txt_in"), ("^mode_blocks", "content_mode_blocks")]
    rules += [
        ("single_transformer", "single"),
        ("target_timestep_embedder", "ref_time_in"),
        ("timestep_embedder", "time_in"),
    ]
    rules += [("linear_1", "in_layer"), ("linear_2", "out_layer"), ("proj_out", "final_layer.image.linear")]
    rules += [(r"norm_out\.linear", "final_layer.image.adaLN_modulation.1"), (r"(modulations\.\w+)\.linear", r"\1.lin")]
    rules += [(r"attn\.to_out\.0", "attn_out"), (r"ff\.linear", "mlp")]
    rules += [(r"attn\.norm_q\.weight", "norm.query_norm.scale"), (r"attn\.norm_k\.weight", "norm.key_norm.scale")]
    rules += [(rf"attn\.to_{name}", f"qkv#{n}" if is_distilled else f"{name}_proj") for n, name in enumerate("qkv")]
    return pipe, (renamed(state, *rules), text, vae.state_dict()), {}


def flux3_distilled():
    return flux3(is_distilled=True)


def _qwen_flow():
    return Flow(use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02)


def qwen_image(is_2511=False):
    (encoder, processor, text), vae = parts.qwen_vl(2, 2, 256), diffusers.AutoencoderKLQwenImage(base_dim=4)
    sizes = {"num_layers": 1, "num_attention_heads": 1, "joint_attention_dim": 256}
    model = diffusers.QwenImageTransformer2DModel(**sizes, zero_cond_t=is_2511)
    state, networks = model.state_dict(), (_qwen_flow(), vae, encoder, processor.tokenizer)
    if is_2511:
        pipe = diffusers.QwenImageEditPlusPipeline(*networks, processor, model)
        state["__index_timestep_zero__"] = torch.zeros(0)
    else:
        pipe = diffusers.QwenImagePipeline(*networks, model)
    defaults = {"num_inference_steps": 40 if is_2511 else 20, "true_cfg_scale": 4.0, "negative_prompt": " "}
    return pipe, (state, text, parts.wan_vae_keys(vae)), defaults


def qwen_edit():
    return qwen_image(is_2511=True)


def qwen_image21():
    encoder, processor, text = parts.qwen_vl(3, 4)
    model = diffusers.QwenImage21Transformer2DModel(num_layers=1, num_attention_heads=1, context_in_dim=32)
    vae = diffusers.AutoencoderKLQwenImage21(base_dim=4, decoder_base_dim=8)
    pipe = diffusers.QwenImage21Pipeline(_qwen_flow(), vae, encoder, processor, model)
    state = renamed(
        model.state_dict(), (r"img_mlp\.gate_layer", "img_mlp.gate_up#0"), (r"img_mlp\.proj", "img_mlp.gate_up#1")
    )
    # The file's convolutions have a time axis of length 1.
    pixels = {key: value[:, :, None] if value.dim() == 4 else value for key, value in parts.wan_vae_keys(vae).items()}
    return pipe, (state, text, pixels), {"num_inference_steps": 25}


def krea2():
    (encoder, processor, text), vae = parts.qwen_vl(3, 36), diffusers.AutoencoderKLQwenImage(base_dim=4)
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 48}
    sizes |= {f"text_{name}": value for name, value in sizes.items()}
    model = diffusers.Krea2Transformer2DModel(num_layers=1, text_hidden_dim=32, **sizes)
    pipe = diffusers.Krea2Pipeline(
        Flow(use_dynamic_shifting=True), vae, encoder.model, processor.tokenizer, model, None, True
    )
    rules = [("^img_in", "first"), (r"^time_embed\.linear_1", "tmlp.0"), (r"^time_embed\.linear_2", "tmlp.2")]
    rules += [
        ("^time_mod_proj", "tproj.1"),
        (r"^txt_in\.norm\.weight", "txtmlp.0.scale"),
        ("^text_fusion", "txtfusion"),
    ]
    rules += [(r"^txt_in\.linear_1", "txtmlp.1"), (r"^txt_in\.linear_2", "txtmlp.3"), ("^transformer_blocks", "blocks")]
    rules += [
        (r"^final_layer\.scale_shift_table", "last.modulation.lin"),
        (r"^final_layer\.norm\.weight", "last.norm.scale"),
    ]
    rules += [
        ("^final_layer", "last"),
        (r"to_out\.0", "wo"),
        ("to_gate", "gate"),
        ("to_([qkv])", r"w\1"),
        (r"\.ff\.", ".mlp."),
    ]
    rules += [(r"norm_([qk])\.weight", r"qknorm.\1norm.scale"), (r"norm1\.weight", "prenorm.scale")]
    rules += [(r"norm2\.weight", "postnorm.scale"), ("scale_shift_table", "mod.lin")]
    state = {
        key: one.flatten() if key.endswith("mod.lin") else one
        for key, one in renamed(model.state_dict(), *rules).items()
    }
    return pipe, (state, text, parts.wan_vae_keys(vae)), {"num_inference_steps": 8, "guidance_scale": 0.0}


def sd35():
    sizes = {"num_layers": 2, "num_attention_heads": 1, "caption_projection_dim": 64, "pos_embed_max_size": 16}
    sizes |= {"joint_attention_dim": 256, "pooled_projection_dim": 192, "dual_attention_layers": (0,)}
    model = diffusers.SD3Transformer2DModel(**sizes, qk_norm="rms_norm")
    plain = {"use_quant_conv": False, "use_post_quant_conv": False}
    vae = _vae(diffusers.AutoencoderKL, latent_channels=16, scaling_factor=1.5305, shift_factor=0.0609, **plain)
    clips = []
    for width, activation, padding in ((64, "quick_gelu", "<|endoftext|>"), (128, "gelu", "!")):
        sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 32, "num_hidden_layers": 2}
        config = transformers.CLIPTextConfig(**sizes, num_attention_heads=width // 64, hidden_act=activation)
        words = transformers.CLIPTokenizer(*vocabulary_and_merges(), model_max_length=77, pad_token=padding)
        clips += [transformers.CLIPTextModelWithProjection(config), words]
    torch.nn.init.eye_(clips[0].text_projection.weight)
    pipe = diffusers.StableDiffusion3Pipeline(
        model, Flow(shift=3.0), vae, *clips, parts.t5(width=256), parts.t5_tokenizer()
    )
    state = model.state_dict()
    for key in (
        f"{layer}.linear.{part}"
        for layer in ("norm_out", "transformer_blocks.1.norm1_context")
        for part in ("weight", "bias")
    ):
        state[key] = torch.cat(state[key].chunk(2)[::-1])
    rules = [
        (r"^pos_embed\.pos_embed", "pos_embed"),
        (r"^pos_embed\.proj", "x_embedder.proj"),
        ("transformer_", "joint_"),
    ]
    rules += [
        (r".*timestep_embedder", "t_embedder"),
        (r".*text_embedder\.l", "y_embedder.l"),
        ("linear_1", "mlp.0"),
        ("linear_2", "mlp.2"),
    ]
    rules += [("^proj_out", "final_layer.linear"), (r"^norm_out\.linear", "final_layer.adaLN_modulation.1")]
    rules += [(r"(norm1|ff)_context", r"context_block.\1"), (r"attn\.to_add_out", "context_block.attn.proj")]
    rules += [(r"attn\.add_(.)_proj", r"context_block.attn.to_\1"), (r"attn\.norm_added", "context_block.attn.norm")]
    rules += [
        (r"(blocks\.\d)\.(?!context)", r"\1.x_block."),
        (r"norm1\.linear", "adaLN_modulation.1"),
        (r"to_out\.0", "proj"),
    ]
    rules += [(r"ff\.net\.0\.proj", "mlp.fc1"), (r"ff\.net\.2", "mlp.fc2"), ("norm_([qk])", r"ln_\1")]
    rules += [(f"to_{name}", f"qkv#{n}") for n, name in enumerate("qkv")]
    whole = renamed(state, *rules, ("^", "model.diffusion_model.")) | renamed(
        original_vae(vae), ("^", "first_stage_model.")
    )
    clip_l = {key: value for key, value in clips[0].state_dict().items() if "projection" not in key}
    whole |= renamed(clip_l, ("^", "text_encoders.clip_l.transformer."))
    whole |= renamed(clips[2].state_dict(), ("^", "text_encoders.clip_g.transformer."))
    return pipe, (whole, pipe.text_encoder_3.state_dict()), {"num_inference_steps": 20, "guidance_scale": 4.0}
