"""img2img over a folder: its pictures, each with its mask."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from sdgraph._errors import InputError
from sdgraph.api.input_pictures import open_mask, open_picture

_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".avif")
_UNREADABLE_SUFFIXES = (".heic", ".heif", ".jxl", ".jp2", ".tga", ".exr")


class Input(NamedTuple):
    picture: Path
    mask: Path | None  # None if there is no folder of masks
    size: tuple[int, int]

    @property
    def files(self) -> list[Path]:
        return [self.picture, self.mask] if self.mask else [self.picture]


def inputs_in(folder: Path, masks: Path | None) -> tuple[Input, ...]:
    """Return the folder's pictures in the order of their names.

    Every picture and mask is decoded here, because a truncated file has a sound header. If such a file were met in
    the middle of the run, `--resume` could not finish the run: it refuses an input that has changed.
    """
    masks_by_stem = defaultdict[str, list[Path]](list)
    for path in _pictures(masks) if masks else []:
        masks_by_stem[path.stem].append(path)
    pairs = [
        (picture, masks and _mask_for(picture, masks, masks_by_stem[picture.stem])) for picture in _pictures(folder)
    ]
    for mask in (mask for _, mask in pairs if mask):
        open_mask(mask)
    return tuple(Input(picture, mask, open_picture(picture).size) for picture, mask in pairs)


def _mask_for(picture: Path, folder: Path, candidates: list[Path]) -> Path:
    """A picture's mask has the picture's name. Its suffix matters only if several masks share that name."""
    found = [mask for mask in candidates if mask.name == picture.name] or candidates
    if not found:
        raise InputError(f"{folder} has no mask for {picture.name}")
    if len(found) > 1:
        raise InputError(f"{folder} has several masks for {picture.name}: {', '.join(mask.name for mask in found)}")
    return found[0]


def _pictures(folder: Path) -> list[Path]:
    files = sorted(folder.absolute().glob("[!.]*"))
    found = [path for path in files if path.suffix.lower() in _SUFFIXES]
    stems = {path.stem for path in found}
    for path in files:
        if path.suffix.lower() in _UNREADABLE_SUFFIXES and path.stem not in stems:  # else it has a converted copy
            raise InputError(f"can't read {path}, a {path.suffix} picture; convert it to PNG or JPEG, or move it away")
    if not found:
        raise InputError(f"{folder} holds no PNG, JPEG, WebP or TIFF picture")
    return found
