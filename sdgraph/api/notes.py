"""Metadata that a pipeline records while it makes a picture. It is stored in the PIL image's `info`."""

from __future__ import annotations

from dataclasses import dataclass, field

from PIL import Image

KEY = "notes"


@dataclass
class Notes:
    loaded: dict[str, str] = field(default_factory=dict)  # the hashes of the model's files, by path
    named: dict[str, str] = field(default_factory=dict)  # the hashes of this request's LoRAs and embeddings
    embeddings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # those of every picture in the batch
    tiled_vae: bool = False  # the VAE ran in tiles, whether or not the request asked for that
    precision: str | None = None  # the arithmetic that made this picture, if it isn't that of the model's `info`
    video: bytes | None = None  # MP4 data, if the picture is the first frame of a video
    ran_eagerly: bool = False  # graphs were asked for, but this picture was made without them

    @property
    def files(self) -> dict[str, str]:
        return self.loaded | self.named


def notes_of(picture: Image.Image) -> Notes:
    return picture.info.setdefault(KEY, Notes())
