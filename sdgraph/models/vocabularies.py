"""Finds the tokenizer of a text encoder that comes as a single file, and makes the processors for pictures."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from sdgraph._errors import InputError
from sdgraph.formats.contents import KINDS, Part
from sdgraph.formats.diffusers_index import read_json
from sdgraph.formats.gguf_header import read_header
from sdgraph.formats.weight_files import sniff, tensor_entries

from .checkpoint import read_safetensors
from .tokenizer import CONTEXT_LENGTH, vocabulary_and_merges

log = logging.getLogger("sdgraph")

# For each kind of text encoder: transformers' class, and a public repository (and folder) that has its vocabulary.
_TOKENIZERS = {
    "clip": ("CLIPTokenizer", "", ""),
    "t5": ("T5Tokenizer", "google-t5/t5-small", ""),
    "umt5": ("T5Tokenizer", "google/umt5-xxl", ""),
    "qwen3": ("Qwen2Tokenizer", "Qwen/Qwen3-4B", ""),
    "qwen3_vl": ("Qwen2Tokenizer", "Qwen/Qwen3-VL-4B-Instruct", ""),
    "qwen2_vl": ("Qwen2Tokenizer", "Qwen/Qwen2.5-VL-7B-Instruct", ""),
    "gemma3": ("GemmaTokenizer", "Lightricks/LTX-2", "tokenizer/"),
    "mistral": ("TokenizersBackend", "mistralai/Mistral-Small-3.1-24B-Instruct-2503", ""),
}
_CONTROL, _USER_DEFINED, _UNUSED = 3, 4, 5  # GGUF's types of token
# Mistral's chat format, for the system message and the one prompt that FLUX.2 gives it.
_MISTRAL_CHAT = (
    "<s>[SYSTEM_PROMPT]{{ messages[0].content[0].text }}[/SYSTEM_PROMPT][INST]{{ messages[1].content[0].text }}[/INST]"
)
_QWEN3_PICTURES = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def tokenizer_for(part: Part, folder: Path | None, is_clip_g: bool = False) -> Any:
    """Take the first of: a folder that the user gave, the vocabulary in the encoder's file, and the public one."""
    name, repository, subfolder = _TOKENIZERS[part.kind]
    kind = getattr(transformers, name)
    if part.kind == "clip":  # open_clip brings this vocabulary along
        padding = {"pad_token": "!"} if is_clip_g else {}
        return kind(*vocabulary_and_merges(), model_max_length=CONTEXT_LENGTH, **padding)
    if folder:
        named = str(read_json(folder / "tokenizer_config.json").get("tokenizer_class", name))
        if part.kind != "mistral" and not named.startswith(name):
            raise InputError(f"--tokenizer {folder} is not a {name}, which {KINDS[part.kind].label} needs")
        return _checked(part, kind.from_pretrained(folder, local_files_only=True))
    if (own := _from_file(kind, part)) is not None:
        return _checked(part, own)
    log.info("the vocabulary for %s is that of %s, through the Hugging Face cache", part.path.name, repository)
    import huggingface_hub

    try:
        names = ("tokenizer.json", "tokenizer_config.json")
        files = [huggingface_hub.hf_hub_download(repository, subfolder + file) for file in names]
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        reason = " ".join(str(error).split())[:150]
        raise InputError(
            f"can't download the vocabulary of {repository}: {reason}. Pass a copy with --tokenizer"
        ) from error
    return _checked(part, kind.from_pretrained(Path(files[0]).parent, local_files_only=True))


def _from_file(kind: Any, part: Part) -> Any:
    """A GGUF file lists its tokens. ComfyUI's UMT5 and Gemma files hold a SentencePiece model as a tensor of bytes."""
    if sniff(part.path) == "gguf":
        values = read_header(part.path).values
        if "tokenizer.ggml.tokens" not in values or part.kind in ("gemma3", "mistral"):  # these need more than tokens
            return None
        return _from_gguf(kind, {key.rpartition(".")[2]: values[key] for key in values if key.startswith("tokenizer.")})
    if "spiece_model" not in tensor_entries(part.path):
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model" if part.kind == "gemma3" else "spiece.model").write_bytes(
            read_safetensors(part.path)["spiece_model"].numpy().tobytes()
        )
        options = {"add_bos_token": True} if part.kind == "gemma3" else {"extra_ids": 0}
        try:
            return kind.from_pretrained(folder, local_files_only=True, **options)
        except Exception as error:  # transformers tries several readers, and raises the last one's error
            raise InputError(f"the vocabulary in {part.path} is damaged; pass another with --tokenizer") from error


def _from_gguf(kind: Any, values: dict[str, Any]) -> Any:
    types = values.get("token_type") or [0] * len(values["tokens"])
    tokens = [token for token, kind_of in zip(values["tokens"], types, strict=False) if kind_of != _UNUSED]
    if "merges" not in values:
        rules = bytes(number & 255 for number in values.get("precompiled_charsmap", ())) or None
        return kind(list(zip(tokens, values["scores"], strict=False)), _spm_precompiled_charsmap=rules, extra_ids=0)
    merges = [tuple(merge.split(" ", 1)) for merge in values["merges"]]
    tokenizer = kind(
        {token: number for number, token in enumerate(tokens)}, merges, chat_template=values.get("chat_template")
    )
    tokenizer.add_tokens(
        [token for token, kind_of in zip(tokens, types, strict=False) if kind_of in (_CONTROL, _USER_DEFINED)]
    )
    return tokenizer


def _checked(part: Part, tokenizer: Any) -> Any:
    """transformers makes a tokenizer of a few tokens when a folder has no vocabulary."""
    if not tokenizer("a", add_special_tokens=False).input_ids or tokenizer.unk_token_id in tokenizer("a").input_ids:
        raise InputError(
            f"the tokenizer for {part.path} has no vocabulary; --tokenizer needs a folder with tokenizer.json"
        )
    if part.kind.startswith("qwen3") and not tokenizer.chat_template:
        raise InputError(f"the tokenizer for {part.path} has no chat template; pass Qwen3's own with --tokenizer")
    if part.kind == "mistral":
        tokenizer.chat_template, tokenizer.pad_token, tokenizer.padding_side = _MISTRAL_CHAT, "<pad>", "left"
    return tokenizer


def processors_for(parts: Mapping[str, Part], components: Mapping[str, Any]) -> dict[str, Any]:
    """The pipeline's components that prepare pictures for its text encoder, or for its image encoder."""
    if encoder := components.get("image_encoder"):
        size = dict.fromkeys(("height", "width"), encoder.config.image_size)
        return {"image_processor": transformers.CLIPImageProcessor(size=size, do_center_crop=False)}
    kind, tokenizer, config = parts["text_encoder"].kind, components["tokenizer"], components["text_encoder"].config
    if not kind.endswith("_vl"):
        return {}
    for name, token in (("image", "image_pad"), ("video", "video_pad"), ("vision_start", "vision_start")):
        setattr(config, f"{name}_token_id", tokenizer.convert_tokens_to_ids(f"<|{token}|>"))
    if kind == "qwen2_vl":
        pictures = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 3584**2})
        return {"processor": transformers.Qwen2VLProcessor(pictures, tokenizer, transformers.Qwen2VLVideoProcessor())}
    pictures = transformers.Qwen2VLImageProcessor(
        size={"shortest_edge": 256**2, "longest_edge": 4096**2}, **_QWEN3_PICTURES
    )
    videos = transformers.Qwen3VLVideoProcessor()
    return {
        "processor": transformers.Qwen3VLProcessor(pictures, tokenizer, videos, chat_template=tokenizer.chat_template)
    }
