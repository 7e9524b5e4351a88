"""Finds the tokenizer of a text encoder that comes as a single file."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import transformers

from sdgraph._errors import InputError
from sdgraph.formats.contents import KINDS, Part
from sdgraph.formats.diffusers_index import read_json
from sdgraph.formats.gguf_header import read_header
from sdgraph.formats.weight_files import sniff

from .tokenizer import CONTEXT_LENGTH, vocabulary_and_merges

log = logging.getLogger("sdgraph")

# For each kind of text encoder: transformers' class, and a public repository that has its vocabulary.
_TOKENIZERS = {
    "clip": ("CLIPTokenizer", ""),
    "t5": ("T5Tokenizer", "google-t5/t5-small"),
    "qwen3": ("Qwen2Tokenizer", "Qwen/Qwen3-4B"),
    "qwen2_vl": ("Qwen2Tokenizer", "Qwen/Qwen2.5-VL-7B-Instruct"),
}
_CONTROL, _USER_DEFINED, _UNUSED = 3, 4, 5  # GGUF's types of token


def tokenizer_for(part: Part, folder: Path | None) -> Any:
    """Take the first of: a folder that the user gave, the vocabulary in the encoder's GGUF file, and the public one."""
    name, repository = _TOKENIZERS[part.kind]
    kind = getattr(transformers, name)
    if part.kind == "clip":  # open_clip brings this vocabulary along
        return kind(*vocabulary_and_merges(), model_max_length=CONTEXT_LENGTH)
    if folder:
        if not str(read_json(folder / "tokenizer_config.json").get("tokenizer_class", name)).startswith(name):
            raise InputError(f"--tokenizer {folder} is not a {name}, which {KINDS[part.kind].label} needs")
        return _checked(part, kind.from_pretrained(folder, local_files_only=True))
    values = read_header(part.path).values if sniff(part.path) == "gguf" else {}
    if "tokenizer.ggml.tokens" in values:
        return _checked(
            part,
            _from_gguf(kind, {key.rpartition(".")[2]: values[key] for key in values if key.startswith("tokenizer.")}),
        )
    log.info("%s has no vocabulary, so that of %s is used, through the Hugging Face cache", part.path.name, repository)
    import huggingface_hub

    try:
        files = [
            huggingface_hub.hf_hub_download(repository, file) for file in ("tokenizer.json", "tokenizer_config.json")
        ]
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        reason = " ".join(str(error).split())[:150]
        raise InputError(
            f"can't download the vocabulary of {repository}: {reason}. Pass a copy with --tokenizer"
        ) from error
    return _checked(part, kind.from_pretrained(Path(files[0]).parent, local_files_only=True))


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
    if part.kind == "qwen3" and not tokenizer.chat_template:
        raise InputError(f"the tokenizer for {part.path} has no chat template; pass Qwen3's own with --tokenizer")
    return tokenizer
