"""A1111's prompt syntax: `(word:1.2)`, `(word)`, `[word]`, `BREAK` and `<lora:name:0.8>`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from sdgraph._errors import InputError

CHUNK_TOKENS = 75
MOST_CHUNKS = 16
_EMPHASIS = 1.1
_COMMA, _COMMA_REACH = 267, 20  # a full chunk ends at a comma if one is this near
_PIECE = re.compile(r"\\[\\()\[\]]|[(\[\])]|:\s*([+-]?(?:\d+\.?\d*|\.\d+))\s*\)|\bBREAK\b|.", re.DOTALL)
_LORA_TAG = re.compile(r"<lora:([^:<>]+)(?::([^<>]*))?>")

Chunk = list[tuple[int, float]]  # token ids and their weights


def weighted_text(prompt: str) -> list[tuple[str | None, float]]:
    """Split a prompt into runs of equal weight. None stands for BREAK."""
    texts: list[str | None] = []
    weights: list[float] = []
    opened: dict[str, list[int]] = {"(": [], "[": []}

    def close(bracket: str, factor: float) -> None:
        start = opened[bracket].pop()
        weights[start:] = [weight * factor for weight in weights[start:]]

    for match in _PIECE.finditer(prompt):
        piece = match[0]
        if piece in opened:
            opened[piece].append(len(texts))
        elif (match[1] or piece == ")") and opened["("]:
            close("(", float(match[1] or _EMPHASIS))
        elif piece == "]" and opened["["]:
            close("[", 1 / _EMPHASIS)
        else:
            texts.append(None if piece == "BREAK" else piece[1:] if len(piece) == 2 and piece[0] == "\\" else piece)
            weights.append(1.0)
    for bracket, factor in (("(", _EMPHASIS), ("[", 1 / _EMPHASIS)):
        while opened[bracket]:
            close(bracket, factor)
    runs: list[tuple[str | None, float]] = []
    for text, weight in zip(texts, weights, strict=True):
        if not abs(weight) <= 100:
            raise InputError(f"a prompt weight of {weight:g} is out of range; keep weights within -100 to 100")
        if runs and text is not None and runs[-1][0] is not None and runs[-1][1] == weight:
            text = f"{runs.pop()[0]}{text}"
        runs.append((text, weight))
    return runs


def weighted_chunks(prompt: str, encode: Callable[[str], list[int]]) -> list[Chunk]:
    chunks: list[Chunk] = [[]]
    for text, weight in weighted_text(prompt):
        if text is None:
            chunks.append([])
        for token in encode(text or ""):
            if len(full := chunks[-1]) == CHUNK_TOKENS:
                commas = [i for i in range(CHUNK_TOKENS - _COMMA_REACH, CHUNK_TOKENS) if full[i][0] == _COMMA]
                cut = commas[-1] + 1 if commas and token != _COMMA else CHUNK_TOKENS
                chunks[-1:] = [full[:cut], full[cut:]]
            chunks[-1].append((token, weight))
    if len(chunks) > 1 and not chunks[-1]:
        chunks.pop()
    if len(chunks) > MOST_CHUNKS:
        raise InputError(f"a prompt of {len(chunks)} chunks passes the limit of {MOST_CHUNKS} chunks of 75 tokens")
    return chunks


def without_lora_tags(prompt: str) -> str:
    return _LORA_TAG.sub("", prompt)


def lora_tags(prompt: str, folders: Sequence[Path]) -> list[tuple[Path, float]]:
    found = []
    for match in _LORA_TAG.finditer(prompt):
        try:
            strength = float(match[2] or 1)
        except ValueError:
            strength = math.nan
        if not math.isfinite(strength):
            raise InputError(f"{match[0]} must be <lora:name> or <lora:name:strength>")
        found.append((find_lora(match[1].strip(), folders), strength))
    return found


def find_lora(name: str, folders: Sequence[Path]) -> Path:
    """Look a name up among the folders' files. A prompt can't name a file elsewhere."""
    for folder in filter(Path.is_dir, folders):
        for path in sorted(folder.iterdir()):
            if path.suffix in (".safetensors", ".ckpt", ".pt", ".bin") and name in (path.stem, path.name):
                return path
    raise InputError(f"there is no LoRA named {name!r}; put it in the folder given as --lora_dir")
