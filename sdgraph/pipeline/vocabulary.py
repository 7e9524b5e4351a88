"""Tokenizes text. Where the text has the name of an embedding's file, that file's vectors become tokens."""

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
    """Each batch makes a new one, so an embedding file that was added or replaced is found."""

    def __init__(self, model: Model, folder: str | None) -> None:
        self._has_folder = folder is not None
        self._widths = [encoder.token_embedding.embedding_dim for encoder in model.text_encoders]
        files = reversed(files_under(Path(folder))) if folder else []
        self.files = {path.stem: path for path in files}
        self._names = {tuple(ids): name for name in self.files if (ids := tokenizer.encode(name))}
        self._lengths = sorted(set(map(len, self._names)), reverse=True)
        self._vectors = functools.cache(lambda name: read_embedding(self.files[name], model.spec, self._widths))

    def encode(self, text: str) -> list[Token]:
        ids, position, tokens = tuple(tokenizer.encode(text)), 0, list[Token]()
        while position < len(ids):
            ahead = (ids[position : position + length] for length in self._lengths)
            if found := next((part for part in ahead if part in self._names), None):
                total = len(self._vectors(self._names[found])[0])
                tokens += [Vector(self._names[found], number, total) for number in range(total)]
            else:
                tokens.append(ids[position])
            position += len(found) if found else 1
        return tokens

    def inserted(self, tokens: Sequence[Token]) -> list[tuple[Tensor, Tensor]] | None:
        """Return, for each text encoder, the embeddings' vectors by position, and a mask that is 1 at ordinary tokens.

        Both have the same shape for every prompt, so one graph serves all prompts.
        """
        if not self._has_folder:
            return None
        is_ordinary = torch.ones(1, tokenizer.CONTEXT_LENGTH, 1)
        vectors = [torch.zeros(1, tokenizer.CONTEXT_LENGTH, width) for width in self._widths]
        for position, token in enumerate(tokens, 1):
            if isinstance(token, Vector):
                is_ordinary[0, position] = 0
                for target, source in zip(vectors, self._vectors(token.name), strict=True):
                    target[0, position] = source[token.number]
        return [(part, is_ordinary.clone()) for part in vectors]
