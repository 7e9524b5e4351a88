"""A plain geometric check of a demo picture. `python -m training.judge` scores the model on fresh seeds."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from PIL import Image

from .scenes import BACKGROUNDS, COLOURS, SHAPES

CAPTIONS = list(itertools.product(COLOURS, SHAPES, BACKGROUNDS))
_LEAST_OVERLAP = 0.88


def prompt_for(colour: str, shape: str, background: str) -> str:
    return f"a {colour} {shape} on a {background} background"


def describe(picture: Image.Image) -> tuple[str, str, str] | None:
    """Return the colour, shape and background; None unless there is one clean shape of one colour."""
    palette = {**BACKGROUNDS, **COLOURS}
    distances = np.linalg.norm(np.asarray(picture, float)[:, :, None] - np.array(list(palette.values())), axis=-1)
    nearest = distances.argmin(-1)
    counts = np.bincount(nearest.ravel(), minlength=len(palette))
    background, colour = counts[:2].argmax(), 2 + counts[2:].argmax()
    inside = nearest == colour
    if inside.mean() < 0.03 or counts[background] + counts[colour] < 0.97 * nearest.size:
        return None
    rows, columns = np.nonzero(inside)
    box = inside[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in box.shape), indexing="ij")
    outlines = {"circle": x**2 + y**2 <= 1, "square": np.ones_like(box), "triangle": 2 * abs(x) <= y + 1}
    overlap, shape = max(((box & outline).sum() / (box | outline).sum(), name) for name, outline in outlines.items())
    if overlap < _LEAST_OVERLAP or not 0.75 < box.shape[0] / box.shape[1] < 1.25:
        return None
    return list(palette)[colour], shape, list(palette)[background]


def draw_all(pipe: Any, count: int, first_seed: int, **options: Any) -> list[Image.Image]:
    """Draw the captions in turn, each with its own seed."""
    prompts = [prompt_for(*CAPTIONS[i % len(CAPTIONS)]) for i in range(count)]
    return [p for i in range(0, count, 8) for p in pipe(prompts[i : i + 8], seed=first_seed + i, **options)]


def accuracy(pictures: list[Image.Image]) -> float:
    return float(np.mean([describe(picture) == CAPTIONS[i % len(CAPTIONS)] for i, picture in enumerate(pictures)]))


if __name__ == "__main__":
    import sdgraph

    print(f"{accuracy(draw_all(sdgraph.load(), 200, first_seed=10_000)):.1%} of 200 pictures match their prompt")
