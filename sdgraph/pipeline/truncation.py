"""Notices when the tokenizers of one of diffusers' pipelines cut a prompt short."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_UNCUT = {"truncation": False, "padding": False, "max_length": None, "return_tensors": None, "verbose": False}


class TruncationWatcher:
    """Each pipeline has its own templates and limits, so this watches the calls that it makes to its tokenizers."""

    def __init__(self, pipeline: Any) -> None:
        from transformers import PreTrainedTokenizerBase

        parts = (getattr(part, "tokenizer", part) for part in pipeline.components.values())  # a processor holds one
        self._tokenizers = list(
            {id(part): part for part in parts if isinstance(part, PreTrainedTokenizerBase)}.values()
        )
        self._cut: dict[int, int] = {}  # for each tokenizer that was called, the most tokens that it cut
        for index, tokenizer in enumerate(self._tokenizers):
            self._watch(index, tokenizer)

    def reset(self) -> None:
        self._cut.clear()

    def lost_tokens(self) -> int:
        """How many tokens no encoder has seen since `reset`. It is 0 if T5 read a prompt that CLIP cut."""
        return min(self._cut.values(), default=0)

    def length(self, texts: Sequence[str]) -> int:
        """Count the longest text's tokens, without any template, with the tokenizer that needs fewest."""
        counts = (_longest(tokenizer(list(texts), **_UNCUT)) for tokenizer in self._tokenizers)
        return min(counts, default=0)

    def _watch(self, index: int, tokenizer: Any) -> None:
        kind, cut = type(tokenizer), self._cut

        def call(this: Any, *args: Any, **options: Any) -> Any:
            lost = 0
            if options.get("truncation"):
                limit = options.get("max_length") or this.model_max_length
                lost = _longest(kind.__call__(this, *args, **options | _UNCUT)) - limit
            cut[index] = max(cut.get(index, 0), lost)
            return kind.__call__(this, *args, **options)

        tokenizer.__class__ = type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


def _longest(encoded: Any) -> int:
    ids = encoded["input_ids"]
    return max(map(len, ids)) if ids and isinstance(ids[0], list) else len(ids)
