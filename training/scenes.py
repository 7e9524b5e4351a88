"""Procedurally drawn, captioned scenes: one coloured shape on a plain background."""

from __future__ import annotations

import random
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw

COLOURS = {"red": (255, 0, 0), "green": (0, 190, 0), "blue": (0, 70, 255), "yellow": (255, 210, 0)}
BACKGROUNDS = {"white": (255, 255, 255), "black": (0, 0, 0)}
SHAPES = ("circle", "square", "triangle")
SUPERSAMPLING = 4


@dataclass(frozen=True)
class Scene:
    colour: str
    shape: str
    background: str
    x: float  # centre and radius, as fractions of the picture's side
    y: float
    radius: float


def random_scene(rng: random.Random) -> Scene:
    radius = rng.uniform(0.2, 0.34)
    x, y = (rng.uniform(radius + 0.05, 0.95 - radius) for _ in range(2))
    return Scene(rng.choice(list(COLOURS)), rng.choice(SHAPES), rng.choice(list(BACKGROUNDS)), x, y, radius)


def draw(scene: Scene, size: int) -> Image.Image:
    side = size * SUPERSAMPLING
    picture = Image.new("RGB", (side, side), BACKGROUNDS[scene.background])
    pen, fill = ImageDraw.Draw(picture), COLOURS[scene.colour]
    x, y, r = scene.x * side, scene.y * side, scene.radius * side
    if scene.shape == "circle":
        pen.ellipse((x - r, y - r, x + r, y + r), fill)
    elif scene.shape == "square":
        r *= 0.9
        pen.rectangle((x - r, y - r, x + r, y + r), fill)
    else:
        pen.polygon([(x, y - r), (x + r * 1.1, y + r), (x - r * 1.1, y + r)], fill)
    return picture.reduce(SUPERSAMPLING)


def pixels(scenes: list[Scene], size: int) -> torch.Tensor:
    """Return the scenes as a channels-last batch in [-1, 1]."""
    stacked = np.stack([np.asarray(draw(scene, size)) for scene in scenes])
    return torch.from_numpy(stacked).permute(0, 3, 1, 2) / 127.5 - 1


def caption(scene: Scene, rng: random.Random, filler: str) -> str:
    """Describe a scene. Some captions are empty (for guidance), partial, or hold unknown words."""
    roll = rng.random()
    if roll < 0.1:
        return ""
    parts = ["a", scene.colour, scene.shape, "on a", scene.background, "background"]
    if roll < 0.16:
        parts = parts[:3]
    elif roll < 0.3:
        parts = [part for part in parts if rng.random() < 0.8]
        for _ in range(rng.randrange(4)):
            parts.insert(rng.randrange(len(parts) + 1), filler)
    return " ".join(parts)
