"""Rewrites the fields of an older sdgraph's text, or of another program's, into those that mean the same today.

`--from-png` and the web page both read a picture's settings through this.
"""

from __future__ import annotations

import contextlib

from .infotext import FORMAT

_ABOUT_THE_FILE = ("Created Date", "Civitai metadata", "Hires Distilled CFG Scale")
_NO_EFFECT_AT = {
    **dict.fromkeys(("Beta schedule alpha", "Beta schedule beta"), "0.6"),
    "Civitai resources": "[]",
    "Diffusion in Low Bits": "Automatic",
    "Emphasis": "Original",
    "ENSD": "0",
    "Hires Module 1": "Use same choices",
    "Hires resize": "0x0",
}


def has_unknown_version(fields: dict[str, str]) -> bool:
    """Whether the text is sdgraph's, in a format that this release can't read."""
    return fields.get("sdgraph format") not in (None, *map(str, range(1, FORMAT + 1)))


def differences_in_noise(fields: dict[str, str]) -> list[str]:
    """For another program's text. A1111 writes "RNG" only if it didn't draw the noise on a GPU."""
    return [] if "RNG" in fields else ["its noise came from a GPU, and sdgraph draws noise on the CPU"]


def current_fields(fields: dict[str, str]) -> dict[str, str]:
    version = fields.get("sdgraph format")
    if version is None:
        return _from_another_program(fields)
    return _from_older_version(fields, version) if version in ("1", "2", "3") else fields


def is_img2img(fields: dict[str, str]) -> bool:
    """A hires fix has a denoising strength too. Early versions of A1111 marked one with "First pass size"."""
    starts_from_picture = "Denoising strength" in fields or "init_img:" in fields.get("Input hashes", "")
    return starts_from_picture and not any(key.startswith(("Hires", "First pass size")) for key in fields)


def _from_older_version(fields: dict[str, str], version: str) -> dict[str, str]:
    """Add the settings that were defaults then, and that today's text has to name."""
    implied = {} if version == "3" else {"Prompt syntax": "plain"}
    if fields.get("Sampler") in ("DPM++ 2M SDE", "DPM++ 3M SDE"):
        implied["SDE noise"] = "independent"
    if fields.get("Sampler") == "DPM++ 3M SDE":
        implied["Penultimate sigma"] = "keep"
    inpainting = [key for key, unit in fields.items() if key.startswith("ControlNet") and "inpaint" in unit.lower()]
    return implied | fields | {key: f"{fields[key]}, Module: none" for key in inpainting}


def _from_another_program(given: dict[str, str]) -> dict[str, str]:
    fields = {
        key: value for key, value in given.items() if key not in _ABOUT_THE_FILE and _NO_EFFECT_AT.get(key) != value
    }
    # These two releases of A1111 have a Beta schedule of their own. Later ones, and Forge, have ComfyUI's.
    if fields.get("Schedule type") == "Beta" and fields.get("Version") in ("v1.10.0", "v1.10.1"):
        fields["Schedule type"] = "Beta Linear"
    if "Hires resize" in fields:
        fields.pop("Hires upscale", None)  # A1111 ignores its scale if it has a size
        with contextlib.suppress(KeyError, ValueError, ZeroDivisionError):  # the field's reader reports a bad value
            fields["Hires resize"] = _with_both_sides(fields["Hires resize"], fields["Size"])
    return fields


def _with_both_sides(size: str, first_size: str) -> str:
    """A side of 0 follows from the other side and the first pass's proportions."""
    (width, height), (first_width, first_height) = (map(int, text.split("x")) for text in (size, first_size))
    return f"{width or height * first_width // first_height}x{height or width * first_height // first_width}"
