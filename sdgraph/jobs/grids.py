"""Lays out several pictures in a grid."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

_GAP = 2
_MOST_LABEL_LINES = 4


def make_grid(pictures: list[Image.Image], per_row: int) -> Image.Image:
    """The layout of torchvision's make_grid, which the original scripts use. A cell is as large as any picture."""
    if len(pictures) == 1:
        return pictures[0]
    columns, (width, height) = min(per_row, len(pictures)), _cell(pictures)
    grid = Image.new("RGB", (columns * width + _GAP, -(-len(pictures) // columns) * height + _GAP))
    for index, picture in enumerate(pictures):
        grid.paste(picture, (index % columns * width + _GAP, index // columns * height + _GAP))
    return grid


def labelled_grid(pictures: list[Image.Image], across: Sequence[str], down: Sequence[str] = ()) -> Image.Image:
    grid, (width, height) = make_grid(pictures, len(across)), _cell(pictures)
    size = max(min(width, height) // 14, 11)
    font, letters = ImageFont.load_default(size), max(int(width / (0.6 * size)), 1)
    across, down = (
        [textwrap.fill(label, letters, max_lines=_MOST_LABEL_LINES, placeholder="…") for label in labels]
        for labels in (across, down)
    )
    left = int(max((font.getlength(line) + size for label in down for line in label.splitlines()), default=0))
    top = int(size * (0.8 + 1.3 * max(len(label.splitlines()) for label in across)))
    page = Image.new("RGB", (left + grid.width, top + grid.height), "white")
    page.paste(grid, (left, top))
    centres = [(left + (column + 0.5) * width, top / 2) for column in range(len(across))]
    centres += [(left / 2, top + (row + 0.5) * height) for row in range(len(down))]
    for centre, label in zip(centres, [*across, *down], strict=True):
        ImageDraw.Draw(page).multiline_text(centre, label, "black", font, anchor="mm", align="center")
    return page


def _cell(pictures: list[Image.Image]) -> tuple[int, int]:
    return max(picture.width for picture in pictures) + _GAP, max(picture.height for picture in pictures) + _GAP
