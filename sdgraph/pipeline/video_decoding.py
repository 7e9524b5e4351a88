"""Decodes a video's latents a few frames at a time, so that the memory needed doesn't grow with the video's length."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from sdgraph.api.notes import notes_of
from sdgraph.api.request import Settings
from sdgraph.api.video import Sound, encode_mp4

from .pixels import require_finite


class TimeAxis(NamedTuple):
    """How a VAE compresses time: n * `frames` + `extra_frames` frames become n * `latents` + `extra_latents` latents.

    Below, a group is one of those n runs of frames, with its latents.
    """

    frames: int
    extra_frames: int
    latents: int
    extra_latents: int
    window: int  # the groups that one call of the VAE decodes
    before: int  # a window is decoded together with this many earlier groups, whose frames are then dropped
    after: int  # and with this many later ones
    frames_at_once: int  # for the memory plan: about how many frames' activations the decoder holds together

    def latents_for(self, frames: int) -> int:
        return frames // self.frames * self.latents + self.extra_latents


# H3's VAE blends only neighbouring groups, so its windows give the same frames as one call would. LTX-2's sees further
# than these margins, so its frames differ slightly near a window's edge. Wan's needs windows only when it is tiled.
TIME_AXES = {
    "AutoencoderKLWan": TimeAxis(4, 1, 1, 1, window=20, before=4, after=0, frames_at_once=12),
    "AutoencoderKLLTX2Video": TimeAxis(8, 1, 1, 1, window=16, before=4, after=4, frames_at_once=193),
    "AutoencoderKLMiniMaxH3": TimeAxis(17, 5, 5, 2, window=8, before=1, after=0, frames_at_once=28),
}


def time_axis_of(pipeline: Any) -> TimeAxis:
    return TIME_AXES[type(pipeline.vae).__name__]


@contextlib.contextmanager
def keeping_latents(vae: Any) -> Iterator[list[Any]]:
    """Inside this, `vae.decode` only puts its arguments into the list, and returns one pixel.

    `NetworkPlacer` has already set `decode` on the instance, to a wrapper that brings the VAE to its device.
    """
    arguments, decode = list[Any](), vars(vae)["decode"]

    def keep(*given: Any, return_dict: bool) -> tuple[Tensor]:
        arguments[:] = given
        return (given[0].new_zeros(1, 3, 1, 1, 1),)

    try:
        vars(vae)["decode"] = keep
        yield arguments
    finally:
        vars(vae)["decode"] = decode


def finished_video(
    pipeline: Any, arguments: list[Any], audio: Tensor | None, settings: Settings, call: Callable[..., Any]
) -> Image.Image:
    """Decode a batch of one video. Return its first frame, with the MP4 in that picture's `Notes`.

    `arguments` are those that `keeping_latents` kept. `call` runs a function on the VAE's device.
    """
    vae, (latents, *others) = pipeline.vae, arguments
    if type(vae).__name__ == "AutoencoderKLWan" and not vae.use_tiling:
        pieces = _causal_pieces(vae, latents, call)
    else:
        pieces = _windows(lambda part: vae.decode(part, *others, return_dict=False)[0], latents, time_axis_of(pipeline))
    mean, spread = (torch.tensor(getattr(pipeline, name, 0.5)) for name in ("pixel_mean", "pixel_std"))
    decoded = (require_finite(frame.cpu().float()) for piece in pieces for frame in piece[0].permute(1, 2, 3, 0))
    frames = ((255 * (frame * spread + mean).clamp(0, 1)).round().byte().contiguous().numpy() for frame in decoded)
    first, sound = next(frames), None
    if audio is not None:
        rate = (
            pipeline.vocoder.config.output_sampling_rate
            if hasattr(pipeline, "vocoder")
            else pipeline.audio_sampling_rate
        )
        sound = Sound(require_finite(audio[0].cpu().float()).numpy(), rate)
    picture = Image.fromarray(first)
    notes_of(picture).video = encode_mp4(itertools.chain([first], frames), picture.size, settings.fps or 0, sound)
    return picture


def _windows(decode: Callable[[Tensor], Tensor], latents: Tensor, axis: TimeAxis) -> Iterator[Tensor]:
    groups = (latents.shape[2] - axis.extra_latents) // axis.latents
    for start in range(0, max(groups, 1), axis.window):
        end = start + axis.window
        first, last = max(start - axis.before, 0), min(end + axis.after, groups)
        frames = decode(latents[:, :, first * axis.latents : last * axis.latents + axis.extra_latents])
        yield frames[:, :, (start - first) * axis.frames : (end - first) * axis.frames if end < groups else None]


def _causal_pieces(vae: Any, latents: Tensor, call: Callable[..., Any]) -> Iterator[Tensor]:
    """Wan's decoder takes one latent frame at a time, and keeps what it needs of the earlier ones in a list."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

    earlier = [None] * sum(isinstance(layer, torch.nn.Conv3d) for layer in vae.decoder.modules())

    def decode(latent: Tensor, is_first: bool) -> Tensor:
        frames = vae.decoder(vae.post_quant_conv(latent), feat_cache=earlier, feat_idx=[0], first_chunk=is_first)
        return unpatchify(frames, vae.config.patch_size or 1)

    return (call(decode, latent, index == 0) for index, latent in enumerate(latents.split(1, 2)))
