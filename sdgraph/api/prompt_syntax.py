"""A1111's weights and chunks: `(word:1.2)`, `(word)`, `[word]` and `BREAK`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sdgraph._errors import InputError

CHUNK_TOKENS = 75
MAX_CHUNKS = 16
NUMBER = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)"
# Unicode noncharacters. They stand for a colon and a `#` that are not markup, until `weighted_text` puts those back.
LITERAL_COLON, LITERAL_HASH = "\ufdd0", "\ufdd1"
_LITERALS = str.maketrans({LITERAL_COLON: ":", LITERAL_HASH: "#"})
_FACTORS = {"(": 1.1, "[": 1 / 1.1}
_COMMA_TOKEN = 267
_COMMA_BACKTRACK = 20  # a full chunk is cut after a comma, if one is among this many of its last tokens
_PIECE = re.compile(rf"\\[\\()\[\]]|[(\[\])]|:\s*({NUMBER})\s*\)|\bBREAK\b|.", re.DOTALL)


class Vector(NamedTuple):
    """One of the `total` vectors of a textual inversion embedding. It takes the position of one token."""

    name: str
    number: int
    total: int


Token = int | Vector
Chunk = list[tuple[Token, float]]  # each token with its weight


@dataclass
class _Bracket:
    factor: float
    outer: _Bracket | None = None  # the enclosing bracket of the same kind; round and square ones may overlap


def weighted_text(prompt: str) -> list[tuple[str | None, float]]:
    """Split a prompt into runs of equal weight. None stands for BREAK."""
    inner = {"(": _Bracket(1.0), "[": _Bracket(1.0)}
    opened: list[_Bracket] = []
    pieces: list[tuple[str | None, _Bracket, _Bracket]] = []
    for match in _PIECE.finditer(prompt):
        piece = match[0]
        closed = "(" if match[1] or piece == ")" else "[" if piece == "]" else None
        if piece in inner:
            inner[piece] = _Bracket(_FACTORS[piece], inner[piece])
            opened.append(inner[piece])
        elif closed and (outer := inner[closed].outer):
            inner[closed].factor = float(match[1] or _FACTORS[closed])
            inner[closed] = outer
        else:
            text = None if piece == "BREAK" else piece[1:] if len(piece) == 2 and piece[0] == "\\" else piece
            pieces.append((text, inner["("], inner["["]))
    for bracket in opened:  # outer ones come first
        bracket.factor *= bracket.outer.factor if bracket.outer else 1
    runs: list[tuple[str | None, float]] = []
    for (is_break, weight), run in itertools.groupby(pieces, lambda p: (p[0] is None, p[1].factor * p[2].factor)):
        check_weight(weight)
        texts = [text or "" for text, _, _ in run]
        runs += [(None, weight)] * len(texts) if is_break else [("".join(texts).translate(_LITERALS), weight)]
    return runs


def check_weight(weight: float) -> None:
    if not abs(weight) <= 100:
        raise InputError(f"a prompt weight of {weight:g} is out of range; keep weights within -100 to 100")


def weighted_chunks(prompt: str, encode: Callable[[str], Sequence[Token]]) -> list[Chunk]:
    return chunks_of(weighted_text(prompt), encode)


def chunks_of(runs: Sequence[tuple[str | None, float]], encode: Callable[[str], Sequence[Token]]) -> list[Chunk]:
    chunks: list[Chunk] = [[]]
    for text, weight in runs:
        if text is None:
            chunks.append([])
        for token in encode(text or ""):
            if len(full := chunks[-1]) == CHUNK_TOKENS:
                commas = [i for i in range(CHUNK_TOKENS - _COMMA_BACKTRACK, CHUNK_TOKENS) if full[i][0] == _COMMA_TOKEN]
                cut = commas[-1] + 1 if commas and token != _COMMA_TOKEN else CHUNK_TOKENS
                chunks[-1:] = [full[:cut], full[cut:]]
            if isinstance(token, Vector) and token.number == 0 and len(chunks[-1]) + token.total > CHUNK_TOKENS:
                chunks.append([])  # an embedding is never split
            chunks[-1].append((token, weight))
    if len(chunks) > 1 and not chunks[-1]:
        chunks.pop()
    if len(chunks) > MAX_CHUNKS:
        raise InputError(f"a prompt of {len(chunks)} chunks passes the limit of {MAX_CHUNKS} chunks of 75 tokens")
    return chunks
