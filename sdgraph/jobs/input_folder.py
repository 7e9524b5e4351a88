"""img2img over a folder: its pictures, each with its mask."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from sdgraph._errors import InputError
from sdgraph.api.input_pictures import check_header

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".avif")


class Input(NamedTuple):
    picture: Path
    mask: Path | None  # its own


def inputs_in(folder: Path, masks: Path | None) -> tuple[Input, ...]:
    """In the order of their names. A picture's mask has the same name, with any suffix."""
    pictures, mask_of = _pictures(folder), {path.stem: path for path in _pictures(masks)} if masks else {}
    for picture in pictures:
        if masks and picture.stem not in mask_of:
            raise InputError(f"{masks} has no mask for {picture.name}")
    inputs = tuple(Input(picture, mask_of.get(picture.stem)) for picture in pictures)
    for path in (path for one in inputs for path in one if path):
        check_header(path)
    return inputs


def _pictures(folder: Path) -> list[Path]:
    found = sorted(path for path in folder.absolute().glob("[!.]*") if path.suffix.lower() in _SUFFIXES)
    if not found:
        raise InputError(f"{folder} holds no PNG, JPEG, WebP or TIFF picture")
    return found
