"""Textual inversion: a file's name in a prompt stands for the vectors in it."""

from __future__ import annotations

from pathlib import Path

from torch import Tensor

from sdgraph._errors import InputError
from sdgraph.formats.spec import ModelSpec

from .checkpoint import read_weights
from .kinds import family_of_width, wrong_kind

_MOST_VECTORS = 75
_KEYS = {"clip": "clip_l", "open_clip": "clip_g"}


def read_embedding(path: Path, spec: ModelSpec, widths: list[int]) -> list[Tensor]:
    """Return the file's vectors for each of the model's text encoders. `widths` are the encoders' hidden sizes."""
    weights = read_weights(path)
    is_xl = weights.keys() >= set(_KEYS.values())
    found = [value for key, value in weights.items() if not key.startswith("string_to_token.")]
    if not (is_xl or len(found) == 1) or any(value.ndim not in (1, 2) for value in found):
        raise wrong_kind(path, weights, "an embedding")
    if is_xl and spec.family == "sdxl":
        found = [weights[_KEYS[text.kind]] for text in spec.text]
    if [value.shape[-1] for value in found] != widths:
        family = "SDXL" if is_xl and spec.family != "sdxl" else family_of_width(sum(v.shape[-1] for v in found))
        raise InputError(f"{path} is an embedding for {family}, and the model is {spec.label}; leave its name out")
    vectors = [value.float().reshape(-1, value.shape[-1]) for value in found]
    if len({len(part) for part in vectors}) > 1 or not 0 < len(vectors[0]) <= _MOST_VECTORS:
        raise InputError(f"{path} must have 1 to {_MOST_VECTORS} vectors, and as many for each text encoder")
    if not all(part.isfinite().all() for part in vectors):
        raise InputError(f"{path} holds NaN or infinity; download it again")
    return vectors
