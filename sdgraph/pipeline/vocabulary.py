"""Text to tokens, among which the name of an embedding's file becomes its vectors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from sdgraph.api.prompt_syntax import Token, Vector
from sdgraph.formats.weight_files import files_under
from sdgraph.models import tokenizer
from sdgraph.models.embeddings import read_embedding
from sdgraph.models.model import Model


class Vocabulary:
    """It lasts for one batch, so a file that is added or replaced is found."""

    def __init__(self, model: Model, folder: str | None) -> None:
        self._has_folder = folder is not None
        self._widths = [encoder.token_embedding.embedding_dim for encoder in model.text_encoders]
        files = reversed(files_under(Path(folder))) if folder else []
        self.files = {path.stem: path for path in files}
        self._names = {tuple(ids): name for name in self.files if (ids := tokenizer.encode(name))}
        self._lengths = sorted(set(map(len, self._names)), reverse=True)
        self._vectors = functools.cache(lambda name: read_embedding(self.files[name], model.spec, self._widths))

    def encode(self, text: str) -> list[Token]:
        ids, place, tokens = tuple(tokenizer.encode(text)), 0, list[Token]()
        while place < len(ids):
            ahead = (ids[place : place + length] for length in self._lengths)
            if found := next((part for part in ahead if part in self._names), None):
                total = len(self._vectors(self._names[found])[0])
                tokens += [Vector(self._names[found], number, total) for number in range(total)]
            else:
                tokens.append(ids[place])
            place += len(found) if found else 1
        return tokens

    def inserted(self, tokens: Sequence[Token]) -> list[tuple[Tensor, Tensor]] | None:
        """For each text encoder: the vectors at their places, and 1 at the others. Every prompt then has one graph."""
        if not self._has_folder:
            return None
        others = torch.ones(1, tokenizer.CONTEXT_LENGTH, 1)
        vectors = [torch.zeros(1, tokenizer.CONTEXT_LENGTH, width) for width in self._widths]
        for place, token in enumerate(tokens, 1):
            if isinstance(token, Vector):
                others[0, place] = 0
                for target, source in zip(vectors, self._vectors(token.name), strict=True):
                    target[0, place] = source[token.number]
        return [(part, others.clone()) for part in vectors]
