"""Tokenizes text. Where the text has the name of an embedding's file, that file's vectors become tokens."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from sdgraph._errors import InputError
from sdgraph.api.prompt_syntax import Token, Vector
from sdgraph.formats.weight_files import distinct_files, files_under
from sdgraph.models import tokenizer
from sdgraph.models.embeddings import read_embedding
from sdgraph.models.model import Model


class Vocabulary:
    """Each batch makes a new one, so an embedding file that was added or replaced is found."""

    def __init__(self, model: Model, folder: str | None) -> None:
        self._folder = folder
        self._widths = [encoder.token_embedding.embedding_dim for encoder in model.text_encoders]
        # The files by their names' token ids. Names that differ only in case have the same ids.
        self._candidates: dict[tuple[int, ...], list[Path]] = {}
        for path in files_under(Path(folder)) if folder else []:
            if ids := tuple(tokenizer.encode(path.stem)):
                self._candidates.setdefault(ids, []).append(path)
        self.files = {paths[0].stem: paths[0] for paths in self._candidates.values()}
        self._lengths = sorted(set(map(len, self._candidates)), reverse=True)
        self._vectors = functools.cache(lambda name: read_embedding(self.files[name], model.spec, self._widths))

    def encode(self, text: str) -> list[Token]:
        ids, position, tokens = tuple(tokenizer.encode(text)), 0, list[Token]()
        while position < len(ids):
            ahead = (ids[position : position + length] for length in self._lengths)
            if found := next((part for part in ahead if part in self._candidates), None):
                name = self._name_of(found)
                total = len(self._vectors(name)[0])
                tokens += [Vector(name, number, total) for number in range(total)]
            else:
                tokens.append(ids[position])
            position += len(found) if found else 1
        return tokens

    def _name_of(self, ids: tuple[int, ...]) -> str:
        """Return the name of the embedding that these tokens spell. Raise if several files have it."""
        paths = distinct_files(self._candidates[ids])
        if len(paths) > 1:
            listed = ", ".join(path.relative_to(str(self._folder)).as_posix() for path in paths[:20])
            raise InputError(
                f"more than one embedding is named {paths[0].stem!r}: {listed}. "
                "Rename all but one, or move them out of --embeddings_dir"
            )
        return paths[0].stem

    def inserted(self, tokens: Sequence[Token]) -> list[tuple[Tensor, Tensor]] | None:
        """Return, for each text encoder, the embeddings' vectors by position, and a mask that is 1 at ordinary tokens.

        Both have the same shape for every prompt, so one graph serves all prompts.
        """
        if self._folder is None:
            return None
        is_ordinary = torch.ones(1, tokenizer.CONTEXT_LENGTH, 1)
        vectors = [torch.zeros(1, tokenizer.CONTEXT_LENGTH, width) for width in self._widths]
        for position, token in enumerate(tokens, 1):
            if isinstance(token, Vector):
                is_ordinary[0, position] = 0
                for target, source in zip(vectors, self._vectors(token.name), strict=True):
                    target[0, position] = source[token.number]
        return [(part, is_ordinary.clone()) for part in vectors]
