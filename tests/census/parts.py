"""Tiny networks that several pipelines share."""

import diffusers
import torch
import transformers


def tokenizer():
    """It needs no files."""
    return transformers.ByT5Tokenizer(model_max_length=16)


def clip(kind=transformers.CLIPTextModel, width=16):
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 16, "vocab_size": 400}
    tokens = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
    return kind(transformers.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **tokens))


def t5(width=16):
    config = transformers.T5Config(vocab_size=400, d_model=width, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config)


def vae(**options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=4, **blocks | options)


def picture(size=16):
    return torch.rand(1, 3, size, size)


def chat_tokenizer(length=16):
    chat = transformers.ByT5Tokenizer(model_max_length=length)
    chat.chat_template = "{{ messages[-1]['content'] }}"
    return chat


def _decoder(width, depth=2):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": width // 2}
    tokens = {"vocab_size": 400, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
    return {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": depth} | heads | tokens


def _qwen_vl_text(width):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [width // 16, width // 16, width // 8]}
    return _decoder(width) | {"rope_parameters": rope}


def qwen_vl(width=16):
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": width}
    config = transformers.Qwen2_5_VLConfig(text_config=_qwen_vl_text(width), vision_config=vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def qwen_vl_text(width=16):
    return transformers.Qwen2_5_VLTextModel(transformers.Qwen2_5_VLTextConfig(**_qwen_vl_text(width)))


def qwen3_vl(width=16, depth=2):
    text = _qwen_vl_text(width) | {"num_hidden_layers": depth}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": width}
    vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision)
    return transformers.Qwen3VLForConditionalGeneration(config)


def qwen3_processor():
    words = chat_tokenizer()
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen3VLVideoProcessor()
    return transformers.Qwen3VLProcessor(images, words, videos, chat_template=words.chat_template)


def qwen3(kind=transformers.Qwen3Model, width=16):
    return kind(transformers.Qwen3Config(**_decoder(width)))


def gemma2(width=16):
    return transformers.Gemma2Model(transformers.Gemma2Config(sliding_window=8, **_decoder(width)))


def gemma3(width=16):
    text = _decoder(width) | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 4})
    config.mm_tokens_per_image = 4
    return transformers.Gemma3ForConditionalGeneration(config)


def llama(width=16):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_decoder(width)))


def mistral(width=16):
    return transformers.MistralForCausalLM(transformers.MistralConfig(sliding_window=8, **_decoder(width)))
