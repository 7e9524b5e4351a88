"""open_clip's tokenizer, which gives the original ids for every family."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path
from typing import Any

START, END, CONTEXT_LENGTH = 49406, 49407, 77
_LARGEST_WORD_CACHE = 50_000


@functools.cache
def _tokenizer() -> Any:
    # Load only tokenizer.py. Importing the package would import timm and torchvision, which takes seconds,
    # and torchvision often doesn't match a vendor's torch.
    package = importlib.util.find_spec("open_clip")
    if package and package.origin:
        spec = importlib.util.spec_from_file_location("_clip_tokenizer", Path(package.origin).with_name("tokenizer.py"))
        if spec and spec.loader:
            module = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except (ImportError, OSError):
                pass
            else:
                return module.SimpleTokenizer()
    return importlib.import_module("open_clip").SimpleTokenizer()


def encode(text: str) -> list[int]:
    """Token ids, without the start and end tokens."""
    if len(_tokenizer().cache) > _LARGEST_WORD_CACHE:  # it grows with every new word
        _tokenizer.cache_clear()
    return list(_tokenizer().encode(text))


def vocabulary_and_merges() -> tuple[dict[str, int], list[tuple[str, str]]]:
    """The arguments from which transformers makes its CLIPTokenizer."""
    words = {word: number for word, number in _tokenizer().encoder.items() if number < START}
    return words | {"<|startoftext|>": START, "<|endoftext|>": END}, list(_tokenizer().bpe_ranks)


def frame(ids: list[int], padding: int) -> list[int]:
    """Cut or pad to the encoder's 77 positions."""
    framed = [START, *ids[: CONTEXT_LENGTH - 2], END]
    return framed + [padding] * (CONTEXT_LENGTH - len(framed))
