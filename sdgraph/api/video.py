"""Videos as MP4 data, through PyAV. It imports no torch."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sdgraph._errors import InputError

TEXT_KEY, TAG_KEY = "comment", "description"  # the MP4 fields for the parameters text, and for `--resume`'s tag
_QUALITY = {"crf": "16"}
_BT709 = 1  # FFmpeg's number for this colour space, which players assume for HD video


class Sound(NamedTuple):
    samples: np.ndarray  # float32, [channels, length]
    rate: int


@dataclass(frozen=True)
class Video:
    """What the library returns for each result of a video model."""

    mp4: bytes  # H.264, with AAC if the model makes sound, and with the parameters text as its comment
    size: tuple[int, int]  # width and height
    info: dict[Any, Any]  # as a picture's: `info["parameters"]` is that text

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_bytes(self.mp4)

    def frames(self) -> Iterator[Image.Image]:
        import av

        with av.open(io.BytesIO(self.mp4), "r") as file:
            yield from (frame.to_image() for frame in file.decode(video=0))

    def __repr__(self) -> str:
        return f"Video({len(self.mp4):,} bytes)"


def encode_mp4(frames: Iterable[np.ndarray], size: tuple[int, int], fps: float, sound: Sound | None) -> bytes:
    """Each frame is an array of RGB bytes. It is encoded as it comes, and isn't kept."""
    import av

    data = io.BytesIO()
    with av.open(data, "w", "mp4") as file:
        video: Any = file.add_stream("libx264", Fraction(fps).limit_denominator(1001), _QUALITY)
        (video.width, video.height), video.pix_fmt = size, "yuv420p"
        video.codec_context.colorspace = video.codec_context.color_primaries = video.codec_context.color_trc = _BT709
        if sound:
            layout = "mono" if len(sound.samples) == 1 else "stereo"
            audio: Any = file.add_stream("aac", sound.rate, layout=layout)
            whole = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.samples.clip(-1, 1)), "fltp", layout)
            whole.sample_rate, whole.pts = sound.rate, 0
            file.mux([*audio.encode(whole), *audio.encode()])
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p", dst_colorspace="ITU709")
            file.mux(video.encode(frame))
        file.mux(video.encode())
    return data.getvalue()


def with_metadata(mp4: bytes, text: str, tag: str = "") -> bytes:
    """Copy the streams, without encoding them again, into a file that has this parameters text."""
    import av

    data = io.BytesIO()
    with av.open(io.BytesIO(mp4), "r") as source, av.open(data, "w", "mp4") as target:
        target.metadata.update({TEXT_KEY: text} | ({TAG_KEY: tag} if tag else {}))
        streams = [target.add_stream_from_template(stream) for stream in source.streams]
        for packet in source.demux():
            if packet.dts is not None:  # an empty packet marks each stream's end
                packet.stream = streams[packet.stream.index]
                target.mux(packet)
    return data.getvalue()


def is_mp4(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(12)[4:] in (b"ftypisom", b"ftypmp41", b"ftypmp42")
    return False


def metadata_of(path: Path) -> dict[str, str]:
    import av

    try:
        with path.open("rb") as data, av.open(data, "r", "mp4", metadata_errors="replace") as file:
            return dict(file.metadata)
    except (OSError, av.FFmpegError) as error:
        raise InputError(f"can't read {path} as an MP4 video ({error.strerror})") from error
